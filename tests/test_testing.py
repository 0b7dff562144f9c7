"""The comparator has to catch what the other tests rely on it for."""

import pytest
import torch

from tests.inputs import mlp_inputs
from tests.references import eager_swiglu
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
