"""Which tier and plan a call gets, and why."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from xops._ops import extension, gated_mlp
from xops._ops.tensors import as_matrix
from xops.functional.autocast import autocast_inputs, were_cast

_ALIGNED = 1 << 40  # an address for a tensor that has none


@dataclass(frozen=True)
class Launch:
    """One launch of the Hopper GEMM."""

    computes: str
    tile: tuple[int, int]
    pingpong: bool
    cluster: int
    blocks: int
    splits: tuple[int, ...]  # the parts of K, for each product

    def __str__(self) -> str:
        notes = [
            f"{self.tile[0]}x{self.tile[1]} {'ping-pong' if self.pingpong else 'cooperative'}",
            f"{self.blocks} blocks{' in clusters of 2' if self.cluster == 2 else ''}",
        ]
        if max(self.splits) > 1:
            notes.append(f"K split {'/'.join(map(str, self.splits))} ways")
        return f"{self.computes}: {', '.join(notes)}"


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. It prints as a short report."""

    tier: str
    reason: str
    dtype: torch.dtype
    launches: tuple[Launch, ...] = ()

    def __str__(self) -> str:
        heading = f"{self.tier} tier in {self.dtype}: {self.reason}"
        return "\n  ".join([heading, *map(str, self.launches)])


def explain(x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Explanation:
    """How `swiglu` runs these arguments under the current autocast, with every gradient wanted."""
    with torch.no_grad():
        inputs = autocast_inputs(given := (x, w1, w2, w3))
    (x, w1, w2, w3), in_float = inputs, were_cast(given, inputs)
    gated_mlp.Forward(x, w1, w2, w3).check()
    if not x.is_cuda:
        return Explanation("reference", f"the tensors are on {x.device}", x.dtype)
    if extension.PROBLEM:
        return Explanation("reference", extension.PROBLEM, x.dtype)
    if x.numel() == 0 or w3.numel() == 0:
        return Explanation("reference", "a tensor is empty", x.dtype)

    from xops import _C

    gpu = torch.cuda.get_device_properties(x.device)
    tier, reason = _C.choose_tier(10 * gpu.major + gpu.minor, _kernel_dtype(x.dtype))
    if tier != _C.Tier.hopper:
        return Explanation(tier.name, reason, x.dtype)
    recorded = record_step((as_matrix(x), w1, w2, w3), gpu.multi_processor_count, in_float)
    return Explanation(tier.name, reason, x.dtype, tuple(map(describe, recorded)))


def _kernel_dtype(dtype: torch.dtype) -> Any:
    from xops._C import DType

    return DType.__members__.get(str(dtype).removeprefix("torch."))


def record_step(matrices: Sequence[Tensor], sm_count: int, in_float: Sequence[bool] = ()) -> Any:
    """The fused GEMM's launches in a training step with x, w1, w2 and w3.

    The op's own code runs, on a queue that only records. So meta tensors will do, and no GPU.
    """
    from xops import _C

    inputs = []
    for m, is_float in zip_longest(matrices, in_float):
        dtypes = map(_kernel_dtype, (m.dtype, torch.float32 if is_float else m.dtype))
        inputs.append(_C.ExplainedInput(m.data_ptr() or _ALIGNED, m.shape, m.stride(), *dtypes))
    x, w1, w2, w3 = inputs
    return _C.explain_gated_mlp(x, w1, w2, w3, sm_count)


def describe(recorded: Any) -> Launch:
    from xops._C import Multicast, tiles

    plan = recorded.plan
    tile = tiles(recorded.kind)[plan.tile]
    return Launch(
        computes=", ".join(recorded.names),
        tile=(tile.m, tile.n),
        pingpong=tile.pingpong,
        cluster=1 if plan.grids[0].multicast == Multicast.none else 2,
        blocks=plan.blocks,
        splits=tuple(grid.splits for grid in plan.grids),
    )
