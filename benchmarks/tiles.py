"""Times each GEMM launch of a training step under every compiled tile, beside the planner's choice.

The times are the GPU's alone, taken in place by the profiler. benchmarks.fit fits the planner's
constants to them. Without a GPU, the steps run and there is nothing to time.
"""

import argparse
import itertools
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.cases import Case
from benchmarks.contenders import Problem
from benchmarks.runner import DEVICE, shape
from xops import _C, swiglu

LAUNCHES = {
    "gate_up": _C.Kind.gate_up,
    "down": _C.Kind.linear,
    "gate_up_grad": _C.Kind.gate_up_grad,
    "grads": _C.Kind.linear,
}
Setting = dict[str, Any]  # arguments of _C.constrain; empty for the planner's own choice


def make_step(case: Case) -> Callable[[], object]:
    problem, (t, d, _) = Problem(case, DEVICE), case.shape
    x, dy = problem.random(t, d), problem.random(t, d, computed=True)
    sets = itertools.cycle([problem.weights(packed=False) for _ in range(problem.weight_sets)])

    def step() -> object:
        inputs = (x, *next(sets))
        if "inference" not in case.passes:
            return torch.autograd.grad(swiglu(*inputs), inputs, dy)
        with torch.no_grad():
            return swiglu(*inputs)

    return step


def applies(setting: Setting, launch: str) -> bool:
    if not setting:
        return True
    tiles = _C.tiles(LAUNCHES[launch])
    if setting["tile"] >= len(tiles) or (launch == "grads" and tiles[setting["tile"]].n % 64):
        return False  # a transposed B comes in panels of 64
    return LAUNCHES[launch] == _C.Kind.linear or setting["splits"] == 1


def split_by_launch(events: list[Any]) -> list[dict[str, list[float]]]:
    """For each turn, which begins with a pause, each launch's time in each step.

    Launches overlap, so one counts from the end of the one before, and takes in the sums after it.
    """
    turns: list[dict[str, list[float]]] = []
    launch, previous_end = "", 0
    for event in sorted(events, key=lambda event: event.end_ns()):
        name = event.name()
        if "spin_kernel" in name:
            turns.append(defaultdict(list))
        else:
            after = {"gate_up": "down", "gate_up_grad": "grads"}.get(launch, launch)
            now = (
                "gate_up"
                if "GateUpEpilogue" in name
                else "gate_up_grad"
                if "GateUpGrad" in name
                else after
            )
            if now != launch:
                turns[-1][launch := now].append(0.0)
            turns[-1][launch][-1] += (event.end_ns() - max(previous_end, event.start_ns())) / 1e3
        previous_end = event.end_ns()
    return turns


def sweep(case: Case, settings: list[Setting], rounds: int) -> list[dict[str, Any]]:
    step, (t, d, h) = make_step(case), case.shape
    steps = max(2, min(10, int(5e11 // (t * d * h))))
    order = [i for _ in range(rounds) for i in random.sample(range(len(settings)), len(settings))]
    step()
    if DEVICE == "cpu":
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for index in order:
            for kind in _C.Kind.__members__.values():
                _C.constrain(kind, **settings[index])
            # The pause lets the host run ahead. Long steps need none, and would cool the GPU in it.
            torch.cuda._sleep(5_000_000 if t * d * h < 1e10 else 1)
            for _ in range(steps):
                step()
        torch.cuda.synchronize()
    assert profile.profiler is not None
    events = [e for e in profile.profiler.kineto_results.events() if e.device_type().name == "CUDA"]
    return tabulate(case, settings, order, events)


def tabulate(
    case: Case, settings: list[Setting], order: list[int], events: list[Any]
) -> list[dict[str, Any]]:
    """The median time of each launch under each setting, without each turn's first step."""
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for index, turn in zip(order, split_by_launch(events), strict=True):
        for launch, values in turn.items():
            if applies(settings[index], launch):
                times[launch, index] += values[1:]
    return [
        {
            "case": str(case),
            "shape": case.shape,
            "launch": launch,
            **settings[index],
            "us": statistics.median(values),
        }
        for (launch, index), values in sorted(times.items())
    ]


def describe(row: dict[str, Any]) -> str:
    tile = _C.tiles(LAUNCHES[row["launch"]])[row["tile"]]
    schedule = "ping-pong" if tile.pingpong else "cooperative"
    return (
        f"{tile.m}x{tile.n} {schedule}, multicast {row['multicast'].name}, {row['splits']} splits"
    )


def print_choices(rows: list[dict[str, Any]]) -> None:
    if not rows:
        print("The steps ran, but there is no CUDA GPU whose launches could be timed.")
    for (case, launch), group in itertools.groupby(rows, lambda row: (row["case"], row["launch"])):
        planned, *forced = group
        best = min(forced, key=lambda row: row["us"])
        times = f"planned {planned['us']:8.1f}  best {best['us']:8.1f}"
        print(f"{case:<28}{launch:<13}{times}  {describe(best)}")


def write_json(rows: list[dict[str, Any]], path: Path) -> None:
    path.write_text(json.dumps(rows, default=lambda multicast: multicast.name))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("shapes", nargs="+", type=shape, metavar="TxDxH")
    parser.add_argument("--inference", action="store_true", help="forward only, with cold weights")
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--splits", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    tiles = range(max(len(_C.tiles(kind)) for kind in LAUNCHES.values()))
    choices = itertools.product(tiles, _C.Multicast.__members__.values(), args.splits)
    settings = [
        {},
        *({"tile": t, "multicast": s, "splits": k, "products": 4} for t, s, k in choices),
    ]
    passes = ("inference",) if args.inference else ("both",)
    rows = []
    for size in tqdm(args.shapes, unit="shape"):
        rows += sweep(
            Case(size, passes, bias=args.bias, cold=args.inference), settings, args.rounds
        )
    print_choices(rows)
    if args.json:
        write_json(rows, args.json)


if __name__ == "__main__":
    main()
