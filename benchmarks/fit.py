"""Fits the planner's constants to what benchmarks.tiles has measured, and prints them for cost.h.

    python -m benchmarks.tiles 512x768x2048 4096x2048x8192 --splits 1 2 4 --json training.json
    python -m benchmarks.tiles 16x2048x8192 --inference --splits 1 2 4 8 --json decode.json
    python -m benchmarks.fit training.json decode.json

It needs the extension, but no GPU.
"""

import argparse
import functools
import itertools
import json
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from benchmarks.tiles import LAUNCHES
from xops import _C
from xops.functional.explain import record_step

NAMES = [name for name, value in vars(_C.Costs).items() if isinstance(value, property)]
# Keeps a constant where it is if the measurements say nothing about it.
PULL_TO_CURRENT = 0.01

Row = dict[str, Any]
Values = NDArray[np.float64]


@functools.cache
def step_products(t: int, d: int, h: int, sm_count: int) -> list[_C.Shape]:
    sizes = (t, d), (h, d), (h, d), (d, h)
    inputs = [torch.empty(size, device="meta", dtype=torch.bfloat16) for size in sizes]
    return [shape for launch in record_step(inputs, sm_count) for shape in launch.shapes]


def estimate(row: Row, costs: _C.Costs, sm_count: int) -> float:
    """The planner's time for a launch that benchmarks.tiles has forced."""
    shapes, place = step_products(*row["shape"], sm_count), list(LAUNCHES).index(row["launch"])
    products = shapes[place:] if row["launch"] == "grads" else [shapes[place]]
    choice = row["tile"], _C.Multicast.__members__[row["multicast"]], row["splits"]
    return _C.estimate(LAUNCHES[row["launch"]], products, sm_count, costs, *choice)


def log_errors(rows: list[Row], costs: _C.Costs, sm_count: int) -> Values:
    errors: Values = np.log([estimate(row, costs, sm_count) / row["us"] for row in rows])
    return errors


def scaled_costs(log_factors: Values) -> _C.Costs:
    costs = _C.Costs()
    for name, factor in zip(NAMES, np.exp(log_factors), strict=True):
        setattr(costs, name, getattr(costs, name) * factor)
    return costs


def fit(rows: list[Row], sm_count: int) -> _C.Costs:
    def residuals(log_factors: Values) -> Values:
        errors = log_errors(rows, scaled_costs(log_factors), sm_count)
        return np.concatenate([errors, PULL_TO_CURRENT * log_factors])

    # Errors beyond 5% count less than their squares, since a card that throttles makes outliers.
    found = least_squares(residuals, np.zeros(len(NAMES)), loss="soft_l1", f_scale=0.05)
    return scaled_costs(found.x)


def regret(rows: list[Row], costs: _C.Costs, sm_count: int) -> float:
    """How much longer the estimates' choice takes than the best one, on average."""
    ratios = []
    for _, group in itertools.groupby(rows, lambda row: (row["case"], row["launch"])):
        choices = list(group)
        chosen = min(choices, key=lambda row: estimate(row, costs, sm_count))
        ratios.append(chosen["us"] / min(row["us"] for row in choices))
    return float(np.mean(ratios)) - 1


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fit",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="+", type=argparse.FileType("rb"), metavar="FILE")
    parser.add_argument("--sm-count", type=int, default=132, help="of the GPU that was measured")
    args = parser.parse_args()
    rows = [row for file in args.files for row in json.load(file) if "tile" in row]
    if not rows:
        parser.error("these files hold no measured launch")
    fitted = fit(rows, args.sm_count)
    for label, costs in (("current", _C.Costs()), ("fitted", fitted)):
        error = np.abs(log_errors(rows, costs, args.sm_count)).mean()
        lost = regret(rows, costs, args.sm_count)
        print(f"{label}: estimates are off by {error:.1%}, and their choices lose {lost:.1%}")
    for name in NAMES:
        print(f"  double {name} = {getattr(fitted, name):.3g};")


if __name__ == "__main__":
    main()
