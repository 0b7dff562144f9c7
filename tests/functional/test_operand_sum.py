import pytest
import torch

import xops
from tests.inputs import LAYOUTS, tensor
from tests.references import eager_operand_sum
from tests.support import empty_case
from xops.testing import assert_matches


def check(a, b, **options):
    assert_matches(xops.gemm_fused_operand_sum, eager_operand_sum, {"a": a, "b": b}, **options)


@pytest.mark.parametrize("a_layout", LAYOUTS[:3])
@pytest.mark.parametrize("b_layout", LAYOUTS[:3])
def test_layouts(device, dtype, a_layout, b_layout):
    check(tensor((200, 136), device, dtype, a_layout), tensor((136, 328), device, dtype, b_layout))


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (77, 131, 53),
        (64, 9000, 72),
        (64, 1, 64),
        (64, 64, 1),
        *(empty_case(*sizes) for sizes in [(0, 8, 8), (8, 0, 8), (8, 8, 0)]),
    ],
)
def test_shapes(device, m, k, n):
    check(tensor((m, k), device), tensor((k, n), device))


@pytest.mark.parametrize("wanted", [(True, False), (False, True), (False, False)])
def test_autocast(device, wanted):
    a, b = (tensor((72, 72), device, torch.float32, grad=grad) for grad in wanted)
    check(a, b, autocast=torch.float16)


@pytest.mark.no_kernel
def test_gradcheck(device):
    inputs = tensor((3, 4), device, torch.float64), tensor((4, 5), device, torch.float64)
    assert torch.autograd.gradcheck(xops.gemm_fused_operand_sum, inputs)
