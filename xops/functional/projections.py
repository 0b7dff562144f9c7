"""Up to three projections of one input, over the weights where they lie."""

from typing import Any

import torch
from torch import Tensor

from xops._ops import projections as ops
from xops._ops.cast import cast
from xops._ops.layer import LORA_SCHEMA
from xops._ops.tensors import Maybe
from xops.functional import quantized
from xops.functional.autocast import autocast_inputs, cast_all, is_saved_elsewhere, were_cast
from xops.functional.entry import applying, differentiable, refuse_double_backward
from xops.functional.saving import save_for_backward, saved_tensors, spread


def _given(*weights: Any) -> list[Any]:
    return [weight for weight in weights if weight is not None]


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w1: Any, w2: Any, w3: Any, b1: Maybe, b2: Maybe, b3: Maybe, *rest: Any
    ) -> tuple[Tensor, ...]:
        *factors, (wide, settings, seed) = rest
        given, wanted = (x, w1, w2, w3, b1, b2, b3), ctx.needs_input_grad
        x, *weights, b1, b2, b3 = inputs = autocast_inputs(given)
        weights = _given(*weights)
        dense = quantized.dense(weights, x.dtype)
        results = ops.forward(x, dense, b1, b2, b3, settings, seed, factors)
        u = results.pop() if factors else None
        wants_dx, *_ = wanted
        casts_again = wants_dx and is_saved_elsewhere(w1, weights[0])
        kept = _given(w1, w2, w3) if casts_again else weights if wants_dx else ()
        needs_x = wide or ops.needs_x(wanted, settings)
        save_for_backward(ctx, x if needs_x else None, seed, u, *factors, *kept)
        ctx.settings = wide, settings, were_cast(given, inputs), casts_again, len(factors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        (wide, settings, in_float, casts_again, count), wanted = ctx.settings, ctx.needs_input_grad
        x, seed, u, *rest = saved_tensors(ctx, dys[0].dtype)
        factors, weights = rest[:count], rest[count:]
        if casts_again:
            weights = cast_all(weights, dys[0].dtype)
        lora = settings, seed, factors
        if not wide:
            return spread(ops.backward(dys, x, weights, wanted, in_float, *lora, u), wanted)
        of_base, grads = wanted[: -1 - count], []
        if any(of_base):
            grads = ops.backward(dys, x, weights, of_base, in_float, *lora, u)
        of_factors = (False,) * len(of_base) + wanted[len(of_base) :]
        if any(of_factors):
            x, *wide_dys = cast([x, *dys], torch.float32)
            grads += ops.backward(wide_dys, x, [], of_factors, (), *lora, None)
        return spread(grads, wanted)


_apply = applying(_Projections)


def _training(*args: Any) -> Any:
    *inputs, wide, settings, seed, factors = args
    return _apply(*inputs, *factors, (wide, tuple(settings), seed))


def _inference(*args: Any) -> Any:
    *given, _, settings, seed, factors = args
    x, w1, w2, w3, *biases = autocast_inputs(given)
    weights = _given(w1, w2, w3)
    return ops.forward(x, weights, *biases, settings, seed, factors)[: len(weights)]


def _plain(*args: Any) -> Any:
    x, w1, w2, w3, *biases, _, settings, seed, factors = args
    return ops.Forward(x, _given(w1, w2, w3), *biases, settings, seed, factors).plain()


# With `wide`, the factors' gradients are computed in fp32, from copies of x and dy.
projections = differentiable(
    "projections(Tensor x, Tensor w1, Tensor? w2, Tensor? w3, Tensor? b1, Tensor? b2, Tensor? b3, "
    f"bool wide, {LORA_SCHEMA}) -> Tensor[]",
    training=_training,
    inference=_inference,
    plain=_plain,
)
