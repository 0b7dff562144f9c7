"""What a backward keeps, and what it may overwrite."""

import functools

import pytest
import torch
from torch.utils import checkpoint

import xops
from tests.support import NAMES, assert_same_bits, mlp_inputs, step


def saved_sizes(function, inputs):
    """The names of the saved inputs, and the number of other elements that are saved."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(*inputs.values())
    names = {value.data_ptr(): name for name, value in inputs.items()}
    others = sum(value.numel() for value in saved if value.data_ptr() not in names)
    return {names[value.data_ptr()] for value in saved if value.data_ptr() in names}, others


@pytest.mark.parametrize(
    ("trained", "inputs", "planes"),
    [
        (NAMES, {"x", "w1", "w2", "w3"}, 2),
        (("x",), {"w1", "w2", "w3"}, 2),
        (("w1", "w2"), {"x", "w3"}, 2),
        (("b1",), {"w3"}, 2),
        (("w3", "b3"), set(), 1),
        (("b3",), set(), 0),
    ],
)
def test_saves_only_what_is_needed(device, trained, inputs, planes):
    found = saved_sizes(xops.swiglu, mlp_inputs(device, t=72, h=136, trained=trained))
    assert found == (inputs, planes * 72 * 136)


def test_recompute_saves_no_activation(device):
    assert saved_sizes(functools.partial(xops.swiglu, recompute=True), mlp_inputs(device))[1] == 0


def test_retained_graph(device):
    inputs = list(mlp_inputs(device).values())
    y = xops.swiglu(*inputs)
    dy = torch.randn_like(y)
    first = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    assert_same_bits(torch.autograd.grad(y, inputs, dy, retain_graph=True), first)
    assert_same_bits(torch.autograd.grad(y, inputs, dy), first)


@pytest.mark.parametrize("function", [xops.swiglu, lambda x, *_: xops.silu_mul(x, x)])
def test_what_the_caller_can_reach_stays_untouched(device, function):
    inputs = list(mlp_inputs(device).values())
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = function(*inputs)
    dy = torch.randn_like(y)
    reachable = [*inputs, *kept, y, dy]
    before = [value.clone() for value in reachable]
    (y + inputs[0]).backward(dy)  # the residual shares the gradient
    assert_same_bits(reachable, before)


def test_the_output_can_be_modified_in_place(device):
    inputs = mlp_inputs(device, t=(4, 18))
    actual = step(lambda *args: xops.swiglu(*args).mul_(2), inputs)
    assert_same_bits(actual, step(lambda *args: xops.swiglu(*args) * 2, inputs))


def test_a_weight_modified_before_the_backward_is_an_error(device):
    inputs = mlp_inputs(device)
    y = xops.swiglu(*inputs.values())
    inputs["w3"].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def selective(*args):
    kept = [torch.ops.xops.gated_mlp_forward.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
    return checkpoint.checkpoint(xops.swiglu, *args, use_reentrant=False, context_fn=contexts)


def offloaded(*args):
    with torch.autograd.graph.save_on_cpu(pin_memory=args[0].is_cuda):
        return xops.swiglu(*args)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(checkpoint.checkpoint, xops.swiglu, use_reentrant=True),
        functools.partial(checkpoint.checkpoint, xops.swiglu, use_reentrant=False),
        selective,
        offloaded,
    ],
    ids=["reentrant", "non-reentrant", "selective", "offloaded"],
)
@pytest.mark.parametrize("trained", [NAMES, NAMES[1:]], ids=["all", "frozen x"])
def test_checkpointing(device, function, trained):
    inputs = mlp_inputs(device, t=300, h=141, trained=trained)
    y, *expected = step(xops.swiglu, inputs)
    function(*inputs.values()).backward(y.cos())
    assert_same_bits([inputs[name].grad for name in trained], expected)
