"""The benchmarks run, and compare like with like. Nothing here looks at a time's size."""

import json

import pytest
import torch

from benchmarks import contenders, lora, moe, rows
from benchmarks.cases import PASSES, Case, random_cases
from tests.support import run_python


@pytest.mark.parametrize("name", ["xops", "xops-recompute"])
def test_contenders_compute_the_same_gradients(name):
    def gradients(contender):
        torch.manual_seed(0)
        problem = contenders.Problem(Case((24, 16, 40), PASSES, "fp32", bias=True), "cpu")
        return problem.jobs(contender)["backward"](1)()

    torch.testing.assert_close(gradients(name), gradients("eager"))


@pytest.mark.parametrize("name", ["xops", "xops-patched"])
def test_lora_contenders_compute_the_same_gradients(name):
    actual, expected = (lora.jobs((24, 16, 40), 4, 0.0, n)["both"](1)() for n in (name, "eager"))
    for first, second in zip(actual, expected, strict=True):
        assert (first - second).norm() < 2**-6 * second.norm()


@pytest.mark.parametrize(("name", "rank"), [("xops", None), ("xops-patched", None), ("xops", 4)])
def test_expert_contenders_compute_the_same_gradients(name, rank):
    size = moe.case("24x16x40:2of5")
    actual, expected = (moe.jobs(size, rank, n)["both"](1)() for n in (name, "eager"))
    for first, second in zip(actual, expected, strict=True):
        assert (first - second).norm() < 2**-6 * second.norm()


def test_random_shapes_follow_their_seed():
    assert random_cases(5, seed=1) == random_cases(5, seed=1) != random_cases(5, seed=2)


@pytest.mark.slow
def test_tables_json_and_chart(tmp_path):
    names = ["xops", "xops-module", "xops-packed", "eager", "gemms"]
    files = ["--json", tmp_path / "out.json", "--chart", tmp_path / "out.png"]
    options = ["--shape", "16x32x64", "--rounds", "2", "--contenders", *names, *files]
    tables = run_python("-m", "benchmarks.swiglu", *options).stdout
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["step"] for result in results] == list(PASSES)
    assert all(list(result["rounds"]) == names for result in results)
    assert all(f"- {step} -" in tables for step in PASSES)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["silu_mul:5x16", "add_rms_norm:5x16", "rope:2x5x3x1x16"])
def test_row_contenders_compute_the_same_gradients(text):
    name, sizes = rows.case(text)

    def gradients(contender):
        torch.manual_seed(0)
        return rows.jobs(rows.OPS[name], sizes, contender)["both"](1)()

    torch.testing.assert_close(gradients("xops"), gradients("eager"), rtol=2**-6, atol=2**-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options", "expected"),
    [
        ("rows", "--shape rms_norm:8x32 --contenders xops eager", "TB/s"),
        ("loss", "--shape 8x16x41 --ignored 0.5 --contenders xops eager gemms", "8x16x41 bf16"),
        ("moe", "--shape 8x16x40:2of4 --contenders xops eager gemms", "8x16x40:2of4"),
        ("log_probs", "--shape 8x16x41 --contenders xops eager", "8x16x41"),
        (
            "trainers",
            "--trainer sft dpo grpo --model smollm2-135m --layers 1 --shape 4x12 --contenders xops",
            "grpo smollm2-135m",
        ),
        ("lora", "--shape 8x16x40 --dropout 0.1 --contenders xops eager gemms", "r16 p0.1"),
        (
            "models",
            "--model smollm2-135m --layers 1 --shape 1x4 --passes both --contenders xops --rank 2",
            "batch 1",
        ),
    ],
)
def test_the_other_benchmarks_run(module, options, expected):
    if module == "trainers":
        pytest.importorskip("trl", reason="needs trl")
    result = run_python("-m", f"benchmarks.{module}", "--rounds", "1", *options.split())
    assert expected in result.stdout


@pytest.mark.slow
def test_loss_curves(tmp_path):
    options = ["README.md", "--steps", "2", "--shape", "1x8", "--chart", tmp_path / "out.png"]
    assert "patched bf16 - bf16" in run_python("-m", "benchmarks.convergence", *options).stdout
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
