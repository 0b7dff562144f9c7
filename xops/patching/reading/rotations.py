"""Recognises a function that applies a rotary position embedding.

Such a function takes one or two tensors of heads, and then cos and sin or one complex table.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from xops._ops.rope import rotate
from xops.patching.reading.probes import Experiment, Probe, Unsupported, agree
from xops.patching.reading.sandbox import Finding, Sandbox

# A tensor's number of dimensions, last size and dtype.
TensorKind = tuple[int, int, torch.dtype]


@dataclass(frozen=True)
class Rotation:
    """How a function's arguments become those of `xops.rope`."""

    heads_last: bool  # [B, S, heads, head], and not [B, heads, S, head]
    halves_tables: bool  # only the first half of a table counts
    repeats: Literal["never", "whole", "each"]  # how a table of half the width is filled
    interleaved: bool
    regroups: bool  # the even columns go first, and then the odd ones
    turns_back: bool  # by the negative angle

    def table(self, table: Tensor) -> Tensor:
        if table.dim() == 2:
            table = table[None]
        if self.halves_tables:
            table = table[..., : table.shape[-1] // 2]
        if self.repeats == "never":
            return table
        return torch.stack([table, table], -2 if self.repeats == "whole" else -1).flatten(-2)

    def apply(self, rope: Callable[..., Any], heads: Sequence[Tensor], tables: Any) -> list[Tensor]:
        """`rope` takes a list of heads, cos, sin and whether pairs are interleaved."""
        cos, sin = tables if len(tables) == 2 else (tables[0].real, tables[0].imag)
        if self.heads_last:
            heads = [x.transpose(1, 2) for x in heads]
        if self.regroups:
            heads = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in heads]
        cos, sin = self.table(cos), self.table(-sin if self.turns_back else sin)
        results: list[Tensor] = rope(heads, cos, sin, self.interleaved)
        return [y.transpose(1, 2) for y in results] if self.heads_last else results


@dataclass(frozen=True)
class RopeForm:
    rotation: Rotation
    heads: int  # how many tensors of heads there are
    keeps_dtype: bool
    is_usual: bool  # the tensors are the arguments of `xops.rope` as they come


def _plain(heads: Sequence[Tensor], cos: Tensor, sin: Tensor, interleaved: bool) -> list[Tensor]:
    return [rotate(x, cos, sin, interleaved) for x in heads]


def _recognise(sandbox: Sandbox, kinds: Sequence[TensorKind], args: Any, kwargs: Any) -> RopeForm:
    count = len(kinds) - (1 if kinds[-1][2].is_complex else 2)
    ranks = [rank for rank, _, _ in kinds]
    if ranks[:count] not in ([4], [4, 4]) or set(ranks[count:]) not in ({2}, {3}):
        raise Unsupported("takes tensors of other shapes than rope does")
    if len(set(kinds[:count])) > 1 or len(set(kinds[count:])) > 1:
        raise Unsupported("takes tensors that are not alike")
    for heads_last in (False, True):
        experiment = Experiment()
        shapes: list[Any] = [(2, 3, n) if heads_last else (2, n, 3) for n in (5, 7)][:count]
        shapes += [(2, 3)[3 - rank :] for rank in ranks[count:]]
        probes = [experiment.random((*s, k[1]), k[2]) for s, k in zip(shapes, kinds, strict=True)]
        try:
            results = sandbox.run(*probes, *args, **kwargs)
        except RuntimeError:  # the shapes did not broadcast
            continue
        results = (results,) if count == 1 else results
        if type(results) is not tuple or [type(y) for y in results] != [Probe] * count:
            break
        experiment.require_no_rounding_below(*(dtype for _, _, dtype in kinds))
        exact, both = [probe.exact for probe in probes], (False, True)
        repeats: Any = ("never", "whole", "each")
        for options in itertools.product(both, repeats, both, both, both):
            rotation = Rotation(heads_last, *options)
            with contextlib.suppress(RuntimeError):  # a table is too wide, or of an odd width
                expected = rotation.apply(_plain, exact[:count], exact[count:])
                if all(agree(y.exact, e) for y, e in zip(results, expected, strict=True)):
                    keeps_dtype = all(y.claimed == kinds[0][2] for y in results)
                    usual = Rotation(False, False, "never", rotation.interleaved, False, False)
                    is_usual = rotation == usual and ranks == [4, 4, 3, 3]
                    return RopeForm(rotation, count, keeps_dtype, is_usual)
    raise Unsupported("computes another rotation than rope does")


def find_rope(function: Any, kinds: Sequence[TensorKind], args: Any, kwargs: Any) -> Finding:
    """For leading tensors of these kinds, and these further arguments."""
    sandbox = Sandbox(None, function)
    return sandbox.finding(lambda: _recognise(sandbox, kinds, args, kwargs))
