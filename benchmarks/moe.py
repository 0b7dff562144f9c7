"""Times a layer of routed experts beside transformers' and beside its bare matrix products.

Routing is uneven, and several routings take turns. With --rank, the experts are frozen and have
PEFT's adapters on both parameters.
"""

import argparse
import functools
import itertools
import math
import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import xops
from benchmarks import runner
from benchmarks.timing import Job

ROUTINGS = 8
_WEIGHTS = ("gate_up_proj", "down_proj")
_MOST_DRAWN_BYTES = 3 << 30  # of a random case's weights, and of its sorted rows


class Case(NamedTuple):
    t: int
    d: int
    h: int
    k: int
    e: int
    skew: float = 0.35  # the deviation of the experts' log popularities

    def __str__(self) -> str:
        return f"{self.t}x{self.d}x{self.h}:{self.k}of{self.e}"


TRAINING = (
    Case(8192, 2048, 768, 8, 128),
    Case(4096, 1536, 512, 8, 40),
    Case(4096, 4096, 14336, 2, 8),
)
DECODING = (Case(1, 2048, 768, 8, 128), Case(16, 2048, 768, 8, 128))


def case(text: str) -> Case:
    t, d, h, k, count = runner.sizes(re.sub(":|of", "x", text))
    if k > count:
        raise ValueError(text)
    return Case(t, d, h, k, count)


def random_cases(count: int, seed: int) -> list[Case]:
    """Sizes are log-uniform, and the widths are multiples of 64."""
    draw = random.Random(seed)

    def between(low: int, high: int, multiple: int = 1) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))) / multiple) * multiple

    cases: list[Case] = []
    while len(cases) < count:
        t, d, h, experts = (
            between(1, 32768),
            between(512, 7168, 64),
            between(256, 14336, 64),
            between(4, 512),
        )
        k = between(1, min(10, experts))
        if max(6 * experts * d * h, 4 * t * k * max(d, h)) <= _MOST_DRAWN_BYTES:
            cases.append(Case(t, d, h, k, experts, draw.uniform(0, 1)))
    return cases


def route(size: Case) -> Tensor:
    popularity = size.skew * torch.randn(size.e, device=runner.DEVICE)
    return torch.multinomial(popularity.exp().expand(size.t, -1), size.k)


def build(size: Case, rank: int | None, implementation: str) -> Any:
    options: Any = {
        "hidden_size": size.d,
        "moe_intermediate_size": size.h,
        "num_experts": size.e,
    }
    options["experts_implementation"] = implementation
    with torch.device("meta"):
        module = Qwen3MoeExperts(Qwen3MoeConfig(**options))
    holder: Any = torch.nn.ModuleDict({"experts": module.bfloat16().to_empty(device=runner.DEVICE)})
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[2] ** -0.5)
    if rank:
        config = peft.LoraConfig(
            r=rank, target_modules=[], target_parameters=list(_WEIGHTS), init_lora_weights=False
        )
        peft.get_peft_model(holder, config)
    return holder.experts


def contender(name: str, module: Any, rank: int | None) -> Callable[..., Tensor]:
    def function(x: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
        weights = module.gate_up_proj, module.down_proj
        return xops.moe_swiglu(x, *weights, experts, scores, recompute=name == "xops-recompute")

    is_function = name.startswith("xops") and name != "xops-patched" and not rank
    if name.startswith("xops") and not is_function:
        assert xops.patch(module, {"recompute_mlp": name == "xops-recompute"}).fused
    call = function if is_function else module
    return torch.compile(call, dynamic=False) if name.endswith(("compile", "batched")) else call


def products(size: Case, module: Any) -> dict[str, Job]:
    """Through cuBLAS, on gathered rows that are spread evenly over as many experts as get one."""
    count = min(size.e, size.t * size.k)
    w12, w3 = (getattr(module, name).detach()[:count] for name in _WEIGHTS)
    rows = size.t * size.k // count
    x, dy, hidden, dboth = (
        w3.new_empty(count, rows, n).normal_() for n in (size.d, size.d, size.h, 2 * size.h)
    )

    def run(backward: bool) -> None:
        pairs = [
            (x, w12.mT),
            (hidden, w3.mT),
            (dy, w3),
            (dy.mT, hidden),
            (dboth, w12),
            (dboth.mT, x),
        ]
        for a, b in pairs if backward else pairs[:2]:
            torch.bmm(a, b)

    return {"inference": lambda _: lambda: run(False), "both": lambda _: lambda: run(True)}


def jobs(size: Case, rank: int | None, name: str) -> dict[str, Job]:
    torch.manual_seed(0)
    x = torch.randn(size.t, size.d, device=runner.DEVICE, dtype=torch.bfloat16, requires_grad=True)
    scores = x.new_empty(size.t, size.k).normal_().softmax(1).requires_grad_()
    routings = itertools.cycle([route(size) for _ in range(ROUTINGS)])
    if name == "gemms":
        return products(size, build(size, None, "eager"))
    module = build(size, rank, "batched_mm" if name == "batched" else "grouped_mm")
    call = contender(name, module, rank)
    if rank and name == "compile":
        # PEFT's wrappers are compiled again in each call, until they reach this limit.
        for _ in range(torch._dynamo.config.recompile_limit + 1):
            call(x, next(routings), scores)
    return runner.whole_passes(
        lambda *_: call(x, next(routings), scores), [x, scores, *module.parameters()]
    )


def workload(size: Case, args: argparse.Namespace, graph: bool) -> runner.Workload:
    label = f"{size}{f' r{args.rank}' if args.rank else ''}{' graph' if graph else ''}"
    passes = args.passes or (["inference"] if graph else ["inference", "both"])
    make = functools.partial(jobs, size, args.rank)
    return runner.Workload(label, tuple(passes), make, graph_steps=ROUTINGS if graph else 0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.moe", description=__doc__)
    add = parser.add_argument
    add("--shape", nargs="+", type=case, default=[], metavar="TxDxH:KofE")
    add("--random", type=int, default=0, metavar="COUNT", help="draw this many shapes and routings")
    add("--seed", type=int, default=0, help="of the drawn shapes")
    add(
        "--passes",
        nargs="+",
        choices=("inference", "both"),
        help="default: both; in a graph, inference",
    )
    add("--rank", type=int, help="of an adapter on each parameter")
    others = ("xops-patched", "xops-compile", "xops-recompute", "batched")
    args = runner.parse_arguments(parser, ("xops", "eager", "compile", "gemms"), others)
    chosen = [*args.shape, *random_cases(args.random, args.seed)]
    workloads = [workload(size, args, bool(args.graph)) for size in chosen or TRAINING]
    if not chosen and not args.rank:
        workloads += [workload(size, args, graph=True) for size in DECODING]
    runner.run(workloads, args, "Experts, T x D x H: K of E")


if __name__ == "__main__":
    main()
