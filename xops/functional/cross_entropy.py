"""The output projection and the cross-entropy loss together."""

import math
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops import cross_entropy as ops
from xops._ops.cross_entropy import NONE, REDUCTIONS, WEIGHT, WEIGHT_LATER, X
from xops._ops.errors import check_numbers
from xops._ops.scale import scale, scale_in_place
from xops._ops.tensors import Maybe, as_matrix
from xops.functional.autocast import autocast_inputs, cast_all, is_saved_elsewhere, were_cast
from xops.functional.entry import applying, differentiable, refuse_double_backward
from xops.functional.saving import claim_saved, owns_saved, spread

# For a chunk of tokens. The parts of a split product come on top, and keep the whole below 1 GiB.
WORKSPACE_BYTES = 880 << 20
SMALL_GRADIENT_BYTES = 256 << 20
_holder: Callable[[], Any] = lambda: None  # noqa: E731 (a weak reference, once there is one)


def gradient_flags(ctx: Any, given: Sequence[Any], inputs: Sequence[Any]) -> tuple[int, int]:
    """The ops' `wanted` and `in_float`, from their inputs before and after autocast."""
    in_float = 0 if inputs is given else sum(compress(ops.FLAGS, were_cast(given, inputs)))
    return sum(compress(ops.FLAGS, ctx.needs_input_grad)), in_float


def _postpones_weight_gradient(ctx: Any, x: Tensor, weight: Tensor, in_float: int) -> bool:
    """Whether the backward computes it, so that the graph holds no more than eager's would.

    That costs an op call, so one loss at a time may hold a small gradient. A traced number of
    tokens that may vary gives False, so that one graph serves them all.
    """
    global _holder
    if not isinstance(x, Tensor) or not (shape := x.shape):
        return False  # the op says what is wrong
    element_bytes, width = ops.gradient_dtype(x, in_float & WEIGHT).itemsize, shape[-1]
    # Eager saves a log-probability for each token, where the gradient has a row of the weight.
    if (x.numel() * max(4, x.itemsize) < width * width * element_bytes) is not True:
        return False
    if not ctx.owns_saved or weight.numel() * element_bytes > SMALL_GRADIENT_BYTES:
        return True
    if (other := _holder()) is not None and not getattr(other, "claimed", True):
        return True
    _holder = weakref.ref(ctx)
    return False


def plan_gradients(
    ctx: Any, x: Tensor, weight: Tensor, wanted: int, in_float: int
) -> tuple[int, int]:
    """For a forward that computes its gradients at once: the op's `wanted` and `in_float`."""
    ctx.owns_saved, ctx.claimed = owns_saved(x), False
    if wanted & WEIGHT and _postpones_weight_gradient(ctx, x, weight, in_float):
        wanted += WEIGHT_LATER - WEIGHT
    ctx.wanted, ctx.in_float = wanted, in_float
    return wanted, in_float


def finish_gradients(ctx: Any, saved: Sequence[Tensor], dloss: Tensor) -> tuple[Maybe, ...]:
    """For its backward. `saved` is what the op returned after the loss."""
    factor, *grads = saved
    new = []
    if ctx.wanted & WEIGHT_LATER:
        *grads, dlogits, rows, count = grads
        new.append(ops.weight_gradient(dlogits, rows, count, bool(ctx.in_float & WEIGHT)))
    if claim_saved(ctx):
        scale_in_place(grads + new, factor, dloss)
    else:
        grads = grads and scale(grads, factor, dloss)
        if new:
            scale_in_place(new, factor, dloss)
    place = 1 if ctx.wanted & X else 0
    return spread(grads[:place] + new + grads[place:], ctx.needs_input_grad)


