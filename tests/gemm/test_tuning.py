"""The tile tuner, and the fit of the planner's constants."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest
import torch

from benchmarks.cases import Case
from tests.support import run_python

_C = pytest.importorskip("xops._C", reason="needs the compiled extension")
pytestmark = pytest.mark.extension
tiles, fit = (pytest.importorskip(f"benchmarks.{name}") for name in ("tiles", "fit"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--bias"], ["--inference"]], ids=str)
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.hopper)])
def test_the_tuner_runs(tmp_path, monkeypatch, gpu, options):
    if not gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = tmp_path / "tiles.json"
    options = ["200x128x256", "--rounds", "1", "--json", path, *options]
    printed = run_python("-m", "benchmarks.tiles", *options).stdout
    assert ("planned" if gpu else "The steps ran") in printed
    if gpu:
        assert "double multiply = " in run_python("-m", "benchmarks.fit", path).stdout


def test_a_launch_takes_in_its_sums_and_not_its_overlap(capsys):
    step = [("GateUpEpilogue", 10), ("LinearEpilogue", 5), ("SumJob", 2)]
    step += [("GateUpGradEpilogue", 7), ("LinearEpilogue", 20)]
    events, now = [], 0
    for name, micros in 2 * [("spin_kernel", 100), *step, *step]:
        begin, now = now - 300, now + 1000 * micros
        fields = {"name": name, "start_ns": begin, "end_ns": now}
        events.append(SimpleNamespace(**{key: lambda v=v: v for key, v in fields.items()}))
    settings = [{}, {"tile": 0, "multicast": _C.Multicast.a, "splits": 1}]
    rows = tiles.tabulate(Case((8, 8, 8), ("both",)), settings, [1, 0], events)
    expected = {"gate_up": 10, "down": 7, "gate_up_grad": 7, "grads": 20}
    assert [(row["launch"], row["us"]) for row in rows] == sorted(2 * [*expected.items()])
    tiles.print_choices(rows)
    assert "128x256 cooperative, multicast a, 1 splits" in capsys.readouterr().out


@pytest.mark.slow
def test_the_fit_finds_the_constants_that_made_the_times(tmp_path):
    costs = _C.Costs()
    costs.multiply *= 1.3
    costs.launch *= 2
    shapes = [(64, 256, 512), (700, 512, 1024), (4096, 1024, 2048)]
    rows = []
    for shape, launch, tile, multicast in itertools.product(
        shapes, tiles.LAUNCHES, [0, 1, 3], "ab"
    ):
        row = {"case": str(shape), "shape": shape, "launch": launch}
        row |= {"tile": tile, "multicast": multicast, "splits": 1}
        rows.append(row | {"us": fit.estimate(row, costs, 132)})
    (tmp_path / "tiles.json").write_text(json.dumps(rows))
    printed = run_python("-m", "benchmarks.fit", tmp_path / "tiles.json").stdout
    found = {name: float(value) for name, value in re.findall(r"double (\w+) = (.*);", printed)}
    assert list(found) == fit.NAMES
    expected = {"multiply": costs.multiply, "launch": costs.launch}
    torch.testing.assert_close(
        {name: found[name] for name in expected}, expected, rtol=0.05, atol=0
    )
