"""Each token's log-probability and other statistics of its logits, in the loss's chunks.

`forward` returns the log-probability, the logsumexp, the entropy, the mean logit, the top logit,
its depth and the top token. The depth is how far below the top the softmax expects a logit to lie.
Then comes what the loss's forward returns after the loss itself, for the sum of the tokens' losses.

`backward` returns the gradients that `wanted` names. A token's loss is minus its log-probability.
The other arguments are those of the loss.
"""

from typing import Any

import torch
from torch import Tensor

from xops._ops import cross_entropy as loss
from xops._ops.library import define
from xops._ops.softmax import Softmax
from xops._ops.tensors import Maybe, wide_dtype


def _new_statistics(x: Tensor, target: Tensor) -> list[Tensor]:
    dtypes = [*[wide_dtype(x)] * 6, torch.int64]
    return [x.new_empty(target.shape, dtype=dtype) for dtype in dtypes]


def _forward(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, *settings: Any
) -> list[Tensor]:
    statistics = _new_statistics(x, target)

    def record(part: slice, softmax: Softmax) -> None:
        for field, values in zip(statistics, softmax.statistics(), strict=True):
            field.view(-1)[part] = values

    arguments: Any = x, weight, bias, target, None, ignore_index, loss.SUM, 0, *settings
    return [*statistics, *loss.in_chunks(*arguments, visit=record)[1:]]


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, ignore_index: int, *settings: Any
) -> list[Tensor]:
    _, *rest = loss.fake_forward(
        x, weight, bias, target, None, ignore_index, loss.SUM, 0, *settings
    )
    return [*_new_statistics(x, target), *rest]


def _backward(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor,
    dlosses: Tensor, dlogsumexp: Tensor, dentropy: Tensor, top_logit: Tensor, depth: Tensor,
    ignore_index: int, *settings: Any,
) -> list[Tensor]:  # fmt: skip
    def other_gradients(part: slice, softmax: Softmax) -> Tensor:
        return softmax.other_gradients(dlogsumexp.reshape(-1)[part], dentropy.reshape(-1)[part])

    arguments: Any = x, weight, bias, target, dlosses, ignore_index, loss.NONE, 0, *settings
    return loss.in_chunks(*arguments, visit=other_gradients)[2:]


def _fake_backward(x: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> list[Tensor]:
    *_, wanted, in_float, _workspace = rest
    return list(loss.new_grads((x, weight, bias), wanted, in_float).values())


_SETTINGS = "int ignore_index, float scale, float softcap, int wanted, int in_float, int workspace"

forward = define(
    f"log_probs_forward(Tensor x, Tensor weight, Tensor? bias, Tensor target, {_SETTINGS}) "
    "-> Tensor[]",
    reference=_forward,
    fake=_fake_forward,
    flops=loss.flops,
    check=loss.check,
)

backward = define(
    "log_probs_backward(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor dlosses, "
    f"Tensor dlogsumexp, Tensor dentropy, Tensor top_logit, Tensor depth, {_SETTINGS}) -> Tensor[]",
    reference=_backward,
    fake=_fake_backward,
    flops=loss.flops,
    check=loss.check,
)
