"""The low-rank adapters that the projections' and the gated MLP's ops take, in plain PyTorch.

`factors` holds each adapter's A [rank, inputs] and B [outputs, rank], in dtypes of their own
and in the order of their projections. `settings` holds four numbers for each: its projection, the
stream and the threshold of its mask under `seed`, and its scale, which includes dropout's.

With adapters, a forward's last result is u: each one's dropout(x) A', side by side and padded to
multiples of 16 columns. A backward's `wanted` has a bit for each factor from bit 7 on, and their
gradients have their own dtypes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.dropout import dropped
from xops._ops.errors import check_beside, check_shape
from xops._ops.tensors import Maybe, given, token_count, widen

SCHEMA = "float[] settings, Tensor? seed, Tensor[] factors"
NONE = (), None, ()  # those arguments without adapters
FIRST_BIT = 7
MOST_IN_PROJECTION = 4  # as in csrc/ops/adapters.cpp


def needs(wanted: int, settings: Sequence[float]) -> int:
    """The bits of the other inputs, and of those whose gradients need what the factors' do.

    A is like its projection's weight, and B is like its bias.
    """
    bits = wanted % (1 << FIRST_BIT)
    for index, projection in enumerate(settings[::4]):
        own = wanted >> FIRST_BIT + 2 * index
        bits |= (own & 1 | (own & 2) << 2) << 1 + int(projection)
    return bits


def only_projection(
    projection: int, settings: Sequence[float], seed: Maybe, factors: Sequence[Tensor]
) -> tuple[list[float], Maybe, list[Tensor]]:
    """That projection's adapters, for an op in which it is the first."""
    indices = [i for i, own in enumerate(settings[::4]) if own == projection]
    own_settings = [number for i in indices for number in (0, *settings[4 * i + 1 : 4 * i + 4])]
    return own_settings, seed, [factor for i in indices for factor in factors[2 * i : 2 * i + 2]]


class _Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    projection: int
    stream: int
    threshold: int
    scale: float
    first: int  # its first column of u
    bit: int  # A's


class Adapters:
    def __init__(self, settings: Sequence[float], seed: Maybe, factors: Sequence[Tensor]) -> None:
        self.settings, self.seed, self.factors, self.width = settings, seed, factors, 0
        self.all: list[_Adapter] = []
        for i, (a, b) in enumerate(zip(factors[::2], factors[1::2], strict=True)):
            projection, stream, threshold, scale = settings[4 * i : 4 * i + 4]
            place = self.width, 1 << FIRST_BIT + 2 * i
            self.all.append(
                _Adapter(a, b, int(projection), int(stream), int(threshold), scale, *place)
            )
            self.width += (a.shape[0] + 15) // 16 * 16
        self.reduced: dict[int, Tensor] = {}

    def of(self, projection: int) -> list[_Adapter]:
        return [adapter for adapter in self.all if adapter.projection == projection]

    def _drop(self, adapter: _Adapter, values: Tensor) -> Tensor:
        if self.seed is None or not adapter.threshold:
            return values
        sizes = token_count(values), values.shape[-1]
        mask = dropped(self.seed, adapter.stream, adapter.threshold, *sizes)
        return values.masked_fill(mask.reshape(values.shape), 0)

    def _reduce(self, adapter: _Adapter, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, adapter.a.dtype)
        return F.linear(self._drop(adapter, x).to(dtype), adapter.a.to(dtype))

    def reduce(self, projection: int, x: Tensor) -> None:
        """Computes the projection's part of u."""
        self.reduced |= {adapter.first: self._reduce(adapter, x) for adapter in self.of(projection)}

    def add(self, projection: int, x: Tensor, y: Tensor) -> Tensor:
        """The projection's result y with its adapters' products."""
        self.reduce(projection, x)
        for adapter in self.of(projection):
            u = self.reduced[adapter.first]
            y = (y + F.linear(u, adapter.b.to(u.dtype)) * adapter.scale).to(y.dtype)
        return y

    def new_u(self, x: Tensor) -> list[Tensor]:
        """u, with whatever reduce() has computed, or nothing without adapters."""
        if not self.all:
            return []
        u = x.new_zeros(token_count(x), self.width)
        for first, part in self.reduced.items():
            u[:, first : first + part.shape[-1]] = part.reshape(len(u), part.shape[-1])
        return [u]

    def backward(
        self, projection: int, dy: Tensor, x: Maybe, u: Maybe, dx: Maybe, wanted: int,
        grads: dict[int, Tensor],
    ) -> Maybe:  # fmt: skip
        """On matrices. Puts the wanted gradients under their bits, and returns dx with its part."""
        for adapter in self.of(projection):
            a, b = adapter.a, adapter.b
            wide = widen(dy) * adapter.scale
            v = wide @ b.to(wide.dtype)
            if wanted & adapter.bit:
                grads[adapter.bit] = (v.T @ self._drop(adapter, given(x)).to(v.dtype)).to(a.dtype)
            if wanted & 2 * adapter.bit:
                own = self._reduce(adapter, given(x)) if u is None else u[:, adapter.first :]
                own = own[:, : len(a)]
                grads[2 * adapter.bit] = (wide.T @ own.to(v.dtype)).to(b.dtype)
            if dx is not None:
                dx = (dx + self._drop(adapter, v @ a.to(v.dtype))).to(dx.dtype)
        return dx

    def new_gradients(self, wanted: int) -> list[Tensor]:
        factors = enumerate(self.factors, start=FIRST_BIT)
        return [factor.new_empty(factor.shape) for bit, factor in factors if wanted >> bit & 1]

    def forward_flops(self, tokens: int) -> int:
        return 2 * tokens * sum(factor.numel() for factor in self.factors)

    def backward_flops(self, tokens: int, wanted: int, feeding_dx: Sequence[int]) -> int:
        total = 0
        for a, b, projection, *_, bit in self.all:
            wants_a, wants_b, feeds = (
                bool(wanted & bit),
                bool(wanted & 2 * bit),
                projection in feeding_dx,
            )
            total += a.numel() * (wants_a + feeds) + b.numel() * (wants_b + (wants_a or feeds))
        return 2 * tokens * total


def check(
    x: Tensor,
    layers: Sequence[tuple[str, int, int]],
    settings: Sequence[float],
    _: Maybe,
    factors: Sequence[Tensor],
) -> None:
    """`layers` are each projection's name, outputs and inputs."""
    for a, b, projection in zip(factors[::2], factors[1::2], settings[::4], strict=True):
        name, outputs, inputs = layers[int(projection)]
        first, second = (f"{letter} of {name}'s adapter" for letter in "ab")
        for label, factor in ((first, a), (second, b)):
            check_beside("x", x, {label: factor})
            if factor.dtype == torch.float64 != x.dtype:
                raise TypeError(
                    f"{label} has dtype torch.float64, expected that only with such an x"
                )
        check_shape(first, a, f"the rank, and the columns of {name}", None, inputs)
        check_shape(second, b, f"the rows of {name}, and a's rank", outputs, a.shape[0])
        if a.shape[0] == 0:
            raise ValueError(f"{first} has shape {list(a.shape)}, expected a rank of at least 1")
