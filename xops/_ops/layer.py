"""A linear layer with its bias, adapters and wanted gradients, in plain PyTorch.

The projections' and the gated MLP's ops have the same inputs: x, three weights, three biases, and
then the `factors`. Those are each adapter's A [rank, inputs] and B [outputs, rank], in dtypes of
their own and in the order of their layers. `settings` holds each adapter's `Settings` in turn.

With adapters, a forward's last result is u: each one's dropout(x) A', side by side and padded to
multiples of 16 columns.

A backward takes a flag for each input in `wanted`, and returns those gradients in that order. They
are in fp32 where `in_float` has the flag too. Missing flags are false.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.dropout import dropped
from xops._ops.errors import check_beside, check_shape
from xops._ops.tensors import Maybe, given, own, token_count, widen

LORA_SCHEMA = "float[] settings, Tensor? seed, Tensor[] factors"
NO_LORA = (), None, ()
MOST_ADAPTERS = 4  # of one layer, as in csrc/ops/linear_arguments.cpp
_ABSENT = None, None, None


class Settings(NamedTuple):
    layer: float
    stream: float  # of its mask under the seed
    threshold: float  # likewise
    scale: float  # which includes dropout's


def each_settings(settings: Sequence[float]) -> list[Settings]:
    size = len(Settings._fields)
    return [Settings(*settings[first : first + size]) for first in range(0, len(settings), size)]


@dataclass(eq=False)
class Input:
    value: Any = None
    wanted: bool = False
    in_float: bool = False
    grad: Any = None


@dataclass(eq=False)
class Adapter:
    a: Input
    b: Input
    settings: Settings
    seed: Maybe
    u: Maybe = None

    def drop(self, values: Tensor) -> Tensor:
        if self.seed is None or not self.settings.threshold:
            return values
        stream, threshold = int(self.settings.stream), int(self.settings.threshold)
        mask = dropped(self.seed, stream, threshold, token_count(values), values.shape[-1])
        return values.masked_fill(mask.reshape(values.shape), 0)

    def fill_u(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, self.a.value.dtype)
        self.u = F.linear(self.drop(x).to(dtype), self.a.value.to(dtype))
        return self.u

    def backward(self, dy: Tensor, x: Maybe, dx: Maybe) -> Maybe:
        scaled = widen(dy) * self.settings.scale
        v = scaled @ self.b.value.to(scaled.dtype)
        if self.a.wanted:
            self.a.grad = v.T @ self.drop(given(x)).to(v.dtype)
        if self.b.wanted:
            u = self.fill_u(given(x)) if self.u is None else self.u
            self.b.grad = scaled.T @ u.to(v.dtype)
        return dx if dx is None else (dx + self.drop(v @ self.a.value.to(v.dtype))).to(dx.dtype)

    def backward_multiplies(self, wants_dx: bool) -> int:
        with_a = self.a.wanted + wants_dx  # dA, and dx's term
        with_b = self.b.wanted + bool(with_a)  # dB, and v
        return int(with_a * self.a.value.numel() + with_b * self.b.value.numel())


@dataclass(eq=False)
class Linear:
    weight: Input = field(default_factory=Input)
    bias: Input = field(default_factory=Input)
    adapters: list[Adapter] = field(default_factory=list)

    def needs_input(self) -> bool:
        """Whether a wanted gradient is computed from x."""
        return self.weight.wanted or any(one.a.wanted for one in self.adapters)

    def has_gradients(self) -> bool:
        return self.needs_input() or self.bias.wanted or any(one.b.wanted for one in self.adapters)

    def base(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.value, self.bias.value)

    def forward(self, x: Tensor, base: Maybe = None) -> Tensor:
        """`base` is the result without the adapters, if the caller has it."""
        y = self.base(x) if base is None else base
        for adapter in self.adapters:
            u = adapter.fill_u(x)
            y = (y + F.linear(u, adapter.b.value.to(u.dtype)) * adapter.settings.scale).to(y.dtype)
        return y

    def base_backward(self, dy: Tensor, x: Maybe, wants_dx: bool) -> Any:
        """On matrices. Sets the weight's and the bias's gradients, and returns dx or None."""
        if self.weight.wanted:
            self.weight.grad = dy.T @ given(x)
        if self.bias.wanted:
            self.bias.grad = dy.sum(0)
        return dy @ given(self.weight.value) if wants_dx else None

    def adapters_backward(self, dy: Tensor, x: Maybe, dx: Maybe) -> Any:
        """Likewise for the factors. Returns dx with their terms, in its own dtype."""
        for adapter in self.adapters:
            dx = adapter.backward(dy, x, dx)
        return dx

    def multiplies(self) -> int:
        """Of the forward, for one token."""
        inputs = self.weight, *(factor for one in self.adapters for factor in (one.a, one.b))
        return sum(one.value.numel() for one in inputs if one.value is not None)

    def backward_multiplies(self, weight_size: int, wants_dx: bool) -> int:
        adapters = sum(adapter.backward_multiplies(wants_dx) for adapter in self.adapters)
        return weight_size * (self.weight.wanted + wants_dx) + adapters

    def check_adapters(self, x: Tensor, name: str, outputs: int, inputs: int) -> None:
        first, second = (f"{letter} of {name}'s adapter" for letter in "ab")
        for a, b in ((one.a.value, one.b.value) for one in self.adapters):
            for label, factor in ((first, a), (second, b)):
                check_beside("x", x, {label: factor})
                if factor.dtype == torch.float64 != x.dtype:
                    raise TypeError(
                        f"{label} has dtype torch.float64, expected that only with such an x"
                    )
            check_shape(first, a, f"the rank, and the columns of {name}", None, inputs)
            check_shape(second, b, f"the rows of {name}, and a's rank", outputs, a.shape[0])
            if a.shape[0] == 0:
                raise ValueError(
                    f"{first} has shape {list(a.shape)}, expected a rank of at least 1"
                )


class Layers:
    """An op's three layers, from its arguments."""

    def __init__(
        self, weights: Sequence[Maybe], biases: Sequence[Maybe],
        settings: Sequence[float], seed: Maybe, factors: Sequence[Maybe],
        wanted: Sequence[bool] = (), in_float: Sequence[bool] = (),
    ) -> None:  # fmt: skip
        values = None, *(*weights, *_ABSENT)[:3], *(*biases, *_ABSENT)[:3], *factors
        flags = ((*flags, *[False] * len(values)) for flags in (wanted, in_float))
        self.inputs = [Input(*fields) for fields in zip(values, *flags, strict=False)]
        self.x, w1, w2, w3, b1, b2, b3, *self.factors = self.inputs
        self.linears = Linear(w1, b1), Linear(w2, b2), Linear(w3, b3)
        self.adapters: list[Adapter] = []
        pairs = zip(self.factors[::2], self.factors[1::2], strict=True)
        for (a, b), one in zip(pairs, each_settings(settings), strict=True):
            self.adapters.append(Adapter(a, b, one, seed))
            self.linears[int(one.layer)].adapters.append(self.adapters[-1])

    @staticmethod
    def without_values(wanted: Sequence[bool], settings: Sequence[float]) -> "Layers":
        """To ask what the wanted gradients need."""
        return Layers((), (), settings, None, [None, None] * len(each_settings(settings)), wanted)

    def _columns_of_u(self) -> Iterator[tuple[Adapter, slice]]:
        first = 0
        for adapter in self.adapters:
            rank = adapter.a.value.shape[0]
            yield adapter, slice(first, first + rank)
            first += _padded(rank)

    def new_u(self, x: Tensor) -> list[Tensor]:
        """u, with whatever the adapters have computed, or nothing without adapters."""
        if not self.adapters:
            return []
        u = x.new_zeros(token_count(x), sum(_padded(one.a.value.shape[0]) for one in self.adapters))
        for adapter, columns in self._columns_of_u():
            if adapter.u is not None:
                u[:, columns] = adapter.u.reshape(len(u), adapter.u.shape[-1])
        return [u]

    def load_u(self, u: Maybe) -> None:
        for adapter, columns in self._columns_of_u():
            adapter.u = None if u is None else u[:, columns]

    def gradients(
        self, dy: Tensor, weight_shapes: Sequence[tuple[int, int]], fake: bool
    ) -> list[Tensor]:
        """A backward's results."""
        shapes = [*weight_shapes, (0, 0), (0, 0)][:3]
        x_shape = *dy.shape[:-1], shapes[0][1]
        formats = [(shape, dy.dtype) for shape in (x_shape, *shapes, *[s[:1] for s in shapes])]
        formats += [(factor.value.shape, factor.value.dtype) for factor in self.factors]
        results = []
        for one, (shape, own_dtype) in zip(self.inputs, formats, strict=True):
            if one.wanted:
                dtype = torch.float32 if one.in_float else own_dtype
                grad = dy.new_empty(shape, dtype=dtype) if fake else own(one.grad.to(dtype), shape)
                results.append(grad)
        return results


def _padded(rank: int) -> int:
    return (rank + 15) // 16 * 16


def lora_of_layer(
    layer: int, settings: Sequence[float], seed: Maybe, factors: Sequence[Tensor]
) -> tuple[list[float], Maybe, list[Tensor]]:
    """That layer's adapters, for an op in which it is the first."""
    adapters = Layers((), (), settings, seed, factors).linears[layer].adapters
    own_settings = [number for one in adapters for number in one.settings._replace(layer=0)]
    return own_settings, seed, [factor.value for one in adapters for factor in (one.a, one.b)]
