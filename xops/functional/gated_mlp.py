"""The gated MLP."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops import adapters
from xops._ops import gated_mlp as ops
from xops._ops.activation import SILU, activate, gelu_activation
from xops._ops.gated_mlp import B3, BELOW_HIDDEN, W1, W2, W3, X
from xops._ops.tensors import Maybe
from xops.functional import checkpointed, distributed, quantized
from xops.functional.autocast import autocast_inputs, cast_all, is_saved_elsewhere
from xops.functional.entry import applying, differentiable, refuse_double_backward
from xops.functional.saving import claim_saved, factor_bits, gradient_bits, spread


def _planes(needs: int, recompute: bool) -> int:
    return 0 if recompute else 2 if needs & BELOW_HIDDEN else 1 if needs & W3 else 0


def _kept(
    ctx: Any, needs: int, recompute: bool, results: list[Tensor], given: Any, inputs: Sequence[Any]
) -> Any:
    """The backward's tensors after dy, with None for what these gradients do not need."""
    ctx.casts_again = inputs is not given and is_saved_elsewhere(given[3], inputs[3])
    x, w1, w2, w3, b1, b2, _ = (inputs[0], *given[1:]) if ctx.casts_again else inputs
    if recompute and needs != B3:
        return None, x, w1, w2, w3, b1, b2
    return (
        results[1] if needs & ~B3 else None,
        x if needs & (W1 | W2) else None,
        w1 if needs & X else None,
        w2 if needs & X else None,
        w3 if needs & BELOW_HIDDEN else None,
        None,
        None,
    )


def _backward(ctx: Any, dy: Tensor, kept: Sequence[Any], *settings: Any) -> tuple[Maybe, ...]:
    refuse_double_backward()
    if ctx.casts_again:
        kept = cast_all(kept, dy.dtype)
    op = ops.backward_overwriting if claim_saved(ctx) else ops.backward
    return spread(op(dy, *kept, *settings), ctx.needs_input_grad)


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *given, activation, recompute = args
        inputs = autocast_inputs(given)
        wanted, in_float = gradient_bits(given, inputs, ctx.needs_input_grad)
        planes = _planes(wanted, recompute)
        results = checkpointed.forward(ctx, inputs, activation, planes, adapters.NONE)
        ctx.save_for_backward(*_kept(ctx, wanted, recompute, results, given, inputs))
        ctx.settings = (activation, inputs[2] is None, wanted, in_float, *adapters.NONE, None)
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        return _backward(ctx, dy, ctx.saved_tensors, *ctx.settings)


class _AdaptedMLP(torch.autograd.Function):
    """Adapters and quantised weights, whose handling would slow the plain MLP's small calls."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        given, (activation, recompute, settings, seed, *factors) = args[:7], args[7:]
        inputs = autocast_inputs(given)
        wanted, in_float = gradient_bits(given, inputs, ctx.needs_input_grad)
        wanted |= factor_bits(ctx.needs_input_grad[11:])
        needs = adapters.needs(wanted, settings)
        dense, planes = quantized.dense(inputs, inputs[0].dtype), _planes(needs, recompute)
        results = checkpointed.forward(ctx, dense, activation, planes, (settings, seed, factors))
        kept = _kept(ctx, needs, recompute, results, given, inputs)
        quantized.save_for_backward(ctx, *kept, seed, results[-1] if factors else None, *factors)
        ctx.settings = (activation, inputs[2] is None, wanted, in_float), settings
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        saved, (own, settings) = quantized.saved_tensors(ctx, dy.dtype), ctx.settings
        seed, u, *factors = saved[7:]
        return _backward(ctx, dy, saved[:7], *own, settings, seed, factors, u)


def _inference(*args: Any) -> Any:
    return ops.forward(*autocast_inputs(args[:7]), args[7], 0, *args[9:] or adapters.NONE)[0]


def _plain(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, recompute: bool, *rest: Any,
) -> Tensor:  # fmt: skip
    lora = adapters.Adapters(*rest or adapters.NONE)
    gate, up = ops.project(x, w1, w2, b1, b2, lora)
    hidden = activate(gate, activation) * up
    return lora.add(2, hidden, F.linear(hidden, w3, b3))


_ARGUMENTS = (
    "Tensor x, Tensor w1, Tensor? w2, Tensor w3, Tensor? b1, Tensor? b2, Tensor? b3, "
    "int activation, bool recompute"
)
gated_mlp = differentiable(
    f"gated_mlp({_ARGUMENTS}) -> Tensor",
    training=checkpointed.finishing(applying(_GatedMLP)),
    inference=_inference,
    plain=_plain,
)
adapted_mlp = differentiable(
    f"adapted_mlp({_ARGUMENTS}, {adapters.SCHEMA}) -> Tensor",
    training=checkpointed.finishing(applying(_AdaptedMLP)),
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
