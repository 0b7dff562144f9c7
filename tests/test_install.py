"""The build's decisions, and how the package behaves when it is imported."""

import re
import runpy
import shutil
import sys
import zipfile

import pytest
import torch

from tests.support import ROOT, run_python


@pytest.fixture
def build(monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    functions = runpy.run_path(str(ROOT / "setup.py"))
    monkeypatch.setattr("sys.path", [])  # hides NVIDIA's wheels, if they are installed
    return functions


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def toolkit(home, release):
    script(home / "bin/nvcc", f"echo 'release {release}, V'; echo '#$ TOP={home}/bin/..' >&2")
    return home


def test_a_wrapper_on_path_leads_to_the_real_toolkit(build, tmp_path, monkeypatch):
    home = toolkit(tmp_path / "cuda", "13.0")
    script(tmp_path / "local/bin/nvcc", f'exec {home}/bin/nvcc "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "local/bin"))
    assert build["require_toolkit"]("13.0") == home


def test_the_compiler_in_nvidias_wheels_is_found(build, tmp_path, monkeypatch):
    home = toolkit(tmp_path / "nvidia/cu13", "13.0")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert build["require_toolkit"]("13.0") == home


@pytest.mark.skipif(sys.platform != "linux", reason="the extension is built on Linux alone")
def test_without_nvcc_the_build_asks_for_the_wheels(build, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    requirements = build["extension_options"]()["setup_requires"]
    assert {"nvidia-cuda-nvcc==13.0.*", "nvidia-nvvm==13.0.*"} <= set(requirements)


def test_another_major_version_stops_with_the_fix(build, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path, "12.8")))
    with pytest.raises(
        SystemExit, match=r"CUDA 12\.8, but .* CUDA 13\.0\. Run: pip install 'nvidia-"
    ):
        build["require_toolkit"]("13.0")


def test_a_toolkit_that_is_too_old_stops_with_the_fix(build, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path, "12.4")))
    with pytest.raises(SystemExit, match=r"CUDA 12\.4, but xops needs 12\.5 or later\. Install"):
        build["require_toolkit"]("12.6")
    toolkit(tmp_path, "12.10")
    assert build["require_toolkit"]("12.6") == tmp_path


def test_a_torch_without_cuda_builds_no_extension(build, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    assert build["extension_options"]() == {}


@pytest.mark.parametrize(("cores", "gigabytes", "jobs"), [(64, 8, 4), (2, 64, 2), (8, 1, 1)])
def test_the_job_count_follows_memory(build, cores, gigabytes, jobs):
    assert build["job_count"](cores, gigabytes << 30) == jobs


@pytest.mark.parametrize(
    ("named", "machine_code", "ptx"),
    [
        ("", [80, 90, 100, 120], [90]),
        ("8.0", [80], []),
        ("7.5 8.6;9.0a", [86, 90], []),
        ("8.0+PTX", [80], [90]),
        ("Hopper", [90], [90]),
    ],
)
def test_the_targets_follow_torch_cuda_arch_list(build, monkeypatch, named, machine_code, ptx):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", named)
    assert build["choose_targets"]("13.0") == (machine_code, ptx)


def test_a_list_of_old_gpus_stops_with_the_fix(build, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    with pytest.raises(SystemExit, match=r"is 7\.5, but the kernels need 8\.0 or later"):
        build["choose_targets"]("13.0")


WITHOUT_EXTENSION = "import sys; sys.modules['xops._C'] = None\n"
USE = """
import torch, xops
x = torch.ones(2, 4, device="{device}")
for _ in range(2):
    assert torch.allclose(xops.swiglu(x, x, x, x.T), 8 * torch.nn.functional.silu(4 * x))
"""


@pytest.mark.slow
@pytest.mark.parametrize("prelude", ["", WITHOUT_EXTENSION], ids=["built", "not built"])
def test_import_and_cpu_use_are_silent_and_start_no_cuda(prelude):
    code = prelude + USE.format(device="cpu") + "assert not torch.cuda.is_initialized()"
    result = run_python("-c", code)
    assert result.stdout + result.stderr == ""


@pytest.mark.slow
@pytest.mark.gpu
def test_without_the_extension_the_first_cuda_call_warns_once():
    result = run_python(
        "-W", "always::RuntimeWarning", "-c", WITHOUT_EXTENSION + USE.format(device="cuda")
    )
    assert len(re.findall("extension was not built.*pip install", result.stderr)) == 1


@pytest.mark.slow
@pytest.mark.gpu
def test_fork_after_import():
    fork = "import os, sys, xops\nif os.fork(): sys.exit(os.wait()[1] != 0)\n"
    assert run_python("-c", fork + USE.format(device="cuda") + "print('ran')").stdout == "ran\n"


@pytest.mark.slow
def test_python_dash_m():
    report = run_python("-m", "xops").stdout
    assert "agree with float64" in report
    assert ("reference tier" in report) != torch.cuda.is_available()


# Each writes the toolkit's release where the compiler's output would go.
FAKE_COMPILER = """case "$*" in
  *--version*) echo 'release {release}, V'; exit;;
  *-dump*|-v) exec g++ "$@";;
esac
while [ $# -gt 1 ]; do [ "$1" = -o ] && echo {release} > "$2"; shift; done"""
BUILD = """
import os, runpy, shutil, sys, torch
from torch.utils import cpp_extension
torch.version.cuda = {cuda!r}
cpp_extension.is_ninja_available = lambda: False
os.chdir({folder!r})
sys.argv = ["setup.py", "-q", "bdist_wheel"]
runpy.run_path("setup.py", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the extension is built on Linux alone")
def test_a_build_never_packs_the_library_of_an_earlier_one(tmp_path, monkeypatch):
    checkout = tmp_path / "checkout"
    for name in ("csrc", "xops", "third_party"):
        shutil.copytree(
            ROOT / name, checkout / name, ignore=shutil.ignore_patterns("*.so", "cutlass")
        )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    (checkout / "third_party/cutlass/include").mkdir(parents=True)
    (checkout / "pybind11.py").touch()
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, str(tmp_path / "cuda/bin/g++"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("TORCH_DONT_CHECK_COMPILER_ABI", "1")

    for cuda, release in [("13.0", "13.0"), ("12.8", "12.8"), ("12.8", "12.9"), (None, None)]:
        for name in ("nvcc", "g++"):
            script(tmp_path / "cuda/bin" / name, FAKE_COMPILER.format(release=release))
        shutil.rmtree(checkout / "dist", ignore_errors=True)
        run_python("-c", BUILD.format(cuda=cuda, folder=str(checkout)))
        with zipfile.ZipFile(*checkout.glob("dist/*.whl")) as wheel:
            libraries = [wheel.read(name) for name in wheel.namelist() if name.endswith(".so")]
        assert libraries == ([f"{release}\n".encode()] if release else [])
