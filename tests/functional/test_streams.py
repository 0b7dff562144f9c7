"""Streams, CUDA graphs, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xops
from tests.support import assert_same_bits, check_mlp, mlp_inputs, step
from xops.testing import limit_tier

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, params=["hopper", "portable"])
def _tier(request):
    with limit_tier(request.param):
        yield


def test_a_side_stream_waits_for_its_own_work():
    inputs = mlp_inputs("cuda")
    expected = step(xops.swiglu, inputs)
    late = {name: torch.zeros_like(value, requires_grad=True) for name, value in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for name, value in late.items():
            value.detach().copy_(inputs[name].detach())
        actual = step(xops.swiglu, late)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_replay_of_a_captured_step(recompute):
    def function(*args):
        return xops.swiglu(*args, recompute=recompute)

    static = mlp_inputs("cuda", t=1500, h=141)
    step(function, mlp_inputs("cuda", t=1500, h=141))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(function, static)
    for _ in range(3):
        fresh = mlp_inputs("cuda", t=1500, h=141)
        for name, value in static.items():
            value.detach().copy_(fresh[name].detach())
        graph.replay()
        assert_same_bits(results, step(function, fresh))


@pytest.mark.parametrize("t", [8, 300])
def test_each_call_sees_what_the_one_before_wrote(t):
    """Launches overlap, so results are fed on as the next call's input and as its weights."""
    x, w1, w2, w3 = list(mlp_inputs("cuda", t=t, d=256, h=256, trained=()).values())[:4]

    def chain(between):
        y, w = x, w1
        for _ in range(6):
            w = xops.swiglu(w2 * 16, w1, w, w3) / 4
            between()
            w = xops.swiglu(w, w1, w2, w3, w1[0] * 16, w2[0] * 16)
            between()
            y = xops.swiglu(xops.swiglu(x, w, w, w), w1, w2, w3) + y
        return y

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    torch.cuda._sleep(20_000_000)
    assert_same_bits(chain(lambda: None), expected)


def test_new_threads():
    inputs = mlp_inputs("cuda")
    expected = step(xops.swiglu, inputs)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: step(xops.swiglu, inputs), range(16)):
            assert_same_bits(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    check_mlp("cuda:1")
    assert torch.cuda.current_device() == 0
