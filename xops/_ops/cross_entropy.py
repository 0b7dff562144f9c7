"""The output projection and the loss, in chunks of tokens that fit in `workspace` bytes.

A chunk's logits exist only once, so `forward` computes the gradients along with the loss. It
returns the loss, a scalar factor, and the gradients whose flags are set in `wanted`, which are
still to be multiplied by that factor. They are in fp32 where `in_float` has the flag too, and
always for fp16 inputs, since a loss scale is not known yet. For a loss of each token, `dlosses` is
its gradient and the factor is 1. A `softcap` of 0 stands for none.

With few tokens, the logits' gradient is smaller than the weight's. The flag WEIGHT_LATER, in the
place of WEIGHT, adds three last results, from which `weight_gradient` computes that: the logits'
gradient [T, V], the tokens' x [T, D], and the count of leading rows that may be nonzero.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.errors import check_alike, check_has_rows, check_indices, check_shape
from xops._ops.library import define
from xops._ops.softmax import Softmax
from xops._ops.tensors import Maybe, new_padded, wide_dtype, widen

NONE, MEAN, SUM = range(3)  # as in csrc/rowwise/loss.h
REDUCTIONS = ("none", "mean", "sum")
# Saved programs hold `wanted` and `in_float` as sums of these.
X, WEIGHT, BIAS = FLAGS = (1, 2, 4)
WEIGHT_LATER = 8
# csrc/layers/loss.cpp has these too, with their reasons.
HALF_LIFT = 1 << 15
MOST_COUNTED_WORDS = 200_000


def check(x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, *_: object) -> None:
    check_alike({"x": x, "weight": weight}, {"bias": bias})
    check_has_rows(x)
    check_shape("weight", weight, "[V, D], with D from x", None, x.shape[-1])
    check_shape("bias", bias, "one for each row of weight", weight.shape[0])
    check_indices("x", x, "target", target)
    check_shape("target", target, "one label for each row of x", *x.shape[:-1])


def logits(x: Tensor, weight: Tensor, bias: Maybe, scale: float, softcap: float) -> Tensor:
    scaled = widen(F.linear(x, weight, bias)) * scale
    return softcap * torch.tanh(scaled / softcap) if softcap else scaled


def gradient_dtype(x: Tensor, in_float: int) -> torch.dtype:
    return torch.float32 if in_float or x.dtype == torch.float16 else x.dtype


def new_grads(inputs: tuple[Any, ...], wanted: int, in_float: int) -> dict[int, Tensor]:
    return {
        flag: tensor.new_empty(tensor.shape, dtype=gradient_dtype(inputs[0], in_float & flag))
        for flag, tensor in zip(FLAGS, inputs, strict=True)
        if wanted & flag
    }


def _new_factors(x: Tensor, weight: Tensor, target: Tensor, wanted: int) -> list[Tensor]:
    """What `weight_gradient` takes."""
    if not wanted & WEIGHT_LATER:
        return []
    matrices = [new_padded(x, target.numel(), width) for width in weight.shape]
    return [*matrices, x.new_empty((), dtype=torch.int32)]


def in_chunks(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, dlosses: Maybe,
    ignore_index: int, reduction: int, smoothing: float, scale: float, softcap: float,
    wanted: int, in_float: int, workspace: int,
    *, visit: Callable[[slice, Softmax], Maybe] | None = None,
) -> list[Tensor]:  # fmt: skip
    """The reference kernel. `visit` sees each chunk, and may add to its logits' gradient."""
    (v, d), tokens, wide = weight.shape, target.numel(), wide_dtype(x)
    grads = new_grads((x, weight, bias), wanted, in_float)
    totals = {flag: torch.zeros_like(grads[flag], dtype=wide) for flag in grads.keys() - {X}}
    rows, labels = x.reshape(tokens, d), target.reshape(tokens)
    labelled = labels != ignore_index
    count = labelled.sum()
    factors = _new_factors(x, weight, target, wanted)
    share = 1 / (count.clamp(min=1) if reduction == MEAN else count.new_ones(())).to(wide)
    if dlosses is not None:
        multiplier, factor = dlosses.reshape(tokens), share
    elif x.dtype == torch.float16 and wanted:
        multiplier = torch.full_like(share, HALF_LIFT / max(1e-20, abs(scale)))
        factor = share / multiplier
    else:
        multiplier, factor = share, torch.ones_like(share)
    weights = labelled.to(wide) * scale * multiplier
    losses = x.new_empty(target.shape, dtype=wide)
    wide_weight = widen(weight) if wanted & X else weight

    # Up to five wide matrices of logits are alive at once.
    chunk = max(1, workspace // max(1, 5 * wide.itemsize * min(v, MOST_COUNTED_WORDS)))
    for part in (slice(first, first + chunk) for first in range(0, tokens, chunk)):
        z = logits(rows[part], weight, bias, scale, softcap)
        losses.view(tokens)[part] = F.cross_entropy(
            z, labels[part], ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
        )
        if not (wanted or visit):
            continue
        softmax = Softmax(z, labels[part], ignore_index)
        addend = visit(part, softmax) if visit else None
        if not wanted:
            continue
        dz = softmax.loss_gradient(smoothing).mul_(weights[part, None])
        if addend is not None:
            dz.add_(addend, alpha=scale)
        del softmax, addend
        if softcap:
            dz *= 1 - (z / softcap).square_()
        if wanted & X:
            grads[X].view(tokens, d)[part] = dz @ wide_weight
        if wanted & WEIGHT:
            totals[WEIGHT].addmm_(widen(dz.to(x.dtype)).T, widen(rows[part]))
        if factors:
            factors[0][part] = dz
        if wanted & BIAS:
            totals[BIAS] += dz.sum(0)
    for flag, total in totals.items():
        grads[flag].copy_(total)
    if factors:
        factors[1].copy_(rows)
        factors[2].fill_(tokens)
    if reduction != NONE:
        losses = losses.sum() / (count if reduction == MEAN else 1)
    return [losses, factor, *grads.values(), *factors]


def fake_forward(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, dlosses: Maybe,
    ignore_index: int, reduction: int, smoothing: float, scale: float, softcap: float,
    wanted: int, in_float: int, workspace: int,
) -> list[Tensor]:  # fmt: skip
    loss = x.new_empty(target.shape if reduction == NONE else (), dtype=wide_dtype(x))
    grads = new_grads((x, weight, bias), wanted, in_float)
    return [loss, loss.new_empty(()), *grads.values(), *_new_factors(x, weight, target, wanted)]


def flops(x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, *settings: Any) -> int:
    """For all tokens, since a formula cannot see which are ignored."""
    *_, wanted, _in_float, _workspace = settings
    return 2 * target.numel() * weight.numel() * (1 + bool(wanted & X) + bool(wanted & WEIGHT))


forward = define(
    "cross_entropy_forward(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? dlosses, "
    "int ignore_index, int reduction, float smoothing, float scale, float softcap, "
    "int wanted, int in_float, int workspace) -> Tensor[]",
    reference=in_chunks,
    fake=fake_forward,
    flops=flops,
    check=check,
)

weight_gradient = define(
    "cross_entropy_weight_gradient(Tensor dlogits, Tensor rows, Tensor count, bool in_float) "
    "-> Tensor",
    reference=lambda dlogits, rows, _, in_float: (widen(dlogits).T @ widen(rows)).to(
        gradient_dtype(rows, in_float)
    ),
    fake=lambda dlogits, rows, _, in_float: rows.new_empty(
        (dlogits.shape[1], rows.shape[1]), dtype=gradient_dtype(rows, in_float)
    ),
    flops=lambda dlogits, rows, *_: 2 * dlogits.numel() * rows.shape[1],
)
