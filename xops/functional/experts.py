"""Routed experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xops._ops import experts as ops
from xops._ops.activation import SILU
from xops._ops.expert_gate import LIMIT_HAS_GRADIENT, Gate
from xops._ops.tensors import Maybe
from xops.functional import checkpointed
from xops.functional.autocast import autocast_dtype, cast_all, product_dtype, were_cast
from xops.functional.entry import applying, differentiable, refuse_double_backward
from xops.functional.saving import claim_saved, spread

_TENSORS = len(ops.INPUTS)
_PLAIN_SETTINGS = (*Gate(SILU).numbers(), 1.0, 1.0)


def _autocast(tensors: Sequence[Any]) -> Sequence[Any]:
    """The scores keep their dtype, since they are in no matrix product."""
    x, experts, scores, *parameters = tensors
    if (dtype := autocast_dtype(x)) is None:
        return tensors
    x, *parameters = cast_all([x, *parameters], dtype)
    return x, experts, scores, *parameters


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        given, (*ctx.settings, recompute) = args[:_TENSORS], args[_TENSORS:]
        x, *others = inputs = _autocast(given)
        needs = ops.Needs.of(ctx.needs_input_grad)
        saves = needs.gate_up and not recompute
        y, *saved = checkpointed.experts_forward(ctx, (*inputs, *ctx.settings), saves)
        ctx.in_float = were_cast(given, inputs)
        keeps_x = needs.x or (needs.gate_up and recompute)
        ctx.save_for_backward(saved[0] if saved else None, x if keeps_x else None, *others)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        (saved, *inputs), wanted = ctx.saved_tensors, ctx.needs_input_grad
        op = ops.backward_overwriting if claim_saved(ctx) else ops.backward
        grads = op(*inputs, *ctx.settings, dy, saved, wanted, ctx.in_float, LIMIT_HAS_GRADIENT)
        return spread(grads, wanted)


_apply = applying(_Experts)


def _are_ids(experts: Any, w12: Tensor) -> bool:
    return (
        isinstance(experts, Tensor)
        and experts.dtype in ops.ID_TYPES
        and experts.device == w12.device
    )


def _with_chosen_experts(args: Sequence[Any]) -> Sequence[Any]:
    """The arguments with an expert for each choice, if autocast then has less to cast."""
    x, experts, scores, *parameters = tensors = args[:_TENSORS]
    w12 = parameters[0]
    is_cast = isinstance(w12, Tensor) and w12.dim() == 3 and product_dtype(w12) != w12.dtype
    if not (is_cast and _are_ids(experts, w12) and 0 < 2 * experts.numel() < w12.shape[0]):
        return tensors
    count, choices = w12.shape[0], experts.numel()
    if not all(
        one is None or (isinstance(one, Tensor) and one.shape[:1] == (count,)) for one in parameters
    ):
        return tensors  # for the op to refuse
    chosen = experts.flatten().clamp(0, count - 1)
    own = torch.arange(choices, dtype=experts.dtype, device=experts.device).view(experts.shape)
    # An id that is negative or skipped still is.
    experts = own.where((experts >= 0) & (experts < count), experts)
    return x, experts, scores, *(one if one is None else one[chosen] for one in parameters)


def _inference(*args: Any) -> Any:
    inputs = _autocast(_with_chosen_experts(args)) if autocast_dtype(args[0]) else args[:_TENSORS]
    return ops.forward(*inputs, *args[_TENSORS:-1], False)[0]


def _plain(x: Tensor, experts: Tensor, scores: Tensor, *others: Any) -> Tensor:
    def cast(value: Any) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(product_dtype(value)) if is_float else value

    return ops.Forward(cast(x), experts, scores, *map(cast, others)).plain()


routed_experts = differentiable(
    f"experts(Tensor x, {ops.SCHEMA}, bool recompute) -> Tensor",
    training=lambda *args: checkpointed.finished(_apply(*args)),
    inference=_inference,
    plain=_plain,
)


def _lies_by_columns(weight: Any) -> bool:
    return (
        isinstance(weight, Tensor)
        and weight.dim() == 3
        and weight.stride(1) == 1 != weight.stride(2)
    )


def moe_swiglu(
    x: Tensor,
    w12: Tensor,
    w3: Tensor,
    experts: Tensor,
    scores: Tensor,
    b12: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    recompute: bool = False,
) -> Tensor:
    """The sum over k of scores[..., k] * swiglu_packed(x, w12[e], w3[e], b12[e], b3[e]), fused.

    Here e is experts[..., k]. An id of E or more adds nothing, and a negative one is an error.

    Args:
        x: [..., D].
        w12: each expert's gate and up projection, [E, 2H, D], gate first.
        w3: each expert's down projection, [E, O, H].
        experts: each token's choices, [..., K], in int32 or int64.
        scores: their weights, [..., K], in any floating-point dtype.
        b12: [E, 2H]. Each bias is optional on its own.
        b3: [E, O].
        recompute: keep no activations for the backward, which computes gate and up again.

    Returns:
        [..., O], in x's dtype or that of the active autocast.
    """
    if transposed := _lies_by_columns(w12) and _lies_by_columns(w3):
        w12, w3 = w12.mT, w3.mT
    y: Tensor = routed_experts(
        x, experts, scores, w12, w3, b12, b3, None, None, None, None,
        SILU, _PLAIN_SETTINGS, False, transposed, recompute,
    )  # fmt: skip
    return y
