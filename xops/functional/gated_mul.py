"""A gated activation on its own, for code that keeps its own projections."""

from typing import Any

import torch
from torch import Tensor

from xops._ops import gated_mul as ops
from xops._ops.activation import SILU, activate, gelu_activation
from xops.functional.autocast import promote_under_autocast
from xops.functional.entry import applying, differentiable, refuse_double_backward


class _GatedMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: int) -> Any:
        hidden = ops.forward(gate, up, activation)
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return hidden

    @staticmethod
    def backward(ctx: Any, dhidden: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        wants_gate, wants_up, _ = ctx.needs_input_grad
        grads = ops.backward(dhidden, *ctx.saved_tensors, ctx.activation, wants_gate, wants_up)
        return grads[0] if wants_gate else None, grads[-1] if wants_up else None, None


def _plain(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    gate, up = ops.unpack(gate, up)
    return activate(gate, activation) * up


_fused = differentiable(
    "gated_mul(Tensor gate, Tensor? up, int activation) -> Tensor",
    training=applying(_GatedMul),
    inference=ops.forward,
    plain=_plain,
)


def gated_mul(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    hidden: Tensor = _fused(*promote_under_autocast(gate, up), activation)
    return hidden


def silu_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """silu(gate) * up in one pass, for two tensors of one shape.

    With `up` None, gate is [..., 2H] with the gate half first, and the result is [..., H].
    """
    return gated_mul(gate, up, SILU)


def gelu_mul(gate: Tensor, up: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`silu_mul` with F.gelu(gate, approximate=approximate) as the activation."""
    return gated_mul(gate, up, gelu_activation(approximate))
