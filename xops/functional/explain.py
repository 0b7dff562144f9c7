"""Which tier and plan a call gets, and why."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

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
    given = {"dx": x, "dw1": w1, "dw2": w2, "dw3": w3}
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
    in_float = [name for name, tensor in given.items() if tensor.dtype != x.dtype]
    products = step_products(x.numel() // d, d, h, o, transposed, in_float)
    return Explanation(
        tier.name, reason, x.dtype, plan_launches(products, gpu.multi_processor_count)
    )


def step_products(
    t: int, d: int, h: int, o: int, transposed: tuple[bool, bool] = (False, False),
    in_float: Collection[str] = (),
) -> dict[str, Any]:  # fmt: skip
    """The planner's shape of each product of a training step, in order.

    `transposed` says whether w1 and w2, and whether w3, lie in memory by columns. `in_float` names
    the gradients that are in fp32.
    """
    from xops._C import Shape

    inner, down = transposed
    sizes = {  # M, N, K, the number of terms, and whether B is transposed
        "gate, up, hidden": (t, h, d, 1, inner),
        "y": (t, o, h, 1, down),
        "dgate, dup": (t, h, o, 1, not down),
        "dw3": (o, h, t, 1, True),
        "dw1": (h, d, t, 1, True),
        "dw2": (h, d, t, 1, True),
        "dx": (t, d, h, 2, not inner),
    }
    return {name: Shape(*size, float_out=name in in_float) for name, size in sizes.items()}


def plan_launches(shapes: dict[str, Any], sm_count: int) -> tuple[Launch, ...]:
    """The GEMM launches of what `step_products` returned. Needs the extension, but no GPU."""
    from xops._C import Kind, Shared, next_launch_size, plan, tiles

    left = dict(shapes)
    alone = zip((Kind.gate_up, Kind.linear, Kind.gate_up_grad), shapes, strict=False)
    steps = [(kind, {name: left.pop(name)}) for kind, name in alone]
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
