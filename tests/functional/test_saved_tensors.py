"""What the gated MLP keeps for its backward."""

import functools

import pytest
import torch

import xops
from tests.inputs import NAMES, mlp_inputs
from tests.support import assert_same_bits, step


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


def test_a_weight_modified_before_the_backward_is_an_error(device):
    inputs = mlp_inputs(device)
    y = xops.swiglu(*inputs.values())
    inputs["w3"].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_odd_width_survives_being_offloaded(device):
    """The copy that comes back has none of the padding that the forward left."""
    inputs = mlp_inputs(device, t=300, h=141)
    with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
        actual = step(xops.swiglu, inputs)
    assert_same_bits(actual, step(xops.swiglu, inputs))
