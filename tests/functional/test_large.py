"""Real sizes: many tiles for each block, chunks, peak memory and 64-bit offsets."""

import contextlib
import functools
import itertools

import psutil
import pytest
import torch

import xops
from tests.experts import PLAIN, check_experts_in_kernels
from tests.inputs import NAMES, loss_inputs, mlp_inputs, norm_inputs, pack, tensor
from tests.lora import Adapted
from tests.references import (
    both_losses,
    eager_norm,
    eager_packed,
    eager_rope,
    eager_silu_mul,
    eager_swiglu,
)
from tests.support import check_loss, check_mlp, step
from xops.testing import assert_accurate, assert_matches

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
recomputing = functools.partial(xops.swiglu, recompute=True)


@pytest.fixture(autouse=True)
def _give_memory_back():
    yield
    torch.cuda.empty_cache()


def needs_gigabytes(count):
    if torch.cuda.get_device_properties().total_memory < count << 30:
        pytest.skip(f"needs {count} GiB of GPU memory")


def peak_bytes(function, inputs, dy=None):
    dy = torch.randn_like(inputs["x"]) if dy is None else dy
    step(function, inputs, dy)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step(function, inputs, dy)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize(
    ("t", "d", "h"), [(4728, 1536, 4096), (1370, 1024, 2730), (16, 2048, 8192), (70000, 128, 256)]
)
@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_model_shapes(t, d, h, autocast):
    check_mlp(
        "cuda", torch.float32 if autocast else torch.bfloat16, autocast=autocast, t=t, d=d, h=h
    )


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize("trained", [NAMES, ("x", "b2"), ("w1",), ("w3",), ("b1",)], ids="-".join)
@pytest.mark.parametrize(("autocast", "offload"), [(None, False), (torch.float16, True)])
def test_an_odd_width_that_the_portable_tier_widens(trained, autocast, offload):
    inputs = mlp_inputs("cuda", t=1370, d=1024, h=2730, trained=trained)
    with torch.autograd.graph.save_on_cpu() if offload else contextlib.nullcontext():
        assert_matches(xops.swiglu, eager_swiglu, inputs, autocast=autocast)
        assert_matches(xops.swiglu_packed, eager_packed, pack(inputs), autocast=autocast)


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize(("d", "h"), [(64, 4096), (77, 4099), (1024, 4096)])
@pytest.mark.parametrize("trained", [NAMES, ("w3",)], ids=["all", "w3"])
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16)],
    ids=["bf16", "fp16", "autocast"],
)
def test_recompute_in_chunks(dtype, autocast, d, h, trained):
    check_mlp("cuda", dtype, recomputing, autocast, t=25000, d=d, h=h, trained=trained)


@pytest.mark.usefixtures("_gpu_tiers")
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
    actual = step(function, inputs, dy.expand(len(inputs[name]), *dy.shape))
    tail = last_rows(inputs, name)
    exact = {key: value.double() for key, value in tail.items()}
    others = (step(eager, values, dy.expand(64, *dy.shape)) for values in (tail, exact))
    for label, whole, *rest in zip(("y", f"d{name}"), actual, *others, strict=False):
        assert_accurate(label, whole[-64:], *rest)


def last_rows(inputs, name):
    return inputs | {name: inputs[name][-64:]}


@pytest.mark.usefixtures("_gpu_tiers")
def test_swiglu_past_two_billion_elements():
    needs_gigabytes(40)
    assert_last_rows(xops.swiglu, eager_swiglu, mlp_inputs("cuda", t=80000, h=36864), "x")


@pytest.mark.usefixtures("_gpu_tiers")
def test_lora_past_two_billion_elements():
    needs_gigabytes(40)
    case = Adapted("swiglu")
    assert_last_rows(case.call, case.eager, case.inputs("cuda", t=80000, h=36864), "x")


