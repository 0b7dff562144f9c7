import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.inputs import LAYOUTS, QKV_NAMES, qkv_inputs
from tests.references import eager_qkv, qkv
from tests.support import empty_case, kernel_names, step
from xops.testing import assert_matches


@pytest.mark.parametrize(
    ("t", "d", "widths"),
    [
        (72, 64, (64, 64, 64)),
        ((3, 100), 200, (264, 72, 72)),
        (1, 77, (49, 50, 51)),
        empty_case(0, 8, (8,) * 3),
    ],
)
def test_values(device, dtype, t, d, widths):
    assert_matches(qkv, eager_qkv, *(qkv_inputs(device, dtype, t, d, widths) for _ in range(4)))


@pytest.mark.gpu
@pytest.mark.parametrize("t", [16, 5000])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_model_shapes(t, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    inputs = qkv_inputs("cuda", dtype, t, 2048, (2048, 512, 512))
    assert_matches(qkv, eager_qkv, inputs, autocast=autocast)


@pytest.mark.parametrize("trained", [("x",), ("wk",), ("bq",), ("x", "wv", "bv", "bk")], ids=str)
def test_only_some_gradients(device, trained):
    assert_matches(qkv, eager_qkv, qkv_inputs(device, trained=trained) | {"bv": None})


@pytest.mark.hopper
def test_one_product_launch_each_way():
    inputs = qkv_inputs("cuda")
    names = kernel_names(lambda: step(lambda *args: torch.cat(qkv(*args), -1), inputs))
    assert sum("gemm_kernel" in name for name in names) == 2


@given(layouts=st.fixed_dictionaries(dict.fromkeys(QKV_NAMES, st.sampled_from(LAYOUTS))))
def test_layouts(device, layouts):
    assert_matches(qkv, eager_qkv, qkv_inputs(device, **layouts))
