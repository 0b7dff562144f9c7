"""Times the memory-bound ops beside their peers, with the bandwidth that xops reaches."""

import argparse
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import xops
from benchmarks import runner
from benchmarks.timing import Job

EPS = 1e-6


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=runner.DEVICE, dtype=torch.bfloat16).requires_grad_()


def eager_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def eager_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return eager_norm(total, weight), total


def eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return rotate(q), rotate(k)


def rope_inputs(batch: int, length: int, q_heads: int, k_heads: int, width: int) -> list[Tensor]:
    """Heads lie as their projections leave them."""
    angles = torch.rand(1, length, width // 2, device=runner.DEVICE).mul(6.3).repeat(1, 1, 2)
    q, k = (random(batch, length, heads, width).transpose(1, 2) for heads in (q_heads, k_heads))
    leaves = [x.detach().requires_grad_() for x in (q, k)]
    return [*leaves, angles.cos().bfloat16(), angles.sin().bfloat16()]


@dataclass(frozen=True)
class Op:
    sizes: str
    inputs: Callable[..., list[Tensor]]
    eager: Callable[..., Any]
    fused: Callable[..., Any]
    liger: str  # its Function, which takes the inputs and then `liger_settings`
    liger_settings: tuple[float, ...]
    traffic: tuple[int, int]  # how many times an activation crosses the bus, forward and backward


OPS = {
    "silu_mul": Op(
        "TxH",
        lambda t, h: [random(t, h), random(t, h)],
        lambda gate, up: F.silu(gate) * up,
        xops.silu_mul,
        "LigerSiLUMulFunction",
        (),
        (3, 5),
    ),
    "rms_norm": Op(
        "TxD",
        lambda t, d: [random(t, d), random(d)],
        eager_norm,
        xops.rms_norm,
        "LigerRMSNormFunction",
        (EPS,),
        (2, 3),
    ),
    "add_rms_norm": Op(
        "TxD",
        lambda t, d: [random(t, d), random(t, d), random(d)],
        eager_add_norm,
        lambda x, residual, weight: xops.rms_norm(x, weight, residual=residual),
        "LigerFusedAddRMSNormFunction",
        (EPS,),
        (4, 4),
    ),
    "rope": Op("BxSxQxKxW", rope_inputs, eager_rope, xops.rope, "LigerRopeFunction", (), (2, 2)),
}
DEFAULT = (
    "silu_mul:16384x14336",
    "rms_norm:65536x4096",
    "rms_norm:524288x128",
    "add_rms_norm:65536x4096",
    "rope:8x4096x32x8x128",
    "silu_mul:64x8192",
    "rms_norm:64x4096",
    "rope:8x1x32x8x128",
)


def case(text: str) -> tuple[str, tuple[int, ...]]:
    name, written = text.split(":")
    if name not in OPS or written.count("x") != OPS[name].sizes.count("x"):
        raise ValueError(text)
    return name, runner.sizes(written)


def contender(op: Op, name: str) -> Callable[..., Any]:
    if name == "liger":
        import liger_kernel.ops

        function = getattr(liger_kernel.ops, op.liger).apply
        return lambda *inputs: function(*inputs, *op.liger_settings)
    source = op.fused if name.startswith("xops") else op.eager
    if name.endswith("compile"):
        return torch.compile(source, fullgraph=True, dynamic=False)
    return source


def jobs(op: Op, sizes: tuple[int, ...], name: str) -> dict[str, Job]:
    return runner.whole_passes(contender(op, name), op.inputs(*sizes))


def workload(name: str, sizes: tuple[int, ...], graph: bool) -> runner.Workload:
    op = OPS[name]
    merged = (*sizes[:2], sizes[2] + sizes[3], sizes[4]) if name == "rope" else sizes
    activation = 2 * math.prod(merged)
    return runner.Workload(
        f"{name} {'x'.join(map(str, sizes))}{' graph' if graph else ''}",
        ("inference", "both"),
        functools.partial(jobs, op, sizes),
        graph_steps=4 if graph else 0,
        least_bytes={"inference": op.traffic[0] * activation, "both": sum(op.traffic) * activation},
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rows", description=__doc__)
    forms = ", ".join(f"{name}:{op.sizes}" for name, op in OPS.items())
    parser.add_argument(
        "--shape",
        nargs="+",
        type=case,
        metavar="OP:SIZES",
        help=f"{forms}; Q and K count heads, and W is their width",
    )
    args = runner.parse_arguments(parser, ("xops", "eager", "compile", "liger"), ["xops-compile"])
    cases = args.shape or map(case, DEFAULT)
    runner.run([workload(name, sizes, args.graph) for name, sizes in cases], args, "Row kernels")


if __name__ == "__main__":
    main()
