import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xops
from tests.inputs import LAYOUTS, tensor
from tests.references import eager_silu_mul
from tests.support import empty_case
from xops.testing import assert_matches


def check(gate, up=None, **options):
    assert_matches(xops.silu_mul, eager_silu_mul, {"gate": gate, "up": up}, **options)


@pytest.mark.parametrize(
    "shape",
    [(64, 352), (37, 341), (300, 1), (1000,), (2, 3, 4, 5, 6), *map(empty_case, [(0, 8), (4, 0)])],
)
def test_shapes(device, dtype, shape):
    check(tensor(shape, device, dtype, scale=3.0), tensor(shape, device, dtype))
    check(tensor((*shape[:-1], 2 * shape[-1]), device, dtype, scale=3.0))


def test_scalars(device):
    check(tensor((), device), tensor((), device))


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("shape", [(40, 133), (3, 20, 48)])
def test_layouts(device, dtype, shape, layout):
    check(tensor(shape, device, dtype, layout), tensor(shape, device, dtype))
    check(tensor(shape, device, dtype, layout), tensor(shape, device, dtype, layout))


@pytest.mark.parametrize("wanted", [(True, False), (False, True), (False, False)])
def test_only_some_gradients(device, wanted):
    check(*(tensor((40, 48), device, grad=grad) for grad in wanted))


def test_gradient_of_a_sum(device):
    inputs = {"gate": tensor((40, 96), device)}
    assert_matches(lambda g: xops.silu_mul(g).sum(1), lambda g: eager_silu_mul(g).sum(1), inputs)


def test_saturation(device, dtype):
    check(tensor((40, 48), device, dtype, scale=100.0), tensor((40, 48), device, dtype))


@pytest.mark.parametrize("up_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.fp32
def test_autocast_promotes_as_eager_does(device, dtype, up_dtype):
    gate, up = tensor((40, 48), device, dtype), tensor((40, 48), device, up_dtype)
    check(gate, up, autocast=torch.bfloat16)


@pytest.mark.no_kernel
def test_gradcheck(device):
    gate, up = (tensor((3, 4), device, torch.float64) for _ in range(2))
    assert torch.autograd.gradcheck(xops.silu_mul, (gate, up))
    assert torch.autograd.gradcheck(xops.silu_mul, (gate,))


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(8, 40), st.integers(8, 300)),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_random_shapes_and_strides(device, shape, layouts, dtype):
    torch.manual_seed(0)
    check(*(tensor(shape, device, dtype, layout) for layout in layouts))
