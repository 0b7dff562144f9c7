"""RMSNorm, with an optional residual add."""

from typing import Any, overload

import torch
from torch import Tensor

from xops._ops import rms_norm as ops
from xops._ops.errors import check_numbers
from xops._ops.tensors import Maybe
from xops.functional import distributed
from xops.functional.autocast import promote_under_autocast
from xops.functional.entry import applying, differentiable, is_recorded, refuse_double_backward


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Maybe, residual: Maybe, eps: float, offset: float
    ) -> tuple[Tensor, ...]:
        results = tuple(ops.forward(x, weight, residual, eps, offset))
        wants_x, wants_weight, wants_residual, _, _ = ctx.needs_input_grad
        ctx.settings = (eps, offset, wants_x or wants_residual, wants_weight)
        ctx.save_for_backward(x if residual is None else results[1], weight)
        if residual is not None:
            ctx.set_materialize_grads(False)
            if not (wants_x or wants_residual):
                ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, dy: Maybe, dsum: Maybe = None) -> tuple[Maybe, ...]:
        refuse_double_backward()
        wants_x, wants_weight, wants_residual, _, _ = ctx.needs_input_grad
        dx, dweight = dsum, None
        if dy is not None:
            grads = ops.backward(dy, dsum, *ctx.saved_tensors, *ctx.settings)
            dx, dweight = grads[0], grads[-1] if wants_weight else None
        return dx if wants_x else None, dweight, dx if wants_residual else None, None, None


class _ForkedRMSNorm(_RMSNorm):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return *_RMSNorm.forward(ctx, x, *args), x


_forked = applying(_ForkedRMSNorm)
_rms_norm = differentiable(
    "rms_norm(Tensor x, Tensor? weight, Tensor? residual, float eps, float offset) -> Tensor[]",
    training=applying(_RMSNorm),
    inference=ops.forward,
    plain=ops.plain,
)


@overload
def rms_norm(
    x: Tensor, weight: Maybe, eps: float = ..., *, offset: float = ..., residual: None = None
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Maybe, eps: float = ..., *, offset: float = ..., residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Maybe, eps: float = 1e-6, *, offset: float = 0.0, residual: Maybe = None
) -> Any:
    """x / sqrt(mean(x^2) + eps) * (weight + offset) over the last dimension, in x's dtype.

    Args:
        x: [..., D].
        weight: [D] in any floating-point dtype, or None.
        eps: added to the mean square.
        offset: added to the weight in fp32; 1 for Gemma.
        residual: like x. With it, the result is (rms_norm(x + residual), x + residual).
    """
    if type(eps) is not float or type(offset) is not float:
        check_numbers({"eps": eps, "offset": offset})
    if residual is not None:
        x, residual = promote_under_autocast(x, residual)
    if distributed.is_distributed(x, weight):
        results = distributed.rms_norm(_rms_norm, x, weight, residual, eps, offset)
    else:
        results = _rms_norm(x, weight, residual, eps, offset)
    return results[0] if residual is None else tuple(results)


def forked_rms_norm(x: Tensor, weight: Maybe, eps: float, offset: float) -> Any:
    """The norm, and x for the residual stream, whose gradient then joins dx within the kernel."""
    if type(eps) is float and is_recorded(x) and not distributed.is_distributed(x, weight):
        return _forked(x, weight, None, eps, offset)
    return rms_norm(x, weight, eps, offset=offset), x
