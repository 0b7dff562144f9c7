"""act(gate) * up on its own. With `up` None, gate is [..., 2H], gate half first.

`backward` returns the wanted gradients of gate and up; for a packed gate, its one gradient.
"""

import torch
from torch import Tensor

from xops._ops.activation import gated, gated_grads
from xops._ops.errors import check_alike, check_shape
from xops._ops.library import define, no_flops


def check(gate: Tensor, up: Tensor | None, *_: object) -> None:
    check_alike({"gate": gate}, {"up": up})
    check_shape("up", up, "as gate", *gate.shape)
    if up is None and (gate.dim() == 0 or gate.shape[-1] % 2):
        raise ValueError(f"gate has shape {list(gate.shape)}, expected [..., 2H] when up is None")


def unpack(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is None:
        gate, up = gate.tensor_split(2, dim=-1)
    return gate, up


def _forward(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return gated(*unpack(gate, up), activation).contiguous()


def _fake_forward(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if up is None else gate.shape)


def _backward(
    dhidden: Tensor, gate: Tensor, up: Tensor | None, activation: int, *wanted: bool
) -> list[Tensor]:
    grads = gated_grads(dhidden, *unpack(gate, up), activation)
    if up is None:
        return [torch.cat(grads, dim=-1).contiguous()]
    return [grad.contiguous() for grad, wants in zip(grads, wanted, strict=True) if wants]


def _fake_backward(
    dhidden: Tensor, gate: Tensor, up: Tensor | None, activation: int, *wanted: bool
) -> list[Tensor]:
    return [gate.new_empty(gate.shape) for wants in wanted if wants]


forward = define(
    "gated_mul_forward(Tensor gate, Tensor? up, int activation) -> Tensor",
    reference=_forward,
    fake=_fake_forward,
    flops=no_flops,
    check=check,
)

backward = define(
    "gated_mul_backward(Tensor dhidden, Tensor gate, Tensor? up, int activation, bool wants_gate, "
    "bool wants_up) -> Tensor[]",
    reference=_backward,
    fake=_fake_backward,
    flops=no_flops,
)
