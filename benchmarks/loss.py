"""Times the linear cross-entropy beside its peers and beside its bare matrix products."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import xops
from benchmarks import runner
from benchmarks.cases import PRECISIONS, Shape
from benchmarks.timing import Job

DEFAULT = ((8192, 4096, 128256), (8192, 896, 151936), (8192, 2048, 49159))
PRODUCT_TOKENS = 8192  # the bare products take this many at a time, so that their logits fit


def eager(
    x: Tensor, weight: Tensor, target: Tensor, softcap: float | None = None, **options: Any
) -> Tensor:
    logits = F.linear(x, weight).float()
    return F.cross_entropy(
        softcap * torch.tanh(logits / softcap) if softcap else logits, target, **options
    )


def contender(name: str, options: dict[str, Any]) -> Callable[..., Tensor]:
    source: Callable[..., Tensor] = xops.linear_cross_entropy if name.startswith("xops") else eager
    if name == "liger":
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        source = liger_fused_linear_cross_entropy
    function = functools.partial(source, **options)
    if name.endswith("compile"):
        return torch.compile(function, fullgraph=True, dynamic=False)
    return function


def products(x: Tensor, weight: Tensor) -> dict[str, Job]:
    """Through cuBLAS, for all tokens, with the vocabulary padded to a size that it likes."""
    weight, parts = F.pad(weight, (0, 0, 0, -len(weight) % 64)), x.split(PRODUCT_TOKENS)

    def run(backward: bool) -> None:
        for part in parts:
            logits = part @ weight.T
            if backward:
                torch.mm(logits, weight)
                torch.mm(logits.T, part)

    return {"inference": lambda _: lambda: run(False), "both": lambda _: lambda: run(True)}


def draw(size: Shape, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """x, the weight and the target."""
    t, d, v = size
    torch.manual_seed(0)
    x = torch.randn(t, d, device=runner.DEVICE, dtype=dtype)
    weight = torch.randn(v, d, device=runner.DEVICE, dtype=dtype).mul_(d**-0.5)
    return x, weight, torch.randint(v, (t,), device=runner.DEVICE)


def jobs(size: Shape, args: argparse.Namespace, name: str) -> dict[str, Job]:
    x, weight, target = draw(size, PRECISIONS[args.precision][0])
    if name == "gemms":
        return products(x, weight)
    target[torch.randperm(len(x))[: round(len(x) * args.ignored)]] = -100
    options = {"label_smoothing": args.label_smoothing, "softcap": args.softcap}
    inputs = (x.requires_grad_(), weight.requires_grad_(not args.frozen), target)
    return runner.whole_passes(contender(name, options), inputs)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loss", description=__doc__)
    add = parser.add_argument
    add("--shape", nargs="+", type=runner.shape, metavar="TxDxV")
    add("--passes", nargs="+", choices=("inference", "both"), default=["both"])
    add("--precision", choices=("bf16", "fp16", "fp32"), default="bf16")
    add("--ignored", type=float, default=0.0, metavar="FRACTION", help="of the labels")
    add("--frozen", action="store_true", help="the weight needs no gradient")
    add("--label-smoothing", type=float, default=0.0)
    add("--softcap", type=float)
    default = ("xops", "eager", "compile", "liger", "gemms")
    args = runner.parse_arguments(parser, default, ["xops-compile"])
    workloads = [
        runner.Workload(
            f"{'x'.join(map(str, size))} {args.precision}{' graph' if args.graph else ''}",
            tuple(args.passes),
            functools.partial(jobs, size, args),
            graph_steps=1 if args.graph else 0,
        )
        for size in args.shape or DEFAULT
    ]
    runner.run(workloads, args, "Linear cross-entropy, T x D x V")


if __name__ == "__main__":
    main()
