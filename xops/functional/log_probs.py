"""The output projection and each token's log-probability together."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xops._ops import cross_entropy as loss_ops
from xops._ops import log_probs as ops
from xops._ops.cross_entropy import X
from xops._ops.errors import check_numbers
from xops._ops.softmax import Softmax
from xops._ops.tensors import Maybe, as_matrix
from xops.functional import cross_entropy as loss
from xops.functional.autocast import autocast_inputs, cast_all, is_saved_elsewhere
from xops.functional.entry import applying, differentiable, is_recorded, refuse_double_backward
from xops.functional.saving import spread


class LogProbs(NamedTuple):
    """What `linear_log_probs` returns. Each field has the target's shape."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    top_token: Tensor
    mean_logit: Tensor


@dataclass
class Guess:
    """That a caller only sums the log-probabilities, and takes the other results for metrics.

    While that holds, the forward computes the gradients, which saves the backward a product. A
    backward that finds otherwise computes them again, and gives the guess up. With a frozen head
    the sum may have any weights, since each row of x's gradient comes from one token.
    """

    holds: bool = True


def _is_uniform(values: Tensor) -> bool:
    return torch.equal(values, values.flatten()[0].expand_as(values))


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> Any:
        target, *ctx.settings, ctx.guess = rest
        inputs = autocast_inputs(given := (x, weight, bias))
        ctx.flags = loss.gradient_flags(ctx, given, inputs)
        early = 0, 0
        if ctx.guess:
            ctx.is_frozen = ctx.flags[0] == X
            flags = (X, X) if ctx.is_frozen else ctx.flags
            early = loss.plan_gradients(ctx, inputs[0], weight, *flags)
        log_probs, logsumexp, entropy, mean_logit, top_logit, depth, top_token, *gradients = (
            ops.forward(*inputs, target, *ctx.settings, *early, loss.WORKSPACE_BYTES)
        )
        kept = weight if ctx.guess or is_saved_elsewhere(weight, inputs[1]) else inputs[1]
        ctx.save_for_backward(inputs[0], kept, inputs[2], target, top_logit, depth, *gradients)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(top_token, mean_logit)
        return log_probs, logsumexp, entropy, top_token, mean_logit

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Maybe, ...]:
        refuse_double_backward()
        dlog_probs, *others = grads[:3]
        x, weight, bias, target, top_logit, depth, *gradients = ctx.saved_tensors
        dlosses = torch.zeros_like(depth) if dlog_probs is None else -dlog_probs
        has_others = any(grad is not None for grad in others)
        if ctx.guess:
            if not has_others and ctx.is_frozen:
                factor, dx = gradients
                return spread([dx * (factor * dlosses)[..., None]], ctx.needs_input_grad)
            if not has_others and _is_uniform(dlosses):
                return loss.finish_gradients(ctx, gradients, dlosses.flatten()[0])
            ctx.guess.holds = False
        inputs = *cast_all((x, weight, bias), x.dtype), target, dlosses
        ignore_index, scale, softcap = ctx.settings
        settings = scale, softcap, *ctx.flags, loss.WORKSPACE_BYTES
        if has_others:
            others = [torch.zeros_like(depth) if grad is None else grad for grad in others]
            results = ops.backward(*inputs, *others, top_logit, depth, ignore_index, *settings)
        else:
            results = loss_ops.forward(*inputs, ignore_index, loss_ops.NONE, 0.0, *settings)[2:]
        return spread(results, ctx.needs_input_grad)


_apply = applying(_LogProbs)


def _public(results: list[Tensor]) -> tuple[Tensor, ...]:
    log_probs, logsumexp, entropy, mean_logit, _top_logit, _depth, top_token, *_ = results
    return log_probs, logsumexp, entropy, top_token, mean_logit


def _inference(x: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> tuple[Tensor, ...]:
    inputs = autocast_inputs((x, weight, bias))
    return _public(ops.forward(*inputs, *rest, 0, 0, loss.WORKSPACE_BYTES))


def _plain(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, *settings: float
) -> tuple[Tensor, ...]:
    logits = loss_ops.logits(as_matrix(x), weight, bias, *settings)
    fields = Softmax(logits, target.flatten(), ignore_index).statistics()
    return _public([field.view(target.shape) for field in fields])


_linear_log_probs = differentiable(
    "linear_log_probs(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, "
    "float scale, float softcap) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    training=lambda *args: _apply(*args, None),
    inference=_inference,
    plain=_plain,
)


def guessed_log_probs(
    guess: Guess, x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, *settings: Any
) -> LogProbs:
    """`settings` are the ignore_index, the scale and the cap, which is 0 for none."""
    if guess.holds and target.numel() and is_recorded(x, weight, bias):
        return LogProbs(*_apply(x, weight, bias, target, *settings, guess))
    return LogProbs(*_linear_log_probs(x, weight, bias, target, *settings))


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> LogProbs:
    """What a trainer reads from the softmax of linear(x, weight, bias), without holding the logits.

    Args:
        x: [..., D].
        weight: [V, D].
        target: [...], int64. Labels are not shifted.
        bias: [V].
        ignore_index: tokens with this label get 0 in every field, and add to no gradient.
        logit_scale: multiplies the logits.
        softcap: then takes them to softcap * tanh(logits / softcap).
        temperature: then divides them.
        entropy: whether to return the entropy.

    Returns:
        The target's log-probability, the logsumexp and the entropy, which are differentiable; the
        first token with the largest logit; and the mean logit. Numbers are in fp32, or in fp64 for
        fp64 inputs.
    """
    loss.check_settings(ignore_index, logit_scale, softcap)
    if type(temperature) is not float:
        check_numbers({"temperature": temperature})
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}, expected a positive, finite number")
    settings = ignore_index, logit_scale / temperature, (softcap or 0.0) / temperature
    log_probs, logsumexp, entropies, *rest = _linear_log_probs(x, weight, bias, target, *settings)
    return LogProbs(log_probs, logsumexp, entropies if entropy else None, *rest)
