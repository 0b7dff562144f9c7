"""Attention's three input projections, over the weights where they lie."""

from typing import Any

import torch
from torch import Tensor

from xops._ops import qkv as ops
from xops.functional.autocast import autocast_inputs
from xops.functional.entry import differentiable, refuse_double_backward
from xops.functional.saving import gradient_bits, spread


class _Qkv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.bits = wanted, _ = gradient_bits(inputs, ctx.needs_input_grad)
        x, *weights, bq, bk, bv = autocast_inputs(inputs)
        results = tuple(ops.forward(x, weights, bq, bk, bv))
        ctx.save_for_backward(x if wanted & ops.WEIGHTS else None, *weights)
        return results

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, *weights = ctx.saved_tensors
        return spread(ops.backward(list(dys), x, weights, *ctx.bits), ctx.needs_input_grad)


def _inference(*inputs: Any) -> Any:
    x, *weights, bq, bk, bv = autocast_inputs(inputs)
    return ops.forward(x, weights, bq, bk, bv)


qkv = differentiable(
    "qkv(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor? bq, Tensor? bk, Tensor? bv) "
    "-> Tensor[]",
    function=_Qkv,
    inference=_inference,
    plain=lambda x, *parameters: ops.plain(x, list(parameters[:3]), *parameters[3:]),
)
