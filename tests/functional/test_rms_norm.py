import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xops
from tests.inputs import LAYOUTS, norm_inputs, tensor
from tests.references import eager_norm, fused_norm
from tests.support import assert_same_bits, draws_for, empty_case, kernel_names, step
from xops.testing import assert_matches

each_form = pytest.mark.parametrize("residual", [None, "contiguous"], ids=["alone", "residual"])


def check(device, dtype, shape, *, eps=1e-6, offset=0.0, autocast=None, **options):
    draws = [norm_inputs(device, dtype, shape, **options) for _ in range(draws_for(shape[-1]))]
    functions = (functools.partial(f, eps=eps, offset=offset) for f in (fused_norm, eager_norm))
    assert_matches(*functions, *draws, autocast=autocast)


@each_form
@pytest.mark.parametrize(
    "width", [2, 8, 64, 128, 341, 352, 576, 1536, 4096, 4099, 5120, 16384, 16392, 70001]
)
def test_widths(device, dtype, width, residual):
    check(device, dtype, (37, width), residual=residual)


def test_width_one(device):
    """The result is a sign, and with a small eps its gradient would be all rounding error."""
    check(device, torch.bfloat16, (37, 1), eps=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(100003, 64), (9001, 896), (3001, 341), (700, 20000)])
def test_many_rows_for_each_block(dtype, rows, width):
    check("cuda", dtype, (rows, width), residual="contiguous")


@each_form
@pytest.mark.parametrize(
    "shape", [(48,), (3, 5, 48), (2, 3, 2, 5, 48), empty_case((0, 48)), empty_case((4, 0))], ids=str
)
def test_dimensions(device, shape, residual):
    check(device, torch.bfloat16, shape, residual=residual)


@pytest.mark.parametrize("weight", [None, torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [96, 77])
def test_a_weight_of_another_dtype_or_none(device, dtype, weight, width):
    inputs = {"x": tensor((50, width), device, dtype)}
    inputs["weight"] = weight and tensor((width,), device, weight)
    assert_matches(xops.rms_norm, eager_norm, inputs)


def test_the_offset_is_added_in_fp32(device):
    x = tensor((64, 256), device, torch.float32, grad=False)
    weight = torch.full((256,), 1e-3, device=device, dtype=torch.bfloat16)  # 1 + it rounds to 1
    ratio = xops.rms_norm(x, weight, offset=1.0) / xops.rms_norm(x, None)
    torch.testing.assert_close(ratio, (1 + weight.float()).expand_as(x))
    check(device, torch.bfloat16, (64, 256), offset=1.0)


@pytest.mark.parametrize("trained", [("x",), ("weight",), ("residual",)], ids=str)
def test_only_some_gradients(device, trained):
    check(device, torch.bfloat16, (37, 96), residual="contiguous", trained=trained)


@pytest.mark.parametrize("used", [0, 1], ids=["norm", "sum"])
def test_one_output_is_unused(device, used):
    inputs = norm_inputs(device, torch.bfloat16, (9, 96), residual="padded", trained=("x",))
    assert_matches(lambda *a: fused_norm(*a)[used], lambda *a: eager_norm(*a)[used], inputs)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda qkv: qkv[:, :, 2:6],
        lambda qkv: qkv[:, :, 2:6].transpose(1, 2),
        lambda qkv: qkv[:, ::2, 1:7].unflatten(2, (2, 3)).transpose(2, 3),
    ],
    ids=["slice", "transposed slice", "four strides"],
)
def test_strided_heads(device, arrange):
    inputs = norm_inputs(device, torch.bfloat16, (3, 21, 8, 64))
    functions = (lambda x, w, f=f: f(arrange(x), w) for f in (xops.rms_norm, eager_norm))
    assert_matches(*functions, inputs)


@pytest.mark.gpu
def test_strided_heads_are_read_in_place():
    x, weight = norm_inputs("cuda", torch.bfloat16, (3, 21, 8, 64), trained=()).values()
    (name,) = kernel_names(lambda: xops.rms_norm(x[:, :, 2:6].transpose(1, 2), weight))
    assert "norm_forward_kernel" in name


@pytest.mark.parametrize("active", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.fp32
def test_autocast_keeps_an_fp32_residual_stream(device, active):
    inputs = norm_inputs(device, torch.float32, (37, 96), residual="contiguous")
    assert_matches(fused_norm, eager_norm, inputs, autocast=active)
    inputs["x"] = tensor((37, 96), device, active)
    assert_matches(fused_norm, eager_norm, inputs, autocast=active)


def test_extreme_rows(device):
    x = tensor((5, 64), device, torch.float16, grad=False)
    x[0], x[1], x[2, 3] = 0, 60000, torch.nan
    y = xops.rms_norm(x, None)
    assert_same_bits(y[:2], torch.tensor([[0.0], [1.0]]).to(x).expand(2, 64))
    assert y.isnan().any(1).tolist() == [False, False, True, False, False]


def test_an_eps_of_zero(device):
    check(device, torch.bfloat16, (3, 64), eps=0.0)


@pytest.mark.no_kernel
def test_gradcheck(device):
    inputs = norm_inputs(device, torch.float64, (3, 5), residual="contiguous")
    torch.autograd.gradcheck(functools.partial(fused_norm, offset=1.0), tuple(inputs.values()))


@pytest.mark.gpu
def test_the_weights_gradient_has_the_same_bits_every_run():
    inputs = norm_inputs("cuda", torch.float32, (50000, 256))
    first = step(xops.rms_norm, inputs)
    for _ in range(5):
        assert_same_bits(step(xops.rms_norm, inputs), first)


@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(4, 700)),
    layouts=st.tuples(*[st.sampled_from((*LAYOUTS, "expanded"))] * 2, st.sampled_from(LAYOUTS)),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_random_shapes_and_strides(device, shape, layouts, dtype):
    check(device, dtype, shape, **dict(zip(("x", "residual", "weight"), layouts, strict=True)))
