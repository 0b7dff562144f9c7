"""PyTorch's global settings, allocators and contexts, and other kinds of device."""

import contextlib
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import xops
from tests.calls import CALLS
from tests.support import assert_same_bits, run_python
from xops.testing import assert_matches


@contextlib.contextmanager
def changed(setter, value, before):
    setter(value)
    try:
        yield
    finally:
        setter(before)


def matmul_flag(name, value):
    flags = torch.backends.cuda.matmul
    return changed(lambda new: setattr(flags, name, new), value, getattr(flags, name))


SETTINGS = {
    "fp16 accumulation": lambda: matmul_flag("allow_fp16_accumulation", True),
    "no reduced sums": lambda: matmul_flag("allow_fp16_reduced_precision_reduction", False),
    "tf32": lambda: matmul_flag("allow_tf32", True),
    "cublaslt": lambda: changed(torch.backends.cuda.preferred_blas_library, "cublaslt", "default"),
    "deterministic": lambda: changed(torch.use_deterministic_algorithms, True, False),
    "default dtype": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("autocast", [None, torch.float16], ids=["fp16", "autocast"])
def test_a_global_setting(device, name, setting, autocast):
    if device == "cpu" and not setting.startswith(("de", "fp16")):
        pytest.skip("the setting is for CUDA")
    function, eager, make = CALLS[name]
    has_products = not any(part in name for part in ("norm", "rope", "mul"))
    dtype = torch.float32 if autocast and has_products else torch.float16
    draws = [make(device, dtype, t=72) for _ in range(8)]
    with SETTINGS[setting]():
        assert_matches(function, eager, *draws, autocast=autocast)


@pytest.mark.gpu
@pytest.mark.slow
def test_graph_capture_with_cudas_own_allocator(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    test = "tests/functional/test_streams.py::test_replay_of_a_captured_step"
    assert " passed" in run_python("-m", "pytest", "-q", test).stdout


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize("name", CALLS)
def test_the_callers_context_stays_current(name):
    function, _, make = CALLS[name]
    inputs, late = (make("cuda", torch.bfloat16, t=72) for _ in range(2))
    with torch.no_grad():
        expected = function(*inputs.values())
        torch.cuda.synchronize()
        context = torch.cuda.GreenContext.create(num_sms=32, device_id=0)
        context.set_context()
        try:
            torch.cuda._sleep(20_000_000)
            torch._foreach_copy_(list(late.values()), list(inputs.values()))
            actual = function(*late.values())
            torch.cuda.synchronize()
        finally:
            context.pop_context()
    assert_same_bits(actual, expected)


def test_autocast_on_a_device_that_pytorchs_quick_test_omits():
    with FakeTensorMode(), mock.patch("torch.mps.is_available", return_value=True, create=True):
        x = torch.empty(4, 4, device="mps")
        with torch.autocast("mps", torch.float16):
            assert xops.swiglu(x, x, x, x).dtype == torch.float16
