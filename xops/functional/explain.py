"""Which tier and plan a call gets, and why."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xops._ops import extension, gated_mlp
from xops.functional.autocast import autocast_inputs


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
            f"{self.blocks} blocks{' in pairs' if self.cluster == 2 else ''}",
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
        x, w1, w2, w3 = autocast_inputs((x, w1, w2, w3))
    gated_mlp.check(x, w1, w2, w3, None, None, None)
    if not x.is_cuda:
        return Explanation("reference", f"the tensors are on {x.device}", x.dtype)
    if extension.PROBLEM:
        return Explanation("reference", extension.PROBLEM, x.dtype)
    if x.numel() == 0 or w3.numel() == 0:
        return Explanation("reference", "a tensor is empty", x.dtype)

    from xops import _C

    gpu = torch.cuda.get_device_properties(x.device)
    dtype = _C.DType.__members__.get(str(x.dtype).removeprefix("torch."))
    tier, reason = _C.choose_tier(10 * gpu.major + gpu.minor, dtype)
    if tier != _C.Tier.hopper:
        return Explanation(tier.name, reason, x.dtype)
    (h, d), o = w1.shape, w3.shape[0]
    transposed = (w1.stride(1) != 1 and w2.stride(1) != 1, w3.stride(1) != 1)
    launches = plan_launches(x.numel() // d, d, h, o, gpu.multi_processor_count, transposed)
    return Explanation(tier.name, reason, x.dtype, launches)


def plan_launches(
    t: int, d: int, h: int, o: int, sm_count: int, transposed: tuple[bool, bool] = (False, False)
) -> tuple[Launch, ...]:
    """The GEMM launches of a training step. Needs the extension, but no GPU.

    `transposed` says whether w1 and w2, and whether w3, lie in memory by columns.
    """
    from xops._C import Kind, Shape, Shared, next_launch_size, plan, tiles

    steps = [
        (Kind.gate_up, {"gate, up, hidden": Shape(t, h, d, transposed_b=transposed[0])}),
        (Kind.linear, {"y": Shape(t, o, h, transposed_b=transposed[1])}),
        (Kind.gate_up_grad, {"dgate, dup": Shape(t, h, o, transposed_b=not transposed[1])}),
    ]
    left = {
        "dw3": Shape(o, h, t, transposed_b=True),
        "dw1": Shape(h, d, t, transposed_b=True),
        "dw2": Shape(h, d, t, transposed_b=True),
        "dx": Shape(t, d, h, terms=2, transposed_b=not transposed[0]),
    }
    while left:
        names = list(left)[: next_launch_size(list(left.values()), sm_count, "dw3" in left)]
        steps.append((Kind.linear, {name: left.pop(name) for name in names}))
    launches = []
    for kind, products in steps:
        chosen = plan(kind, list(products.values()), sm_count)
        tile = tiles(kind)[chosen.tile]
        launches.append(
            Launch(
                computes=", ".join(products),
                tile=(tile.m, tile.n),
                pingpong=tile.pingpong,
                cluster=1 if chosen.grids[0].shared == Shared.none else 2,
                blocks=chosen.blocks,
                splits=tuple(grid.splits for grid in chosen.grids),
            )
        )
    return tuple(launches)
