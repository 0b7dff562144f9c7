"""The gate of a routed expert in plain PyTorch. csrc/common/expert_gate.h is its twin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xops._ops.activation import activate, gated_grads
from xops._ops.tensors import widen


def _limit_has_gradient() -> bool:
    """Whether a value exactly on a clamp's limit has one, which differs between releases of torch.

    Autograd's engine stays out of it, since a process that has run that cannot fork.
    """
    with torch.inference_mode(False), torch.enable_grad():
        value = torch.ones((), device="cpu", requires_grad=True)
        backward: Any = value.clamp(max=1).grad_fn
        return bool(backward(value.detach()))


LIMIT_HAS_GRADIENT = _limit_has_gradient()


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

    def backward(self, dhidden: Tensor, both: Tensor, limit_has_gradient: bool) -> Any:
        if self.is_plain():
            return torch.ops.xops.gated_mul_backward(
                dhidden.to(both.dtype), both, None, self.activation, True, False
            )[0]
        gate, up = self.split(both)
        low_gate, low_up = map(widen, self.clamp(gate, up))
        dgate, dup = gated_grads(
            dhidden, self.slope * low_gate, low_up + self.up_offset, self.activation
        )
        if self.limit:
            is_within = torch.le if limit_has_gradient else torch.lt
            dgate, dup = (
                dgate.where(is_within(gate, self.limit), 0),
                dup.where(is_within(up.abs(), self.limit), 0),
            )
        result = torch.empty_like(both)
        for half, grad in zip(self.split(result), (dgate, dup / self.slope), strict=True):
            half.copy_(grad)
        return result
