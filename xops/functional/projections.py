"""Up to three projections of one input, over the weights where they lie."""

from typing import Any

import torch
from torch import Tensor

from xops._ops import adapters
from xops._ops import projections as ops
from xops._ops.cast import cast
from xops._ops.tensors import Maybe
from xops.functional import quantized
from xops.functional.autocast import autocast_inputs, cast_all, is_saved_elsewhere
from xops.functional.entry import applying, differentiable, refuse_double_backward
from xops.functional.saving import factor_bits, gradient_bits, spread


def _given(weights: Any) -> list[Any]:
    return [weight for weight in weights if weight is not None]


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        inputs, (ctx.wide, ctx.settings, seed, *factors) = args[:7], args[7:]
        x, *weights, b1, b2, b3 = casts = autocast_inputs(inputs)
        wanted, ctx.in_float = gradient_bits(inputs, casts, ctx.needs_input_grad)
        ctx.wanted = wanted | factor_bits(ctx.needs_input_grad[10:])
        weights = _given(weights)
        dense = quantized.dense(weights, x.dtype)
        results = ops.forward(x, dense, b1, b2, b3, ctx.settings, seed, factors)
        u = results.pop() if factors else None
        needs_x = ctx.wide or adapters.needs(ctx.wanted, ctx.settings) & ops.WEIGHTS
        kept = weights if wanted & ops.X else []
        ctx.casts_again = bool(kept) and is_saved_elsewhere(inputs[1], kept[0])
        if ctx.casts_again:
            kept = _given(inputs[1:4])
        quantized.save_for_backward(ctx, x if needs_x else None, seed, u, *factors, *kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        x, seed, u, *rest = quantized.saved_tensors(ctx, dys[0].dtype)
        count = len(ctx.settings) // 2
        lora, weights = (ctx.settings, seed, rest[:count]), rest[count:]
        if ctx.casts_again:
            weights = cast_all(weights, dys[0].dtype)
        wanted = ctx.wanted % (1 << adapters.FIRST_BIT) if ctx.wide else ctx.wanted
        grads = (
            ops.backward(list(dys), x, weights, wanted, ctx.in_float, *lora, u) if wanted else []
        )
        if wanted != ctx.wanted:
            x, *wide_dys = cast([x, *dys], torch.float32)
            grads += ops.backward(wide_dys, x, [], ctx.wanted - wanted, 0, *lora, None)
        return spread(grads, ctx.needs_input_grad)


def _inference(*args: Any) -> Any:
    x, *weights, b1, b2, b3 = autocast_inputs(args[:7])
    weights = _given(weights)
    return ops.forward(x, weights, b1, b2, b3, *args[8:])[: len(weights)]


def _plain(x: Tensor, *args: Any) -> list[Tensor]:
    return ops.plain(x, _given(args[:3]), list(args[3:6]), adapters.Adapters(*args[7:]))


# With `wide`, the factors' gradients are computed in fp32, from copies of x and dy.
projections = differentiable(
    "projections(Tensor x, Tensor w1, Tensor? w2, Tensor? w3, Tensor? b1, Tensor? b2, Tensor? b3, "
    f"bool wide, {adapters.SCHEMA}) -> Tensor[]",
    training=applying(_Projections),
    inference=_inference,
    plain=_plain,
)
