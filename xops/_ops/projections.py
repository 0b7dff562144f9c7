"""Up to three linear layers on one input, such as attention's Q, K and V.

layer.py describes their arguments. `backward` takes the weights only for dx, and needs x only for
their gradients and A's, or to compute a missing u again.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xops._ops.errors import check_alike, check_has_rows, check_shape
from xops._ops.layer import LORA_SCHEMA, Layers
from xops._ops.library import define_by
from xops._ops.tensors import Maybe, any_width, as_matrix, own, token_count, widen


@functools.lru_cache(maxsize=256)
def needs_x(wanted: tuple[bool, ...], settings: tuple[float, ...]) -> bool:
    return any(layer.needs_input() for layer in Layers.without_values(wanted, settings).linears)


def names_of(count: int) -> list[tuple[str, str]]:
    """Of each layer's weight and bias, as the public functions call them."""
    return [("weight", "bias")] if count == 1 else [(f"w{n}", f"b{n}") for n in "qkv"[:count]]


class Forward:
    def __init__(
        self, x: Tensor, weights: Sequence[Tensor], b1: Maybe, b2: Maybe, b3: Maybe, *lora: Any
    ) -> None:
        self.x, self.layers = x, Layers(weights, (b1, b2, b3), *lora)
        self.linears = self.layers.linears[: len(weights)]

    def check(self) -> None:
        x, named = self.x, list(zip(names_of(len(self.linears)), self.linears, strict=True))
        weights = {w: layer.weight.value for (w, _), layer in named}
        check_alike({"x": x} | weights, {b: layer.bias.value for (_, b), layer in named})
        check_has_rows(x)
        for (w, b), layer in named:
            check_shape(w, weights[w], "with D from x", None, x.shape[-1])
            check_shape(b, layer.bias.value, f"one for each row of {w}", weights[w].shape[0])
            layer.check_adapters(x, w, *weights[w].shape)

    def plain(self) -> list[Tensor]:
        return [layer.forward(self.x) for layer in self.linears]

    def reference(self) -> list[Tensor]:
        return [own(y, y.shape) for y in self.plain()] + self.layers.new_u(self.x)

    def fake(self) -> list[Tensor]:
        shapes = [(*self.x.shape[:-1], layer.weight.value.shape[0]) for layer in self.linears]
        return [self.x.new_empty(shape) for shape in shapes] + self.layers.new_u(self.x)

    def flops(self) -> int:
        return 2 * token_count(self.x) * sum(layer.multiplies() for layer in self.linears)


@dataclass
class _Backward:
    dys: Sequence[Tensor]
    x: Maybe
    weights: Sequence[Tensor]
    wanted: Sequence[bool]
    in_float: Sequence[bool]
    settings: Sequence[float]
    seed: Maybe
    factors: Sequence[Tensor]
    u: Maybe

    def __post_init__(self) -> None:
        self.layers = Layers(
            self.weights, (), self.settings, self.seed, self.factors, self.wanted, self.in_float
        )
        self.shapes = [(dy.shape[-1], any_width(self.x, *self.weights)) for dy in self.dys]

    def reference(self) -> list[Tensor]:
        layers, x = self.layers, None if self.x is None else as_matrix(self.x)
        layers.load_u(self.u)
        for layer, dy in zip(layers.linears, map(as_matrix, self.dys), strict=False):
            dx = layer.base_backward(dy, x, layers.x.wanted)
            dx = layer.adapters_backward(dy, x, dx if dx is None else widen(dx))
            layers.x.grad = dx if layers.x.grad is None else layers.x.grad + dx
        return layers.gradients(self.dys[0], self.shapes, fake=False)

    def fake(self) -> list[Tensor]:
        return self.layers.gradients(self.dys[0], self.shapes, fake=True)

    def flops(self) -> int:
        pairs, wants_dx = zip(self.layers.linears, self.shapes, strict=False), self.layers.x.wanted
        each = (one.backward_multiplies(rows * columns, wants_dx) for one, (rows, columns) in pairs)
        return 2 * token_count(self.dys[0]) * sum(each)


forward = define_by(
    Forward,
    "projections_forward(Tensor x, Tensor[] weights, Tensor? b1, Tensor? b2, Tensor? b3, "
    f"{LORA_SCHEMA}) -> Tensor[]",
)

backward = define_by(
    _Backward,
    "projections_backward(Tensor[] dys, Tensor? x, Tensor[] weights, bool[] wanted, "
    f"bool[] in_float, {LORA_SCHEMA}, Tensor? u) -> Tensor[]",
)
