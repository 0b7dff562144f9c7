"""Streams, CUDA graphs, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xops
from tests.calls import CALLS
from tests.inputs import mlp_inputs
from tests.support import assert_same_bits, step
from xops.testing import assert_matches

pytestmark = pytest.mark.usefixtures("_gpu_tiers")


def refill(tensors, values):
    for name, value in tensors.items():
        if value is not None:
            value.detach().copy_(values[name].detach())


@pytest.mark.parametrize("name", CALLS)
def test_a_side_stream_waits_for_its_own_work(name):
    function, _, make = CALLS[name]
    inputs, late = (make("cuda", torch.bfloat16, t=72) for _ in range(2))
    expected = step(function, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        refill(late, inputs)
        actual = step(function, late)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", CALLS)
def test_replay_of_a_captured_step(name):
    function, _, make = CALLS[name]
    static = make("cuda", torch.bfloat16, t=1500)
    step(function, make("cuda", torch.bfloat16, t=1500))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(function, static)
    for _ in range(3):
        fresh = make("cuda", torch.bfloat16, t=1500)
        refill(static, fresh)
        graph.replay()
        assert_same_bits(results, step(function, fresh))


@pytest.mark.parametrize("t", [8, 300])
def test_each_call_sees_what_the_one_before_wrote(t):
    """Launches overlap, so results are fed on as the next call's input and as its weights."""
    x, w1, w2, w3 = list(mlp_inputs("cuda", t=t, d=256, h=256, trained=()).values())[:4]

    def chain(between):
        def mlp(*args):
            between()
            return xops.swiglu(*args)

        outputs = []
        for scale in range(1, 7):
            w = mlp(w2 * scale, w1, w2, w3)
            outputs.append(mlp(mlp(x, w, w1, w), w1, w2, w3, w[0], w[1]))
            w = mlp(w3 * scale, w1, w2, w3)
            outputs.append(mlp(x, w1, w2, w, None, None, w[0]))
        return torch.stack(outputs)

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
@pytest.mark.parametrize("name", CALLS)
def test_tensors_on_another_gpu(name):
    function, eager, make = CALLS[name]
    assert_matches(function, eager, *(make("cuda:1", torch.bfloat16, t=72) for _ in range(8)))
    assert torch.cuda.current_device() == 0