class _ReducedLoss(torch.autograd.Function):
    """The forward computes the gradients, and the backward scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> Any:
        target, *settings = rest
        inputs = autocast_inputs(given := (x, weight, bias))
        flags = gradient_flags(ctx, given, inputs)
        flags = plan_gradients(ctx, inputs[0], weight, *flags)
        loss, *saved = ops.forward(*inputs, target, None, *settings, *flags, WORKSPACE_BYTES)
        ctx.save_for_backward(*saved)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        return finish_gradients(ctx, ctx.saved_tensors, dloss)


class _TokenLosses(torch.autograd.Function):
    """Each token's share of the gradients is known only in the backward, which starts again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> Any:
        target, *settings = rest
        inputs = autocast_inputs(given := (x, weight, bias))
        flags = gradient_flags(ctx, given, inputs)
        losses = ops.forward(*inputs, target, None, *settings, 0, 0, WORKSPACE_BYTES)[0]
        kept = weight if is_saved_elsewhere(weight, inputs[1]) else inputs[1]
        ctx.save_for_backward(inputs[0], kept, inputs[2], target)
        ctx.settings = (*settings, *flags, WORKSPACE_BYTES)
        return losses

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        saved = ctx.saved_tensors
        _, _, *grads = ops.forward(*cast_all(saved, saved[0].dtype), dlosses, *ctx.settings)
        return spread(grads, ctx.needs_input_grad)


_token_losses, _reduced_loss = applying(_TokenLosses), applying(_ReducedLoss)


def _training(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, reduction: int,
    *rest: Any,
) -> Any:  # fmt: skip
    apply = _token_losses if reduction == NONE else _reduced_loss
    return apply(x, weight, bias, target, ignore_index, reduction, *rest)


def _inference(x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, *settings: Any) -> Any:
    inputs = autocast_inputs((x, weight, bias))
    return ops.forward(*inputs, target, None, *settings, 0, 0, WORKSPACE_BYTES)[0]


def _plain(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor,
    ignore_index: int, reduction: int, smoothing: float, scale: float, softcap: float,
) -> Tensor:  # fmt: skip
    loss = F.cross_entropy(
        ops.logits(as_matrix(x), weight, bias, scale, softcap),
        target.flatten(),
        ignore_index=ignore_index,
        reduction=REDUCTIONS[reduction],
        label_smoothing=smoothing,
    )
    return loss.view(target.shape) if reduction == NONE else loss


_linear_cross_entropy = differentiable(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, "
    "int reduction, float smoothing, float scale, float softcap) -> Tensor",
    training=_training,
    inference=_inference,
    plain=_plain,
)


def check_settings(ignore_index: int, logit_scale: float, softcap: float | None) -> None:
    cap = 1.0 if softcap is None else softcap
    if not (type(logit_scale) is type(cap) is float and type(ignore_index) is int):
        check_numbers({"ignore_index": ignore_index, "logit_scale": logit_scale, "softcap": cap})
    if not 0 < cap < math.inf:
        raise ValueError(f"softcap is {softcap}, expected a positive, finite number or None")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """F.cross_entropy of linear(x, weight, bias), without ever holding all the logits.

    Args:
        x: [..., D].
        weight: [V, D].
        target: [...], int64. Labels are not shifted.
        bias: [V].
        ignore_index: tokens with this label add nothing to the loss or the gradients.
        reduction: "mean" over the other tokens, "sum", or "none" for target's shape.
        label_smoothing: as in F.cross_entropy.
        logit_scale: multiplies the logits.
        softcap: then takes them to softcap * tanh(logits / softcap).

    Returns:
        The loss in fp32, or in fp64 for fp64 inputs.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f'reduction is {reduction!r}, expected "mean", "sum" or "none"')
    check_settings(ignore_index, logit_scale, softcap)
    if type(label_smoothing) is not float:
        check_numbers({"label_smoothing": label_smoothing})
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, expected 0 to 1")
    settings = (REDUCTIONS.index(reduction), label_smoothing, logit_scale, softcap or 0.0)
    loss: Tensor = _linear_cross_entropy(x, weight, bias, target, ignore_index, *settings)
    return loss
