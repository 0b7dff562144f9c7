"""GeGLU shares everything but the activation's arithmetic with SwiGLU."""

import functools

import pytest
import torch
import torch.nn.functional as F

import xops
from tests.inputs import mlp_inputs, tensor
from tests.references import eager_silu_mul, eager_swiglu
from xops.testing import assert_matches


@pytest.fixture(params=["none", "tanh"])
def approximate(request):
    return request.param


def pair(function, eager, approximate, **options):
    act = functools.partial(F.gelu, approximate=approximate)
    return functools.partial(function, approximate=approximate, **options), functools.partial(
        eager, act=act
    )


@pytest.mark.parametrize("recompute", [False, True])
def test_geglu(device, dtype, approximate, recompute):
    functions = pair(xops.geglu, eager_swiglu, approximate, recompute=recompute)
    assert_matches(*functions, mlp_inputs(device, dtype, t=200, d=96, h=341))


@pytest.mark.parametrize("scale", [0.01, 1.0, 4.0, 100.0])
def test_gelu_mul(device, dtype, approximate, scale):
    functions = pair(xops.gelu_mul, eager_silu_mul, approximate)
    gate, up = (tensor((64, 342), device, dtype, scale=s) for s in (scale, 1.0))
    assert_matches(*functions, {"gate": gate, "up": up})
    assert_matches(*functions, {"gate": gate})


def test_the_two_forms_are_told_apart(device, approximate):
    """They differ most, relative to their values, far into the negative side."""
    gate = torch.linspace(-4, -2.5, 256, device=device).half().requires_grad_()
    inputs = {"gate": gate, "up": torch.full_like(gate, 64.0)}
    assert_matches(*pair(xops.gelu_mul, eager_silu_mul, approximate), inputs)


def test_gradcheck(approximate):
    function, _ = pair(xops.geglu, eager_swiglu, approximate)
    inputs = mlp_inputs("cpu", torch.float64, t=3, d=4, h=5, o=2)
    assert torch.autograd.gradcheck(function, tuple(inputs.values()))


def test_an_unknown_approximation():
    with pytest.raises(ValueError, match="approximate is 'fast', expected"):
        xops.gelu_mul(tensor((4, 8), "cpu"), approximate="fast")
