"""Results as tables, as JSON and as a chart."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

from torch.utils import benchmark

from benchmarks.peers import PEERS


@dataclass(frozen=True)
class Result:
    case: str
    step: str  # one of cases.PASSES
    rounds: dict[str, list[float]]  # microseconds, by contender
    peak_mib: dict[str, float]
    least_bytes: int | None = None

    def median(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def speed_up(self, *names: str) -> float | None:
        """The time of the fastest of these contenders over that of xops."""
        times = [self.median(name) for name in names if name in self.rounds]
        return min(times) / self.median("xops") if times and "xops" in self.rounds else None


def print_tables(results: list[Result]) -> None:
    measurements = [
        benchmark.Measurement(
            number_per_run=1,
            raw_times=[time * 1e-6 for time in times],
            task_spec=benchmark.TaskSpec(
                "", "", label=result.step, sub_label=result.case, description=name
            ),
        )
        for result in results
        for name, times in result.rounds.items()
    ]
    benchmark.Compare(measurements).print()

    print(f"{'speed-up of xops over':<46}{'eager':>7}{'best peer':>11}{'gemms':>7}   peak MiB")
    for result in results:
        ratios = (result.speed_up(*names) for names in (["eager"], PEERS, ["gemms"]))
        eager, peer, gemms = ("-" if ratio is None else f"{ratio:.2f}" for ratio in ratios)
        peaks = ", ".join(f"{name} {peak:.0f}" for name, peak in result.peak_mib.items())
        if result.least_bytes and "xops" in result.rounds:
            peaks += f"   xops moves {result.least_bytes / result.median('xops') / 1e6:.2f} TB/s"
        print(f"{result.case:<36} {result.step:<9}{eager:>7}{peer:>11}{gemms:>7}   {peaks}")


def write_json(results: list[Result], machine: str, path: Path) -> None:
    report = {"machine": machine, "results": [asdict(result) for result in results]}
    path.write_text(json.dumps(report) + "\n")


def draw_chart(results: list[Result], title: str, machine: str, path: Path) -> None:
    """Each contender's speed relative to eager, for training steps if there are any."""
    from matplotlib.figure import Figure

    step = "both" if any(result.step == "both" for result in results) else results[0].step
    shown = [result for result in results if result.step == step]
    colours = {
        "eager": "#b8bcc2",
        "compile": "#e0a458",
        "liger": "#7fb08a",
        "quack": "#a58ac4",
        "xops": "#1f5fbf",
    }
    names = [name for name in colours if name in shown[0].rounds]
    figure = Figure(figsize=(9, 1.2 + 0.14 * len(shown) * (len(names) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(names) + 1)
    for index, name in enumerate(names):
        places = [row + (index - (len(names) - 1) / 2) * height for row in range(len(shown))]
        speeds = [result.median("eager") / result.median(name) for result in shown]
        bars = axes.barh(places, speeds, height, color=colours[name], label=name)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(shown)), [result.case for result in shown])
    axes.invert_yaxis()
    axes.set_xlabel("speed relative to eager PyTorch")
    axes.set_title(f"{title}: {'training step' if step == 'both' else step}\n{machine}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)
