"""The comparator has to catch what the other tests rely on it for."""

import pytest
import torch

from tests.inputs import confident_loss_inputs, mlp_inputs, tensor
from tests.references import both_losses, eager_swiglu
from xops.testing import assert_accurate, assert_matches


@pytest.mark.parametrize("wrong", [0.5, torch.nan, torch.inf])
def test_points_at_one_wrong_element(wrong):
    exact = torch.randn(300, 300, dtype=torch.float64)
    actual = exact.bfloat16()
    actual[7, 9] += wrong
    with pytest.raises(AssertionError, match=r"y: .* At \[7, 9\]"):
        assert_accurate("y", actual, exact.bfloat16(), exact)


def test_catches_a_small_bias_everywhere():
    exact = torch.randn(300, 300, dtype=torch.float64)
    with pytest.raises(AssertionError, match="L2"):
        assert_accurate("y", (exact + 0.02).bfloat16(), exact.bfloat16(), exact)


def test_catches_the_wrong_dtype():
    exact = torch.randn(3, dtype=torch.float64)
    with pytest.raises(AssertionError, match="float32"):
        assert_accurate("y", exact.float(), exact.bfloat16(), exact)


def test_catches_a_wrong_gradient_under_a_right_output():
    def halved(x, w1, w2, *rest):
        return eager_swiglu(x, w1, (w2 + w2.detach()) / 2, *rest)

    with pytest.raises(AssertionError, match="dw2"):
        assert_matches(halved, eager_swiglu, mlp_inputs("cpu"))


def test_catches_a_function_that_overwrites_its_input():
    def zeroing(x, *rest):
        x.data[3] = 0
        return eager_swiglu(x, *rest)

    with pytest.raises(AssertionError, match="overwritten x"):
        assert_matches(zeroing, eager_swiglu, mlp_inputs("cpu"))


class DoublesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, y):
        return y.clone()

    @staticmethod
    def backward(_, dy):
        return dy.mul_(2)


def test_catches_a_backward_that_overwrites_its_gradient():
    def doubling(*args):
        return DoublesItsGradient.apply(eager_swiglu(*args))

    with pytest.raises(AssertionError, match="overwritten the gradient of output 0"):
        assert_matches(doubling, eager_swiglu, mlp_inputs("cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_reference_may_overwrite_its_own_copy(dtype):
    inputs = {"x": tensor((5, 8), "cpu", dtype, "stepped", grad=False)}
    assert_matches(lambda x: x * 3, lambda x: x.mul_(3), inputs)


def overflowed():
    exact = torch.randn(300, dtype=torch.float64)
    exact[5] = 1e5
    return exact.half(), exact


def test_an_overflow_in_eager_excuses_that_element_alone():
    eager, exact = overflowed()
    assert_accurate("y", eager.clone(), eager, exact)
    with pytest.raises(AssertionError, match="L2"):
        assert_accurate("y", eager * 1.1, eager, exact)
    with pytest.raises(AssertionError, match=r"At \[5\]"):
        assert_accurate("y", eager.nan_to_num(posinf=0), eager, exact)


def test_nothing_but_nan_is_no_match():
    lost = torch.full((9,), torch.nan)
    with pytest.raises(AssertionError, match="no finite element"):
        assert_accurate("y", lost, lost, torch.ones(9, dtype=torch.float64))


@pytest.mark.parametrize("factor", [0, 0.5, -0.5])
def test_catches_a_wrong_gradient_where_eager_is_far_off_too(factor):
    fused, eager = both_losses(reduction="none", logit_scale=1000.0)

    def wrong(*args):
        losses = fused(*args)
        return losses.detach() + factor * (losses - losses.detach())

    with pytest.raises(AssertionError, match="dx"):
        assert_matches(wrong, eager, *(confident_loss_inputs("cpu") for _ in range(2)))
