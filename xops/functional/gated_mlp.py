"""The gated MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops import gated_mlp as ops
from xops._ops.activation import SILU, activate, gelu_activation
from xops._ops.gated_mlp import B3, BELOW_HIDDEN, W1, W2, W3, X
from xops._ops.tensors import Maybe
from xops.functional import distributed
from xops.functional.autocast import autocast_inputs
from xops.functional.entry import differentiable, refuse_double_backward
from xops.functional.saving import gradient_bits, is_last_use, owns_saved, spread


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *inputs, activation, recompute = args
        wanted, in_float = gradient_bits(inputs, ctx.needs_input_grad)
        planes = 0 if recompute else 2 if wanted & BELOW_HIDDEN else 1 if wanted & W3 else 0

        x, w1, w2, w3, b1, b2, b3 = autocast_inputs(inputs)
        results: list[Tensor] = ops.forward(x, w1, w2, w3, b1, b2, b3, activation, planes)
        if recompute and wanted != B3:
            ctx.save_for_backward(None, x, w1, w2, w3, b1, b2)
        else:
            ctx.save_for_backward(
                results[1] if planes else None,
                x if wanted & (W1 | W2) else None,
                w1 if wanted & X else None,
                w2 if wanted & X else None,
                w3 if wanted & BELOW_HIDDEN else None,
                None,
                None,
            )
        ctx.settings = (activation, w2 is None, wanted, in_float)
        ctx.owns_saved = owns_saved(results[0])
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        op = ops.backward_overwriting if is_last_use(ctx) else ops.backward
        return spread(op(dy, *ctx.saved_tensors, *ctx.settings), ctx.needs_input_grad)


def _inference(*args: Any) -> Any:
    return ops.forward(*autocast_inputs(args[:7]), args[7], 0)[0]


def _plain(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, recompute: bool,
) -> Tensor:  # fmt: skip
    gate, up = ops.project(x, w1, w2, b1, b2)
    return F.linear(activate(gate, activation) * up, w3, b3)


gated_mlp = differentiable(
    "gated_mlp(Tensor x, Tensor w1, Tensor? w2, Tensor w3, Tensor? b1, Tensor? b2, Tensor? b3, "
    "int activation, bool recompute) -> Tensor",
    function=_GatedMLP,
    inference=_inference,
    plain=_plain,
)


def _separate(*args: Any) -> Tensor:
    if args[2] is None:  # to the ops, that would mean that w1 is packed
        raise TypeError("w2 must be a tensor, but got None; packed weights go to swiglu_packed")
    if distributed.is_distributed(args[0], args[1]):
        return distributed.gated_mlp(gated_mlp, *args)
    y: Tensor = gated_mlp(*args)
    return y


def swiglu(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w3: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    recompute: bool = False,
) -> Tensor:
    """linear(silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3), fused.

    Meta's Llama checkpoints call the down projection w2: pass their w1, w3, w2.

    Args:
        x: [..., D].
        w1: the gate projection, [H, D].
        w2: the up projection, [H, D].
        w3: the down projection, [O, H].
        b1: [H]. Each bias is optional on its own.
        b2: [H].
        b3: [O].
        recompute: keep no activations for the backward, which computes gate and up again.

    Returns:
        [..., O], in x's dtype or that of the active autocast.
    """
    return _separate(x, w1, w2, w3, b1, b2, b3, SILU, recompute)


def geglu(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w3: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    approximate: str = "none",
    recompute: bool = False,
) -> Tensor:
    """`swiglu` with F.gelu(gate, approximate=approximate) as the activation."""
    return _separate(x, w1, w2, w3, b1, b2, b3, gelu_activation(approximate), recompute)


def swiglu_packed(
    x: Tensor,
    w12: Tensor,
    w3: Tensor,
    b12: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    recompute: bool = False,
) -> Tensor:
    """`swiglu` with the gate and up projections in one tensor, gate first.

    w12 is [2H, D] or [2, H, D], and b12 is [2H] or [2, H].
    """
    w12, b12 = _flatten_pair(w12, 3), _flatten_pair(b12, 2)
    y: Tensor = gated_mlp(x, w12, None, w3, b12, None, b3, SILU, recompute)
    return y


def _flatten_pair(value: Any, dims: int) -> Any:
    stacked = isinstance(value, Tensor) and value.dim() == dims and value.shape[0] == 2
    return value.flatten(0, 1) if stacked else value
