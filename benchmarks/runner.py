"""The flags and the loop that all benchmarks share."""

import argparse
import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from benchmarks import peers, report, timing
from benchmarks.timing import Job
from xops.testing import limit_tier

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Workload:
    label: str
    passes: tuple[str, ...]
    jobs: Callable[[str], dict[str, Job]]  # a contender's job for each pass
    graph_steps: int = 0  # in a CUDA graph, if it is one that is timed
    least_bytes: dict[str, int] = field(default_factory=dict)  # that a pass has to move


def sizes(text: str) -> tuple[int, ...]:
    values = tuple(map(int, text.split("x")))
    if min(values) < 1:
        raise ValueError(text)
    return values


def shape(text: str) -> tuple[int, int, int]:
    first, second, third = sizes(text)
    return first, second, third


def whole_passes(
    function: Callable[..., Tensor | Sequence[Tensor]], inputs: Sequence[Tensor]
) -> dict[str, Job]:
    """Inference, and a training step with the same upstream gradients each time."""
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    upstream: list[Tensor] = []

    def both() -> object:
        result = function(*inputs)
        outputs = [result] if isinstance(result, Tensor) else result
        if not upstream:
            upstream.extend(torch.randn_like(y) if y.dim() else y.new_ones(()) for y in outputs)
        return torch.autograd.grad(outputs, trained, upstream)

    return {"inference": lambda _: lambda: function(*inputs), "both": lambda _: both}


def parse_arguments(
    parser: argparse.ArgumentParser, default: Sequence[str], others: Sequence[str]
) -> argparse.Namespace:
    """Adds the common flags, with these contenders."""
    add = parser.add_argument
    add("--graph", action=argparse.BooleanOptionalAction, help="replay CUDA graphs")
    add("--contenders", nargs="+", choices=(*default, *others), default=default)
    add("--tier", choices=("portable", "reference"), help="keep xops off its faster tiers")
    add("--rounds", type=int, default=15, help="turns of about 20 ms for each contender")
    add("--json", type=Path, metavar="FILE", help="write every round's time")
    add("--chart", type=Path, metavar="FILE", help="draw a .png or .svg")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.chart and "eager" not in args.contenders:
        parser.error("--chart needs eager among the contenders")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    if DEVICE == "cpu" and (args.graph or args.tier or not args.shape or vars(args).get("suite")):
        parser.error("there is no CUDA GPU; only --shape runs on the CPU")
    return args


def measure(workload: Workload, names: list[str], rounds: int) -> Iterator[report.Result]:
    torch.compiler.reset()
    gc.collect()  # or the last case's tensors are freed while this one's peak is taken
    passes = {name: workload.jobs(name) for name in names}
    count = workload.graph_steps
    for step in workload.passes:
        if count and step == "backward":
            continue  # a backward cannot be replayed without its forward
        jobs = {name: passes[name][step] for name in names}
        with torch.set_grad_enabled(step not in ("inference", "generate")):
            timed = {n: timing.graphed(j, count) for n, j in jobs.items()} if count else jobs
            times = timing.race(timed, rounds)
            held = DEVICE == "cuda" and step != "backward" and not count
            peaks = {n: timing.peak_mebibytes(j) for n, j in jobs.items() if held and n != "gemms"}
        micros = {n: [round(time / (count or 1) * 1e6, 2) for time in times[n]] for n in names}
        yield report.Result(workload.label, step, micros, peaks, workload.least_bytes.get(step))


def run(workloads: Sequence[Workload], args: argparse.Namespace, title: str) -> None:
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    machine = f"{hardware}, torch {torch.__version__}"
    names = [name for name in args.contenders if peers.installed(name)]
    absent = [name for name in args.contenders if name not in names]
    print(machine + (f"; not installed: {', '.join(absent)}" if absent else ""))

    torch.manual_seed(0)
    results: list[report.Result] = []
    with limit_tier(args.tier) if args.tier else contextlib.nullcontext():
        for workload in (progress := tqdm(workloads, unit="case")):
            progress.set_description(workload.label)
            results += measure(workload, names, args.rounds)
            if args.json:  # after each case, so that an interrupted run keeps its results
                report.write_json(results, machine, args.json)
    report.print_tables(results)
    if args.chart:
        report.draw_chart(results, title, machine, args.chart)
