"""The gated MLP's values, over shapes, layouts and what is wanted."""

import functools
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xops
from tests.inputs import BIASES, LAYOUTS, NAMES, mlp_inputs, pack, tensor
from tests.references import eager_packed, eager_swiglu
from tests.support import assert_same_bits, check_mlp, step
from xops.testing import assert_accurate, assert_matches

recomputing = functools.partial(xops.swiglu, recompute=True)
both_ways = pytest.mark.parametrize("function", [xops.swiglu, recomputing], ids=["saved", "again"])


def subsets(names):
    return [c for size in range(len(names) + 1) for c in itertools.combinations(names, size)]


@pytest.mark.parametrize(
    ("t", "d", "h", "o"),
    [(200, 128, 352, 128), (257, 96, 341, 96), (1, 64, 192, 64), (130, 67, 72, 203)],
)
@both_ways
def test_shapes(device, dtype, function, t, d, h, o):
    check_mlp(device, dtype, function, t=t, d=d, h=h, o=o)


@pytest.mark.parametrize("narrow", ["d", "h", "o"])
def test_width_one(device, narrow):
    check_mlp(device, **{"o": 64, narrow: 1})


@pytest.mark.parametrize("empty", [{"t": 0}, {"t": (2, 0)}, {"d": 0, "o": 8}, {"h": 0}, {"o": 0}])
@pytest.mark.no_kernel
def test_empty(device, empty):
    assert_matches(xops.swiglu, eager_swiglu, mlp_inputs(device, **empty))


@pytest.mark.parametrize("t", [(), (3, 24), (2, 3, 12), (2, 1, 3, 12)])
def test_leading_dimensions(device, t):
    check_mlp(device, t=t)


@pytest.mark.parametrize("biases", subsets(BIASES), ids=str)
def test_any_mix_of_biases(device, biases):
    check_mlp(device, biases=biases)


@pytest.mark.parametrize(
    "trained", [(), *zip(NAMES), ("w3", "b3"), NAMES[1:], ("x", *BIASES)], ids=str
)
@both_ways
def test_only_some_gradients(device, function, trained):
    check_mlp(device, function=function, trained=trained)


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("names", [("x",), ("w1",), ("w1", "w2"), ("w3",), BIASES], ids=str)
def test_input_layouts(device, names, layout):
    check_mlp(device, **dict.fromkeys(names, layout))


def test_leading_dimensions_without_one_stride(device):
    inputs = mlp_inputs(device)
    inputs["x"] = tensor((9, 8, 64), device).detach().transpose(0, 1).requires_grad_()
    assert_matches(xops.swiglu, eager_swiglu, inputs)


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded", "scalar"])
def test_gradient_layouts(device, layout):
    inputs = mlp_inputs(device)
    dy = tensor((72, 64), device, layout=layout, grad=False)
    if layout == "scalar":  # what y.sum().backward() sends
        dy = dy[0, 0].expand(72, 64)
    exact = {name: value.double() for name, value in inputs.items()}
    runs = (xops.swiglu, inputs), (eager_swiglu, inputs), (eager_swiglu, exact)
    for row in zip(("y", *NAMES), *(step(*run, dy) for run in runs), strict=True):
        assert_accurate(*row)


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize("h", [136, 77])
@pytest.mark.parametrize("recompute", [False, True])
def test_packed(device, dtype, join, h, recompute):
    function = functools.partial(xops.swiglu_packed, recompute=recompute)
    assert_matches(function, eager_packed, pack(mlp_inputs(device, dtype, h=h), join))


@pytest.mark.parametrize("active", [torch.bfloat16, torch.float16])
@both_ways
def test_autocast(device, dtype, active, function):
    check_mlp(device, dtype, function, autocast=active, d=72, h=141)


@pytest.mark.usefixtures("_gpu_tiers")
def test_a_gradient_is_not_rounded_to_both_16_bit_types():
    function = torch.autocast("cuda", torch.bfloat16)(xops.swiglu)
    _, dx, dw1, *_ = step(function, mlp_inputs("cuda", torch.float16))
    assert all((grad != grad.bfloat16().half()).any() for grad in (dx, dw1))


def test_autocast_with_mixed_inputs(device):
    inputs = mlp_inputs(device, torch.float32) | {"x": tensor((72, 64), device)}
    assert_matches(xops.swiglu, eager_swiglu, inputs, autocast=torch.bfloat16)
    assert_matches(xops.swiglu_packed, eager_packed, pack(inputs), autocast=torch.bfloat16)


@pytest.mark.no_kernel
def test_float64_is_left_alone(device):
    inputs = mlp_inputs(device, torch.float64)
    with torch.autocast(device, torch.bfloat16):
        actual = step(xops.swiglu, inputs)
    torch.testing.assert_close(actual, step(eager_swiglu, inputs), rtol=1e-11, atol=1e-11)


@both_ways
@pytest.mark.no_kernel
def test_gradcheck(device, function):
    inputs = mlp_inputs(device, torch.float64, t=3, d=4, h=5, o=2)
    assert torch.autograd.gradcheck(function, tuple(inputs.values()))


def test_saturated_gates_stay_finite(device, dtype):
    inputs = mlp_inputs(device, dtype)
    inputs["b1"] = tensor((136,), device, dtype, scale=60.0)
    assert_matches(xops.swiglu, eager_swiglu, inputs)


def test_a_nan_stays_in_its_row(device):
    inputs = mlp_inputs(device, torch.float16, trained=("x",))  # oneDNN spreads a bfloat16 NaN
    inputs["x"].detach()[5, 3] = torch.nan
    for result in step(xops.swiglu, inputs):
        assert result.isnan().any(1).nonzero().tolist() == [[5]]


def test_same_bits_every_run(device):
    inputs = mlp_inputs(device, t=1500, d=72, h=136)
    first = step(xops.swiglu, inputs)
    for _ in range(5):
        assert_same_bits(step(xops.swiglu, inputs), first)


def test_inference_gives_the_bits_of_training(device):
    inputs = mlp_inputs(device).values()
    with torch.inference_mode():
        y = xops.swiglu(*inputs)
    assert_same_bits(y, xops.swiglu(*inputs))


@given(
    sizes=st.fixed_dictionaries({name: st.integers(8, 300) for name in "tdho"}),
    layouts=st.fixed_dictionaries({name: st.sampled_from(LAYOUTS) for name in NAMES}),
    biases=st.sets(st.sampled_from(BIASES)),
    trained=st.sets(st.sampled_from(NAMES)),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_random_shapes_and_strides(device, sizes, layouts, biases, trained, dtype):
    torch.manual_seed(0)
    check_mlp(device, dtype, biases=biases, trained=trained, **sizes, **layouts)