def test_silu_mul_past_two_billion_elements():
    needs_gigabytes(48)
    gate = torch.randn(80000, 2 * 36864, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    assert_last_rows(xops.silu_mul, eager_silu_mul, {"gate": gate}, "gate")


def test_rms_norm_past_two_billion_elements():
    needs_gigabytes(48)
    inputs = norm_inputs("cuda", torch.bfloat16, (1, 4096), trained=())
    inputs["x"] = torch.randn(1_000_000, 4096, device="cuda", dtype=torch.bfloat16).requires_grad_()
    assert_last_rows(xops.rms_norm, eager_norm, inputs, "x")


def test_rope_past_two_billion_elements():
    needs_gigabytes(40)
    cos, sin = torch.randn(2, 1, 16, 128, device="cuda", dtype=torch.bfloat16)

    def on_rows(f):
        def call(x):
            q = x.view(-1, 2, 16, 128)
            return f(q, q[:, :0].detach(), cos, sin)[0].view_as(x)

        return call

    x = torch.randn(600_000, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    assert_last_rows(on_rows(xops.rope), on_rows(eager_rope), {"x": x}, "x")


@pytest.mark.usefixtures("_gpu_tiers")
def test_loss_past_two_billion_elements():
    needs_gigabytes(40)
    weight = tensor((64, 4096), "cuda", scale=0.03, grad=False)

    def on_rows(f):
        return lambda x: f(x, weight.to(x.dtype), None, x.new_ones(len(x), dtype=torch.int64))

    x = torch.randn(600_000, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    assert_last_rows(*map(on_rows, both_losses(reduction="none")), {"x": x}, "x")


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize(("d", "v"), [(576, 49159), (768, 50257)])
@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_a_real_vocabulary(d, v, autocast, monkeypatch):
    monkeypatch.setattr("xops.functional.cross_entropy.WORKSPACE_BYTES", 32 << 20)
    dtype = torch.float32 if autocast else torch.bfloat16
    check_loss("cuda", dtype, autocast=autocast, draws=3, t=700, d=d, v=v)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("t", "d", "v", "copies"),
    [
        (8192, 4096, 128256, 0),
        (8192, 896, 151936, 0),
        (8192, 2048, 49159, 0),
        (81920, 576, 49152, 1),
    ],
)
def test_the_loss_stays_within_a_gibibyte(t, d, v, copies):
    inputs = loss_inputs("cuda", t=t, d=d, v=v, bias=None)
    peak = peak_bytes(both_losses()[0], inputs, torch.ones((), device="cuda"))
    assert peak - 2 * (t * d + v * d) <= (1 << 30) + copies * 4 * v * d


@pytest.mark.usefixtures("_gpu_tiers")
def test_many_losses_of_few_tokens_peak_below_eager():
    inputs = loss_inputs("cuda", t=(16, 128), d=2048, v=128256, bias=None)

    def peak(f):
        def total(x, weight, bias, target):
            return sum(f(x[i], weight, bias, target[i]) for i in range(16))

        return peak_bytes(total, inputs, torch.ones((), device="cuda"))

    fused, eager = map(peak, both_losses())
    assert fused <= eager


@pytest.mark.usefixtures("_gpu_tiers")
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


@pytest.mark.hopper
def test_the_peak_of_a_step_of_experts():
    """It holds no whole sorted copy of x beside the weights' gradients."""
    t, d, h, k = 4096, 4096, 256, 8
    inputs = PLAIN.inputs("cuda", t=t, d=d, h=h, count=128, k=k, biases=())
    gradients = sum(
        value.nbytes for value in inputs.values() if value is not None and value.requires_grad
    )
    gate_up, y, sorted_x = 4 * t * k * h, 2 * t * d, 2 * t * k * d
    assert peak_bytes(xops.moe_swiglu, inputs) <= gradients + gate_up + y + sorted_x // 2


@pytest.mark.hopper
def test_experts_with_many_tokens():
    """The sort has several rounds, inference chunks, and the weight's gradient pieces of x."""
    needs_gigabytes(30)
    # A narrower H or O would take several draws, and each costs some 17 GiB to judge.
    sizes = {"t": 150_001, "d": 2056, "h": 48, "o": 48, "count": 3, "biases": ()}
    check_experts_in_kernels("cuda", **sizes)
    check_experts_in_kernels("cuda", **sizes, trained=())


@pytest.mark.hopper
def test_the_last_expert_of_over_2_to_the_31_elements():
    needs_gigabytes(30)
    count, d, h = 80, 7168, 2048
    small = PLAIN.inputs("cuda", t=200, d=d, h=h, o=8, count=2, biases=())
    large = small | {"experts": small["experts"] + count - 2}
    for name in ("w12", "w3"):
        large[name] = small[name].new_zeros(count, *small[name].shape[1:])
        large[name][-2:] = small[name].detach()
        large[name].requires_grad_()
    assert large["w12"].numel() > 1 << 31
    dy = torch.randn(200, 8, device="cuda", dtype=torch.bfloat16)
    wide = {
        n: v.detach().double().requires_grad_() if v is not None and v.requires_grad else v
        for n, v in small.items()
    }
    runs = (
        step(PLAIN.fused, large, dy),
        step(PLAIN.eager, small, dy),
        step(PLAIN.eager, wide, dy.double()),
    )
    for name, actual, eager, exact in zip(
        ("y", "dx", "dw12", "dw3", "dscores"), *runs, strict=True
    ):
        assert_accurate(name, actual[-len(eager) :], eager, exact)
    with torch.no_grad():
        one = large | {name: large[name][:1] for name in ("x", "experts", "scores")}
        assert_accurate("one token", PLAIN.fused(*one.values()), runs[1][0][:1], runs[2][0][:1])
