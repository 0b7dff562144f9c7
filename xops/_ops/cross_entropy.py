"""The output projection and the loss, in chunks of tokens that fit in `workspace` bytes.

A chunk's logits exist only once, so `forward` computes the gradients along with the loss. It
returns the loss, a scalar factor, and the gradients whose bits are set in `wanted`, which are still
to be multiplied by that factor. They are in fp32 where `in_float` has the bit too, and always for
fp16 inputs, since a loss scale is not known yet. For a loss of each token, `dlosses` is its
gradient and the factor is 1. A `softcap` of 0 stands for none.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.errors import check_alike, check_has_rows, check_indices, check_shape
from xops._ops.library import define
from xops._ops.tensors import Maybe, wide_dtype, widen

NONE, MEAN, SUM = range(3)  # as in csrc/rowwise/loss.h
REDUCTIONS = ("none", "mean", "sum")
X, WEIGHT, BIAS = BITS = (1, 2, 4)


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


def _new_grads(inputs: tuple[Any, ...], wanted: int, in_float: int) -> dict[int, Tensor]:
    dtype = inputs[0].dtype
    return {
        bit: tensor.new_empty(
            tensor.shape, dtype=torch.float32 if dtype == torch.float16 or in_float & bit else dtype
        )
        for bit, tensor in zip(BITS, inputs, strict=True)
        if wanted & bit
    }


def _forward(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, dlosses: Maybe,
    ignore_index: int, reduction: int, smoothing: float, scale: float, softcap: float,
    wanted: int, in_float: int, workspace: int,
) -> list[Tensor]:  # fmt: skip
    (v, d), tokens, wide = weight.shape, target.numel(), wide_dtype(x)
    grads = _new_grads((x, weight, bias), wanted, in_float)
    totals = {bit: torch.zeros_like(grads[bit], dtype=wide) for bit in grads.keys() - {X}}
    rows, labels = x.reshape(tokens, d), target.reshape(tokens)
    labelled = labels != ignore_index
    count = labelled.sum()
    weights = labelled.to(wide) * scale * (1 if dlosses is None else dlosses.reshape(tokens))
    weights = weights / count.clamp(min=1) if reduction == MEAN else weights
    losses = x.new_empty(target.shape, dtype=wide)
    wide_weight = widen(weight) if wanted & X else weight

    # Up to four wide matrices of logits are alive at once.
    chunk = max(1, workspace // max(1, 4 * wide.itemsize * v))
    for part in (slice(first, first + chunk) for first in range(0, tokens, chunk)):
        z = logits(rows[part], weight, bias, scale, softcap)
        losses.view(tokens)[part] = F.cross_entropy(
            z, labels[part], ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
        )
        if not wanted:
            continue
        dz = z.softmax(1).sub_(smoothing / v)
        columns = (labels[part] * labelled[part])[:, None]
        dz.scatter_add_(1, columns, dz.new_full(columns.shape, smoothing - 1))
        dz *= weights[part, None]
        if softcap:
            dz *= 1 - (z / softcap).square_()
        if wanted & X:
            grads[X].view(tokens, d)[part] = dz @ wide_weight
        if wanted & WEIGHT:
            totals[WEIGHT].addmm_(dz.T, widen(rows[part]))
        if wanted & BIAS:
            totals[BIAS] += dz.sum(0)
    for bit, total in totals.items():
        grads[bit].copy_(total)
    if reduction != NONE:
        losses = losses.sum() / (count if reduction == MEAN else 1)
    return [losses, losses.new_ones(()), *grads.values()]


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, dlosses: Maybe,
    ignore_index: int, reduction: int, smoothing: float, scale: float, softcap: float,
    wanted: int, in_float: int, workspace: int,
) -> list[Tensor]:  # fmt: skip
    loss = x.new_empty(target.shape if reduction == NONE else (), dtype=wide_dtype(x))
    return [loss, loss.new_empty(()), *_new_grads((x, weight, bias), wanted, in_float).values()]


def _flops(x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, *settings: Any) -> int:
    """For all tokens, since a formula cannot see which are ignored."""
    *_, wanted, _in_float, _workspace = settings
    return 2 * target.numel() * weight.numel() * (1 + bool(wanted & X) + bool(wanted & WEIGHT))


forward = define(
    "cross_entropy_forward(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? dlosses, "
    "int ignore_index, int reduction, float smoothing, float scale, float softcap, "
    "int wanted, int in_float, int workspace) -> Tensor[]",
    reference=_forward,
    fake=_fake_forward,
    flops=_flops,
    check=check,
)
