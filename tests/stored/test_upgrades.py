"""What an earlier release stored opens and gives its results, and what it compiled is not run."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import xops
from tests.stored.write import EveryFunction, modules, results
from tests.support import ROOT, ops_run, run_python

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def assert_as_recorded(model, record):
    actual = results(model, record["inputs"])
    torch.testing.assert_close(actual, record["results"], rtol=1e-4, atol=1e-5)


def fused_ops(model, record):
    ran = ops_run(lambda: results(model, record["inputs"]))
    return {name[5:] for name in ran if name.startswith("xops.") and name.endswith("_forward")}


@each_format
def test_a_state_dict(folder):
    model, record = modules(), torch.load(folder / "state-dict.pt")
    model.load_state_dict(record["stored"])
    assert_as_recorded(model, record)
    torch.testing.assert_close(model.state_dict(), record["stored"], rtol=0, atol=0)


@each_format
def test_pickled_modules(folder):
    record = torch.load(folder / "pickled-modules.pt", weights_only=False)
    assert_as_recorded(record["stored"], record)
    assert fused_ops(record["stored"], record) == {"rms_norm_forward", "gated_mlp_forward"}


def test_a_pickled_adapter():
    """Format 1 names the class by the module that held it then."""
    assert pickle.loads(b"cxops.functional.adapted\nLoRA\n.") is xops.LoRA


@pytest.mark.parametrize(
    "path", [p for f in FOLDERS for p in sorted(f.glob("patched-*"))], ids=lambda path: path.stem
)
def test_a_pickled_patched_model(path):
    pytest.importorskip("peft", reason="needs peft")
    pytest.importorskip("timm", reason="needs timm")
    release = pytest.importorskip("transformers", reason="needs transformers").__version__
    if not release.startswith(path.stem.partition("transformers-")[2]):
        pytest.skip("transformers does not run the models that its other releases pickled")
    record = torch.load(path, weights_only=False)
    model = record["stored"]
    assert_as_recorded(model, record)
    others = () if "timm" in path.stem else ("rms_norm", "rope", "projections", "cross_entropy")
    assert fused_ops(model, record) == {f"{name}_forward" for name in ("gated_mlp", *others)}
    xops.unpatch(model)
    assert_as_recorded(model, record)
    assert not fused_ops(model, record)


@each_format
@pytest.mark.parametrize("name", ["exported", "decomposed"])
def test_a_saved_program(folder, name):
    model = torch.export.load(folder / f"{name}.pt2").module()
    assert "torch.ops.xops" in model.code
    record, wide = torch.load(folder / "exported.pt"), EveryFunction().double()
    wide.load_state_dict(model.state_dict())
    actual = results(model, record["inputs"])
    # Where terms cancel, the record holds the rounding errors of the CPU that wrote it. So an
    # element may also be as near to its value in float64 as the record's elements are.
    for key, exact in results(wide, record["inputs"].double()).items():
        recorded = record["results"][key]
        own_error = (recorded - exact).abs().max()
        assert own_error < 2e-6 * exact.abs().max()
        expected = torch.where((actual[key] - exact).abs() <= own_error, actual[key], recorded)
        torch.testing.assert_close(actual[key], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_writer_still_runs(tmp_path):
    pytest.importorskip("peft", reason="needs peft")
    pytest.importorskip("timm", reason="needs timm")
    run_python("tests/stored/write.py", tmp_path / "new")
    test_a_saved_program(tmp_path / "new", "decomposed")


@pytest.mark.slow
def test_a_graph_that_another_release_compiled_is_not_run(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "xops", tmp_path / "xops", ignore=shutil.ignore_patterns("*.so"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.fspath(tmp_path / "cache"))
    script = tmp_path / "step.py"  # which finds the xops beside it
    script.write_text(
        "import torch, xops\n"
        "from torch._dynamo.utils import counters\n"
        "x = torch.full((4,), 30.0, requires_grad=True)\n"
        "y = torch.compile(xops.silu_mul)(x, x)\n"
        "y.sum().backward()\n"
        "print(round(y[0].item()), counters['aot_autograd']['autograd_cache_hit'])"
    )
    assert [run_python(script).stdout.split() for _ in range(2)] == [["900", "0"], ["900", "1"]]
    with (tmp_path / "xops/functional/gated_mul.py").open("a") as source:
        source.write("\n_forward = ops.forward\nops.forward = lambda *args: _forward(*args) + 1\n")
    assert run_python(script).stdout.split() == ["901", "0"]
