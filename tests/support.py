"""Ways to run, watch and check a function."""

import collections
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import xops
from tests.inputs import loss_inputs, mlp_inputs
from tests.references import both_losses, eager_swiglu
from xops.testing import assert_matches, limit_tier

ROOT = Path(__file__).parent.parent


def check_loss(device, dtype=torch.bfloat16, options=(), autocast=None, draws=8, **sizes):
    """A reduced loss is one element, so it takes several draws."""
    inputs = [loss_inputs(device, dtype, **sizes) for _ in range(draws)]
    assert_matches(*both_losses(**dict(options)), *inputs, autocast=autocast)


def empty_case(*values):
    """Parameters of a test whose tensors have no elements, so that no kernel runs."""
    return pytest.param(*values, marks=pytest.mark.no_kernel)


def draws_for(*widths):
    """How many draws give the accuracy rule enough elements, when these are the sizes."""
    return -(-48 // max(1, min(widths)))


def check_mlp(device, dtype=torch.bfloat16, function=xops.swiglu, autocast=None, **options):
    inputs = mlp_inputs(device, dtype, **options)
    more = draws_for(inputs["x"].shape[-1], *inputs["w3"].shape) - 1
    draws = [inputs, *(mlp_inputs(device, dtype, **options) for _ in range(more))]
    assert_matches(function, eager_swiglu, *draws, autocast=autocast)


def trained(inputs):
    return [value for value in inputs.values() if value is not None and value.requires_grad]


def step(function, inputs, dy=None):
    """The output and the gradients."""
    y = function(*inputs.values())
    dy = y.detach().cos() if dy is None else dy
    return [y.detach(), *torch.autograd.grad(y, trained(inputs), dy)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def kernel_names(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def ops_run(run, counts=None):
    """How often each op ran; with `counts`, only those whose one result that accepts."""
    counter = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if counts is None or (isinstance(result, torch.Tensor) and counts(result)):
                counter[str(op.overloadpacket)] += 1
            return result

    with Counting():
        run()
    return counter


@contextlib.contextmanager
def on_tier(name):
    """Keeps to this GPU tier, and asserts that some op did run there."""
    tier = xops._C.Tier.__members__[name]
    before = xops._C.calls_on(tier)
    with limit_tier(name):
        yield
    assert xops._C.calls_on(tier) > before, f"no op ran on the {name} tier."


@contextlib.contextmanager
def constrained(kind, **constraints):
    xops._C.constrain(kind, **constraints)
    try:
        yield
    finally:
        xops._C.constrain(kind)


def run_python(*args, status=0):
    """In the checkout, with its xops."""
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [sys.executable, *args],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def torchrun(processes, *args):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(processes)]
    return run_python("-m", "torch.distributed.run", *options, *args)
