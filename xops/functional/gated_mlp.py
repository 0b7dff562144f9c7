"""The gated MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xops._ops import gated_mlp as ops
from xops._ops.activation import SILU, gelu_activation
from xops._ops.layer import LORA_SCHEMA
from xops._ops.tensors import Maybe
from xops.functional import checkpointed, distributed, quantized
from xops.functional.autocast import (
    autocast_inputs,
    cast_all,
    is_saved_elsewhere,
    product_dtype,
    were_cast,
)
from xops.functional.entry import applying, differentiable, refuse_double_backward
from xops.functional.saving import claim_saved, save_for_backward, saved_tensors, spread


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, w1: Any, w2: Any, w3: Any, b1: Maybe, b2: Maybe, b3: Maybe, *rest: Any
    ) -> Tensor:
        *factors, residual, (activation, recompute, settings, seed) = rest
        dense = inputs = autocast_inputs(given := (x, w1, w2, w3, b1, b2, b3))
        if is_quantized := quantized.Quantized in (type(w1), type(w2), type(w3)):
            dense = quantized.dense(inputs, product_dtype(x))
        needs = ops.needs_of(ctx.needs_input_grad, settings)
        planes = 0 if recompute else needs.planes
        results = checkpointed.mlp_forward(
            ctx, dense, activation, planes, settings, seed, factors, residual
        )

        in_float: Sequence[bool] = ()
        casts_again = False
        if inputs is not given:
            in_float, (x, _, _, w3_copy, *_) = were_cast(given, inputs), inputs
            if not (casts_again := is_saved_elsewhere(w3, w3_copy)):
                _, w1, w2, w3, b1, b2, _ = inputs
        ctx.settings = activation, w2 is None, in_float, settings, casts_again, is_quantized
        if not (recompute and needs.planes):
            x, w3, b1, b2 = x if needs.x else None, w3 if needs.gate_and_up else None, None, None
            if not needs.dx:
                w1 = w2 = None
        saved, u = results[1] if planes else None, results[-1] if factors else None
        if is_quantized or factors:
            save_for_backward(ctx, saved, x, w1, w2, w3, b1, b2, seed, u, *factors)
        else:  # which is quicker
            ctx.save_for_backward(saved, x, w1, w2, w3, b1, b2, seed, u, *factors)
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        activation, packed, in_float, settings, casts_again, is_quantized = ctx.settings
        kept = saved_tensors(ctx, dy.dtype) if is_quantized or settings else ctx.saved_tensors
        saved, x, w1, w2, w3, b1, b2, seed, u, *factors = kept
        if casts_again:
            w1, w2, w3, b1, b2 = cast_all((w1, w2, w3, b1, b2), dy.dtype)
        wanted = ctx.needs_input_grad
        grads = (ops.backward_overwriting if claim_saved(ctx) else ops.backward)(
            dy, saved, x, w1, w2, w3, b1, b2,
            activation, packed, wanted, in_float, settings, seed, factors, u,
        )  # fmt: skip
        grads.append(dy)  # for the residual
        return spread(grads, wanted)


_apply = applying(_GatedMLP)


def _training(
    x: Tensor, w1: Any, w2: Any, w3: Any, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, recompute: bool, settings: Sequence[float] | None = None, seed: Maybe = None,
    factors: Sequence[Tensor] | None = None, residual: Maybe = None,
) -> Any:  # fmt: skip
    options = activation, recompute, tuple(settings or ()), seed
    y = _apply(x, w1, w2, w3, b1, b2, b3, *factors or (), residual, options)
    return checkpointed.finished(y)


def _inference(
    x: Tensor, w1: Tensor, w2: Maybe, w3: Tensor, b1: Maybe, b2: Maybe, b3: Maybe,
    activation: int, recompute: bool, settings: Sequence[float] | None = None, seed: Maybe = None,
    factors: Sequence[Tensor] | None = None, residual: Maybe = None,
) -> Any:  # fmt: skip
    inputs = autocast_inputs((x, w1, w2, w3, b1, b2, b3))
    return ops.forward(*inputs, activation, 0, settings or (), seed, factors or (), residual)[0]


def _define(name: str, rest: str) -> Any:
    return differentiable(
        f"{name}(Tensor x, Tensor w1, Tensor? w2, Tensor w3, Tensor? b1, Tensor? b2, Tensor? b3, "
        f"int activation, bool recompute, {rest}) -> Tensor",
        training=_training,
        inference=_inference,
        plain=lambda *args: ops.Forward(*args).plain(),
    )


gated_mlp = _define(
    "gated_mlp",
    "float[]? settings=None, Tensor? seed=None, Tensor[]? factors=None, Tensor? residual=None",
)
_define("adapted_mlp", LORA_SCHEMA)  # which saved programs of format 1 call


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
