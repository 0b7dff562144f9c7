"""What every function does with incoming gradients, retained graphs and checkpointing."""

import functools

import pytest
import torch
from torch.utils import checkpoint

from tests.calls import CALLS
from tests.inputs import tensor
from tests.support import assert_same_bits, step, trained
from xops.testing import assert_matches


@pytest.fixture(params=CALLS)
def call(request, device):
    function, _, make = CALLS[request.param]
    return function, make(device, torch.bfloat16, t=72)


@pytest.mark.parametrize("layout", ["transposed", "offset", "stepped", "stride 0"])
@pytest.mark.parametrize("name", CALLS)
def test_gradient_layouts(device, name, layout):
    def relay(dy):
        if layout == "stride 0" or dy.dim() == 0:
            return dy.flatten()[0].expand_as(dy)
        return tensor(dy.shape, device, dy.dtype, layout, grad=False).copy_(dy)

    def relaying(function):
        def call(*args):
            y = function(*args)
            y.register_hook(relay)
            return y

        return call

    *functions, make = CALLS[name]
    draws = (make(device, torch.bfloat16, t=72) for _ in range(8))
    assert_matches(*map(relaying, functions), *draws)


def test_retained_graph(call):
    function, inputs = call
    y = function(*inputs.values())
    dy = torch.randn_like(y)
    first = torch.autograd.grad(y, trained(inputs), dy, retain_graph=True)
    copies = [grad.clone() for grad in first]
    assert_same_bits(torch.autograd.grad(y, trained(inputs), dy, retain_graph=True), copies)
    assert_same_bits(torch.autograd.grad(y, trained(inputs), dy), copies)
    assert_same_bits(first, copies)


def test_what_the_caller_can_reach_stays_untouched(call):
    function, inputs = call
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = function(*inputs.values())
    dy = torch.randn_like(y)
    reachable = [*(value for value in inputs.values() if value is not None), *kept, y, dy]
    before = [value.clone() for value in reachable]
    (y + y.detach().requires_grad_()).backward(dy)  # the residual shares the gradient
    assert_same_bits(reachable, before)


def test_the_output_can_be_modified_in_place(call):
    function, inputs = call
    actual = step(lambda *args: function(*args).mul_(2), inputs)
    assert_same_bits(actual, step(lambda *args: function(*args) * 2, inputs))


def selective(function, *args):
    def policy(_, op, *__, **___):
        return op.namespace == "xops"

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    return checkpoint.checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


def offloaded(function, *args):
    with torch.autograd.graph.save_on_cpu(pin_memory=args[0].is_cuda):
        return function(*args)


@pytest.mark.parametrize(
    "wrapper",
    [
        functools.partial(checkpoint.checkpoint, use_reentrant=True),
        functools.partial(checkpoint.checkpoint, use_reentrant=False),
        selective,
        offloaded,
    ],
    ids=["reentrant", "non-reentrant", "selective", "offloaded"],
)
@pytest.mark.parametrize("frozen", [False, True], ids=["all", "frozen x"])
def test_checkpointing(call, wrapper, frozen):
    function, inputs = call
    if frozen and len(inputs) > 1:
        next(iter(inputs.values())).requires_grad_(False)
    y, *expected = step(function, inputs)
    wrapper(function, *inputs.values()).backward(y.cos())
    assert_same_bits([value.grad for value in trained(inputs)], expected)
