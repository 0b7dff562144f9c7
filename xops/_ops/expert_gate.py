"""The gate of a routed expert in plain PyTorch. csrc/common/expert_gate.h is its twin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xops._ops.activation import activate, gated_grads
from xops._ops.tensors import widen


class Gate(NamedTuple):
    """act(slope * gate) / slope * (up + up_offset), once gate and |up| are at most the limit."""

    activation: int
    limit: float = 0.0  # for none
    slope: float = 1.0
    up_offset: float = 0.0
    interleaved: bool = False  # gate and up take turns by column, and are not two halves

    def numbers(self) -> tuple[float, float, float]:
        return self.limit, self.slope, self.up_offset

    def is_plain(self) -> bool:
        return self == Gate(self.activation)

    def split(self, both: Tensor) -> Sequence[Tensor]:
        return (both[..., ::2], both[..., 1::2]) if self.interleaved else both.tensor_split(2, -1)

    def clamp(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if not self.limit:
            return gate, up
        return gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)

    def multiply(self, gate: Tensor, up: Tensor) -> Tensor:
        return activate(self.slope * gate, self.activation) * ((up + self.up_offset) / self.slope)

    def forward(self, both: Tensor) -> Any:
        """A plain gate has a row kernel, and keeps the dtype. The others give fp32 or wider."""
        if self.is_plain():
            return torch.ops.xops.gated_mul_forward(both, None, self.activation)
        return self.multiply(*map(widen, self.clamp(*self.split(both))))

    def backward(self, dhidden: Tensor, scores: Tensor, both: Tensor) -> Any:
        if self.is_plain():
            dhidden = dhidden.mul_(scores)
            return torch.ops.xops.gated_mul_backward(
                dhidden, both, None, self.activation, True, False
            )[0]
        halves, result = self.split(both), torch.empty_like(both)
        gate, up = clamped = self.clamp(*halves)
        wide = self.slope * widen(gate), widen(up) + self.up_offset
        dgate, dup = gated_grads(widen(dhidden) * scores, *wide, self.activation)
        for to, grad, before, after in zip(
            self.split(result), (dgate, dup / self.slope), halves, clamped, strict=True
        ):
            to.copy_(grad).masked_fill_((before - after).abs() > 0, 0)
        return result
