"""Three projections of one input, such as attention's Q, K and V, from one launch each way.

`backward` returns the gradients whose bits are set in `wanted`: that of x, then the three weights',
then the three biases'. They are in fp32 where `in_float` has the bit too. Only the weights' need x.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.errors import check_alike, check_has_rows, check_shape
from xops._ops.library import define
from xops._ops.tensors import Maybe, as_matrix, own, token_count, widen

X, WEIGHTS = 0b1, 0b1110


def check(x: Tensor, weights: list[Tensor], *biases: Maybe) -> None:
    named = list(zip("qkv", weights, biases, strict=True))
    check_alike({"x": x} | {f"w{n}": w for n, w, _ in named}, {f"b{n}": b for n, _, b in named})
    check_has_rows(x)
    for name, weight, bias in named:
        check_shape(f"w{name}", weight, "with D from x", None, x.shape[-1])
        check_shape(f"b{name}", bias, f"one for each row of w{name}", weight.shape[0])


def plain(x: Tensor, weights: list[Tensor], *biases: Maybe) -> list[Tensor]:
    return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def _fake_backward(
    dys: list[Tensor], x: Maybe, weights: list[Tensor], wanted: int, in_float: int
) -> list[Tensor]:
    first = dys[0]
    shapes = [(*first.shape[:-1], weights[0].shape[1])]
    shapes += [weight.shape[:dims] for dims in (2, 1) for weight in weights]
    return [
        first.new_empty(shape, dtype=torch.float32 if in_float >> bit & 1 else first.dtype)
        for bit, shape in enumerate(shapes)
        if wanted >> bit & 1
    ]


def _backward(
    dys: list[Tensor], x: Maybe, weights: list[Tensor], wanted: int, in_float: int
) -> list[Tensor]:
    parts = [as_matrix(dy) for dy in dys]
    grads = []
    if wanted & X:
        first, second, third = (widen(dy @ w) for dy, w in zip(dys, weights, strict=True))
        grads.append(first + second + third)
    for bit, part in enumerate(parts, start=1):
        if wanted >> bit & 1 and x is not None:
            grads.append(part.T @ as_matrix(x))
    grads += [part.sum(0) for bit, part in enumerate(parts, start=4) if wanted >> bit & 1]
    results = _fake_backward(dys, x, weights, wanted, in_float)
    return [result.copy_(grad) for result, grad in zip(results, grads, strict=True)]


def _flops(like: Tensor, weights: list[Tensor]) -> int:
    return 2 * token_count(like) * sum(weight.numel() for weight in weights)


def _backward_flops(dys: list[Tensor], x: Maybe, weights: list[Tensor], wanted: int, _: int) -> int:
    trained = [weight for bit, weight in enumerate(weights, start=1) if wanted >> bit & 1]
    return _flops(dys[0], trained + (weights if wanted & X else []))


forward = define(
    "qkv_forward(Tensor x, Tensor[] weights, Tensor? bq, Tensor? bk, Tensor? bv) -> Tensor[]",
    reference=lambda *args: [own(y, y.shape) for y in plain(*args)],
    fake=lambda x, weights, *_: [x.new_empty((*x.shape[:-1], w.shape[0])) for w in weights],
    flops=lambda x, weights, *_: _flops(x, weights),
    check=check,
)

backward = define(
    "qkv_backward(Tensor[] dys, Tensor? x, Tensor[] weights, int wanted, int in_float) -> Tensor[]",
    reference=_backward,
    fake=_fake_backward,
    flops=_backward_flops,
)
