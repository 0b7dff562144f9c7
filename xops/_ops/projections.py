"""Up to three projections of one input, such as attention's Q, K and V, with their adapters.

`backward` returns the gradients whose bits are set in `wanted`: that of x, then three bits for the
weights and three for the biases. They are in fp32 where `in_float` has the bit too. It takes the
weights only for dx, and needs x only for their gradients and A's, or to compute a missing u again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops import adapters
from xops._ops.adapters import Adapters
from xops._ops.errors import check_alike, check_has_rows, check_shape
from xops._ops.library import define
from xops._ops.tensors import Maybe, any_width, as_matrix, given, own, token_count, widen

X, WEIGHTS = 0b1, 0b1110


def check(x: Tensor, weights: list[Tensor], b1: Maybe, b2: Maybe, b3: Maybe, *lora: Any) -> None:
    names = [("weight", "bias")] if len(weights) == 1 else [(f"w{n}", f"b{n}") for n in "qkv"]
    layers = list(zip(names, weights, (b1, b2, b3), strict=False))
    check_alike({"x": x} | {n[0]: w for n, w, _ in layers}, {n[1]: b for n, _, b in layers})
    check_has_rows(x)
    for (w, b), weight, bias in layers:
        check_shape(w, weight, "with D from x", None, x.shape[-1])
        check_shape(b, bias, f"one for each row of {w}", weight.shape[0])
    adapters.check(x, [(n[0], w.shape[0], w.shape[1]) for n, w, _ in layers], *lora)


def plain(x: Tensor, weights: list[Tensor], biases: list[Maybe], lora: Adapters) -> list[Tensor]:
    return [lora.add(i, x, F.linear(x, weight, biases[i])) for i, weight in enumerate(weights)]


def _forward(x: Tensor, weights: list[Tensor], *rest: Any) -> list[Tensor]:
    lora = Adapters(*rest[3:])
    return [own(y, y.shape) for y in plain(x, weights, list(rest[:3]), lora)] + lora.new_u(x)


def _fake_forward(x: Tensor, weights: list[Tensor], *rest: Any) -> list[Tensor]:
    ys = [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight in weights]
    return ys + Adapters(*rest[3:]).new_u(x)


def _forward_flops(x: Tensor, weights: list[Tensor], *rest: Any) -> int:
    tokens = token_count(x)
    return 2 * tokens * sum(w.numel() for w in weights) + Adapters(*rest[3:]).forward_flops(tokens)


def _fake_backward(
    dys: list[Tensor], x: Maybe, weights: list[Tensor], wanted: int, in_float: int, *lora: Any
) -> list[Tensor]:
    first, d = dys[0], any_width(x, *weights)
    shapes = {0: (*first.shape[:-1], d)}
    for i, dy in enumerate(dys):
        shapes |= {1 + i: (dy.shape[-1], d), 4 + i: (dy.shape[-1],)}
    return [
        first.new_empty(shapes[bit], dtype=torch.float32 if in_float >> bit & 1 else first.dtype)
        for bit in sorted(shapes)
        if wanted >> bit & 1
    ] + Adapters(*lora[:3]).new_gradients(wanted)


def _backward(
    dys: list[Tensor], x: Maybe, weights: list[Tensor], wanted: int, in_float: int, *rest: Any
) -> list[Tensor]:
    lora, u = Adapters(*rest[:3]), rest[3]
    results = _fake_backward(dys, x, weights, wanted, in_float, *rest)
    x, grads = x if x is None else as_matrix(x), {}
    for i, dy in enumerate(map(as_matrix, dys)):
        if wanted & 2 << i:
            grads[2 << i] = dy.T @ given(x)
        if wanted & 16 << i:
            grads[16 << i] = dy.sum(0)
        dx = lora.backward(i, dy, x, u, widen(dy @ weights[i]) if weights else None, wanted, grads)
        if dx is not None:
            grads[X] = grads[X] + dx if i else dx
    return [
        r.copy_(grads[bit].view(r.shape)) for r, bit in zip(results, sorted(grads), strict=True)
    ]


def _backward_flops(
    dys: list[Tensor], x: Maybe, weights: list[Tensor], wanted: int, _: int, *lora: Any
) -> int:
    tokens = token_count(dys[0])
    widths = sum(dy.shape[-1] * ((wanted & X) + (wanted >> i + 1 & 1)) for i, dy in enumerate(dys))
    low_rank = Adapters(*lora[:3]).backward_flops(tokens, wanted, range(len(weights)))
    return 2 * tokens * widths * any_width(x, *weights) + low_rank


forward = define(
    "projections_forward(Tensor x, Tensor[] weights, Tensor? b1, Tensor? b2, Tensor? b3, "
    f"{adapters.SCHEMA}) -> Tensor[]",
    reference=_forward,
    fake=_fake_forward,
    flops=_forward_flops,
    check=check,
)

backward = define(
    "projections_backward(Tensor[] dys, Tensor? x, Tensor[] weights, int wanted, int in_float, "
    f"{adapters.SCHEMA}, Tensor? u) -> Tensor[]",
    reference=_backward,
    fake=_fake_backward,
    flops=_backward_flops,
)
