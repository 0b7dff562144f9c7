"""A call that runs out of memory says so, leaks nothing, and leaves no wrong state behind."""

import contextlib
import gc
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import xops
from tests.calls import CALLS
from tests.inputs import mlp_inputs
from tests.support import assert_same_bits, step, trained


class FailingAfterEachOp(TorchDispatchMode):
    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "xops":
            raise torch.OutOfMemoryError("after the op's work")
        return result


def assert_right_or_refused(y, inputs, expected, may_refuse):
    try:
        actual = torch.autograd.grad(y, trained(inputs), y.detach().cos())
    except RuntimeError as error:
        if may_refuse and "xops overwrote" in str(error):
            return
        raise
    assert_same_bits(list(actual), expected)


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"operand_sum"}))
@pytest.mark.parametrize("retain", [False, True])
def test_a_second_backward_after_a_failed_one(device, name, retain):
    function, _, make = CALLS[name]
    inputs = make(device, torch.bfloat16, t=72)
    y = function(*inputs.values())
    with pytest.raises(torch.OutOfMemoryError), FailingAfterEachOp():
        torch.autograd.grad(y, trained(inputs), y.detach().cos(), retain_graph=retain)
    assert_right_or_refused(y, inputs, step(function, inputs)[1:], may_refuse=not retain)


@contextlib.contextmanager
def room_for(size):
    def allow(more):
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / total)

    torch.cuda.empty_cache()
    fillers = []  # for the gaps in the allocator's blocks
    try:
        allow(0)
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                fillers.append(torch.empty(4 << 20, dtype=torch.uint8, device="cuda"))
        allow(size)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def allocated():
    """Autograd's thread lets go of a failed backward, and its exception, before its next one."""
    torch.ones((), device="cuda", requires_grad=True).cos().backward()
    return torch.cuda.memory_stats()["allocated_bytes.large_pool.current"]


@pytest.mark.usefixtures("_gpu_tiers")
def test_a_backward_that_runs_out_of_memory_at_any_point():
    inputs = mlp_inputs("cuda", t=2048, d=2048, h=5632)
    expected = step(xops.swiglu, inputs)[1:]
    for megabytes in itertools.count(0, 10):
        y = xops.swiglu(*inputs.values())
        dy = y.detach().cos()
        try:
            with room_for(megabytes << 20):
                torch.autograd.grad(y, trained(inputs), dy)
            break
        except torch.OutOfMemoryError:
            pass
        assert_right_or_refused(y, inputs, expected, may_refuse=True)
    assert megabytes > 0


def assert_runs_out_cleanly(function, inputs):
    """With ever more room, each attempt fails with the right type and frees all that it took."""
    step(function, inputs)
    gc.collect()
    before = allocated()
    gc.disable()
    try:
        for attempt in itertools.count():
            with contextlib.suppress(torch.OutOfMemoryError), room_for(attempt**2 << 20):
                step(function, inputs)
                break
            assert allocated() == before
    finally:
        gc.enable()
    assert attempt > 0


@pytest.mark.usefixtures("_gpu_tiers")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("autocast", [False, True])
def test_out_of_memory_at_any_point(name, autocast):
    function, _, make = CALLS[name]
    inputs = make("cuda", torch.bfloat16, t=200_000)
    assert_runs_out_cleanly(torch.autocast("cuda", enabled=autocast)(function), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_out_of_memory_in_plain_pytorch(name):
    function, _, make = CALLS[name]
    assert_runs_out_cleanly(function, make("cuda", torch.float64, t=100_000))


@pytest.mark.gpu
def test_out_of_memory_in_a_compiled_graph():
    torch.compiler.reset()
    compiled = torch.compile(xops.swiglu, backend="aot_eager", fullgraph=True)
    assert_runs_out_cleanly(compiled, mlp_inputs("cuda", t=200_000))
