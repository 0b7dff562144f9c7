"""Real sizes: many tiles for each block, chunks, peak memory and 64-bit offsets."""

import contextlib
import functools
import itertools

import psutil
import pytest
import torch

import xops
from tests.support import (
    NAMES,
    check_mlp,
    eager_packed,
    eager_silu_mul,
    eager_swiglu,
    mlp_inputs,
    pack,
    run_python,
    step,
)
from xops.testing import assert_accurate, assert_matches, limit_tier

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
recomputing = functools.partial(xops.swiglu, recompute=True)


@pytest.fixture(params=["hopper", "portable"])
def _tier(request):
    with limit_tier(request.param):
        yield
    torch.cuda.empty_cache()


def needs_gigabytes(count):
    if torch.cuda.get_device_properties().total_memory < count << 30:
        pytest.skip(f"needs {count} GiB of GPU memory")


def peak_bytes(function, inputs):
    dy = torch.randn_like(inputs["x"])
    step(function, inputs, dy)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step(function, inputs, dy)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.usefixtures("_tier")
@pytest.mark.parametrize(
    ("t", "d", "h"), [(4728, 1536, 4096), (1370, 1024, 2730), (16, 2048, 8192), (70000, 128, 256)]
)
@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_model_shapes(t, d, h, autocast):
    check_mlp(
        "cuda", torch.float32 if autocast else torch.bfloat16, autocast=autocast, t=t, d=d, h=h
    )


@pytest.mark.usefixtures("_tier")
@pytest.mark.parametrize("trained", [NAMES, ("x", "b2"), ("w1",), ("w3",), ("b1",)], ids="-".join)
@pytest.mark.parametrize(("autocast", "offload"), [(None, False), (torch.float16, True)])
def test_an_odd_width_that_the_portable_tier_widens(trained, autocast, offload):
    inputs = mlp_inputs("cuda", t=1370, d=1024, h=2730, trained=trained)
    with torch.autograd.graph.save_on_cpu() if offload else contextlib.nullcontext():
        assert_matches(xops.swiglu, eager_swiglu, inputs, autocast=autocast)
        assert_matches(xops.swiglu_packed, eager_packed, pack(inputs), autocast=autocast)


@pytest.mark.usefixtures("_tier")
@pytest.mark.parametrize(("d", "h"), [(64, 4096), (77, 4099), (1024, 4096)])
@pytest.mark.parametrize("trained", [NAMES, ("w3",)], ids=["all", "w3"])
def test_recompute_in_chunks(dtype, d, h, trained):
    autocast = torch.bfloat16 if dtype == torch.float32 else None
    check_mlp("cuda", dtype, recomputing, autocast, t=25000, d=d, h=h, trained=trained)


@pytest.mark.usefixtures("_tier")
def test_recompute_needs_no_more_memory_for_more_tokens():
    def temporary(t):
        inputs = mlp_inputs("cuda", t=t, d=256, h=4096)
        return peak_bytes(recomputing, inputs) - 2 * inputs["x"].nbytes  # less y and dx

    assert temporary(32 * 8192) <= temporary(4 * 8192) + (1 << 20)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("t", "d", "h"), [(8192, 4096, 14336), (4096, 2048, 8192), (9456, 1536, 4096)]
)
def test_peak_memory(t, d, h):
    peak = peak_bytes(xops.swiglu, mlp_inputs("cuda", t=t, d=d, h=h, biases=()))
    assert peak <= 2 * (4 * t * h + t * d + d * h)


def assert_last_rows(function, eager, inputs, name):
    """Output and gradient of the last rows, which depend on no others."""
    dy = torch.randn(eager(*last_rows(inputs, name).values()).shape[1:], device="cuda").bfloat16()
    actual = step(function, inputs, dy.expand(len(inputs[name]), -1))
    tail = last_rows(inputs, name)
    exact = {key: value.double() for key, value in tail.items()}
    others = (step(eager, values, dy.expand(64, -1)) for values in (tail, exact))
    for label, whole, *rest in zip(("y", f"d{name}"), actual, *others, strict=False):
        assert_accurate(label, whole[-64:], *rest)


def last_rows(inputs, name):
    return inputs | {name: inputs[name][-64:]}


@pytest.mark.usefixtures("_tier")
def test_swiglu_past_two_billion_elements():
    needs_gigabytes(40)
    assert_last_rows(xops.swiglu, eager_swiglu, mlp_inputs("cuda", t=80000, h=36864), "x")


def test_silu_mul_past_two_billion_elements():
    needs_gigabytes(48)
    gate = torch.randn(80000, 2 * 36864, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    assert_last_rows(xops.silu_mul, eager_silu_mul, {"gate": gate}, "gate")


def test_soak():
    needs_gigabytes(16)
    assert "40 cases, 0 mismatches" in run_python("-m", "tests.soak", "--cases", "40").stdout


@pytest.mark.usefixtures("_tier")
def test_calls_leak_no_host_memory():
    inputs = mlp_inputs("cuda", torch.float32, h=141)

    def resident_after(steps):
        with torch.autocast("cuda"):
            for _ in range(steps):
                step(xops.swiglu, inputs)
        return psutil.Process().memory_info().rss

    # The heap grows now and then without a leak; with one, it grows in every window.
    sizes = [resident_after(4000) for _ in range(4)]
    assert min(after - before for before, after in itertools.pairwise(sizes)) < 4000 * 16
