"""Times SwiGLU in xops beside its peers and beside its bare matrix products."""

import argparse
import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import contenders, report, timing
from benchmarks.cases import PASSES, PRECISIONS, SUITES, Case, Shape, random_cases
from xops.testing import limit_tier


def shape(text: str) -> Shape:
    t, d, h = map(int, text.split("x"))
    if min(t, d, h) < 1:
        raise ValueError(text)
    return t, d, h


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.swiglu", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=[], help="default: vit llm")
    add("--shape", nargs="+", type=shape, default=[], metavar="TxDxH")
    add("--random", type=int, default=0, metavar="COUNT", help="draw this many shapes")
    add("--seed", type=int, default=0, help="of the drawn shapes")
    add("--passes", nargs="+", choices=PASSES, help="in place of each case's own")
    add("--precision", choices=PRECISIONS, help="in place of each case's own")
    add("--bias", action=argparse.BooleanOptionalAction, help="in place of each case's own")
    add("--graph", action=argparse.BooleanOptionalAction, help="replay CUDA graphs")
    add("--cold", action=argparse.BooleanOptionalAction, help="keep the weights out of L2")
    add("--contenders", nargs="+", choices=contenders.CHOICES, default=contenders.DEFAULT)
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
    if not torch.cuda.is_available() and (args.graph or args.tier or not args.shape or args.suite):
        parser.error("there is no CUDA GPU; only --shape runs on the CPU")
    return args


def choose_cases(args: argparse.Namespace) -> list[Case]:
    suites = args.suite or ([] if args.shape or args.random else ["vit", "llm"])
    cases = [case for suite in suites for case in SUITES[suite]]
    cases += [Case(size, PASSES) for size in args.shape] + random_cases(args.random, args.seed)
    fields = ("precision", "bias", "graph", "cold")
    changes = {name: getattr(args, name) for name in fields if getattr(args, name) is not None}
    if args.passes:
        changes["passes"] = tuple(args.passes)
    return list(dict.fromkeys(dataclasses.replace(case, **changes) for case in cases))


def measure(case: Case, names: list[str], device: str, rounds: int) -> Iterator[report.Result]:
    torch.compiler.reset()
    gc.collect()  # or the last case's tensors are freed while this one's peak is taken
    problem = contenders.Problem(case, device)
    passes = {name: problem.jobs(name) for name in names}
    for step in case.passes:
        if case.graph and step == "backward":
            continue  # a backward cannot be replayed without its forward
        jobs = {name: passes[name][step] for name in names}
        with torch.set_grad_enabled(step != "inference"):
            count = problem.weight_sets if case.graph else 1
            timed = {n: timing.graphed(j, count) for n, j in jobs.items()} if case.graph else jobs
            times = timing.race(timed, rounds)
            held = device == "cuda" and step != "backward" and not case.graph
            peaks = {n: timing.peak_mebibytes(j) for n, j in jobs.items() if held and n != "gemms"}
        micros = {name: [round(time / count * 1e6, 2) for time in times[name]] for name in names}
        yield report.Result(str(case), step, micros, peaks)


def main() -> None:
    args = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    machine = f"{hardware}, torch {torch.__version__}"
    names = [name for name in args.contenders if contenders.installed(name)]
    absent = [name for name in args.contenders if name not in names]
    print(machine + (f"; not installed: {', '.join(absent)}" if absent else ""))

    torch.manual_seed(0)
    results: list[report.Result] = []
    with limit_tier(args.tier) if args.tier else contextlib.nullcontext():
        for case in (progress := tqdm(choose_cases(args), unit="case")):
            progress.set_description(str(case))
            results += measure(case, names, device, args.rounds)
            if args.json:  # after each case, so that an interrupted run keeps its results
                report.write_json(results, machine, args.json)
    report.print_tables(results)
    if args.chart:
        report.draw_chart(results, machine, args.chart)


if __name__ == "__main__":
    main()
