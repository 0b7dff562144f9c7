"""The output projection and the cross-entropy loss together."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops import cross_entropy as ops
from xops._ops.cross_entropy import NONE, REDUCTIONS
from xops._ops.scale import scale, scale_in_place
from xops._ops.tensors import Maybe, as_matrix
from xops.functional.autocast import autocast_inputs
from xops.functional.entry import differentiable, refuse_double_backward
from xops.functional.saving import gradient_bits, is_last_use, owns_saved, spread

# For a chunk of tokens. The parts of a split product come on top, and keep the whole below 1 GiB.
WORKSPACE_BYTES = 880 << 20


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> Any:
        target, *settings = rest
        bits = gradient_bits((x, weight, bias), ctx.needs_input_grad)
        inputs = (*autocast_inputs((x, weight, bias)), target)
        ctx.per_token = settings[1] == NONE
        if ctx.per_token:  # each token's share of the gradients is known only in the backward
            ctx.save_for_backward(*inputs)
            ctx.settings = (*settings, *bits, WORKSPACE_BYTES)
            return ops.forward(*inputs, None, *settings, 0, 0, WORKSPACE_BYTES)[0]
        loss, *saved = ops.forward(*inputs, None, *settings, *bits, WORKSPACE_BYTES)
        ctx.save_for_backward(*saved)
        ctx.owns_saved = owns_saved(loss)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Maybe, ...]:
        refuse_double_backward()
        if ctx.per_token:
            _, _, *grads = ops.forward(*ctx.saved_tensors, dloss, *ctx.settings)
        else:
            factor, *grads = ctx.saved_tensors
            if is_last_use(ctx):
                scale_in_place(grads, factor, dloss)
            else:
                grads = scale(grads, factor, dloss)
        return spread(grads, ctx.needs_input_grad)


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
    function=_LinearCrossEntropy,
    inference=_inference,
    plain=_plain,
)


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
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, expected 0 to 1")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, expected a positive, finite number or None")
    settings = (REDUCTIONS.index(reduction), label_smoothing, logit_scale, softcap or 0.0)
    loss: Tensor = _linear_cross_entropy(x, weight, bias, target, ignore_index, *settings)
    return loss
