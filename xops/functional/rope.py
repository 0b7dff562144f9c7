"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from xops._ops import rope as ops
from xops._ops.tensors import Maybe, widen
from xops.functional.entry import (
    applying,
    differentiable,
    is_differentiated,
    refuse_double_backward,
)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> tuple[Tensor, ...]:
        results = tuple(ops.forward(q, k, cos, sin, interleaved, False))
        wants_q, wants_k, wants_cos, wants_sin, _ = ctx.needs_input_grad
        ctx.interleaved = interleaved
        if wants_cos or wants_sin:
            ctx.save_for_backward(cos, sin, q, k)
            return results
        ctx.save_for_backward(cos, sin)
        if not (wants_q and wants_k):
            ctx.mark_non_differentiable(results[wants_q])
        return results

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        cos, sin, *inputs = ctx.saved_tensors
        wants_q, wants_k, *_ = ctx.needs_input_grad
        dtables: list[Maybe] = [None, None]
        if inputs:
            x, dy = (widen(torch.cat(pair, 1)[..., : cos.shape[2]]) for pair in (inputs, (dq, dk)))
            factors = x, ops.quarter_turn(x, ctx.interleaved)
            dtables = [(dy * factor).sum(1).sum_to_size(cos.shape) for factor in factors]
        # Whichever is not wanted goes in with no heads.
        dq, dk = dq if wants_q else dq[:, :0], dk if wants_k else dk[:, :0]
        dq, dk = ops.forward(dq, dk, cos, sin, ctx.interleaved, True)
        return dq if wants_q else None, dk if wants_k else None, *dtables, None


_rope = differentiable(
    "rope(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved) -> Tensor[]",
    training=applying(_Rope),
    inference=lambda *args: ops.forward(*args, False),
    plain=lambda q, k, *rest: [ops.rotate(q, *rest), ops.rotate(k, *rest)],
)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """x * cos + rotate(x) * sin on the first R columns of each head of q and k, in their dtype.

    Args:
        q: [B, heads, S, head], with any strides.
        k: the same, with its own number of heads.
        cos: [B or 1, S, R], with a value for each of the R columns; R is even and at most head.
        sin: like cos.
        interleaved: pairs are neighbouring columns, and not R / 2 apart.
        inplace: write the results into q and k, and return those.
    """
    if not inplace:
        q, k = _rope(q, k, cos, sin, interleaved)
    elif torch.compiler.is_compiling() or is_differentiated(q, k, cos, sin):
        # Autograd cannot follow one op that writes two views.
        for x, rotated in zip((q, k), _rope(q, k, cos, sin, interleaved), strict=True):
            x.copy_(rotated)
    else:
        ops.forward_in_place(q, k, cos, sin, interleaved)
        torch.autograd.graph.increment_version((q, k))
    return q, k
