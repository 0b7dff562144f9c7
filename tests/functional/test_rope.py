import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xops
from tests.inputs import LAYOUTS, rope_inputs, tensor
from tests.references import eager_rope
from tests.support import assert_same_bits, empty_case, kernel_names
from xops.testing import assert_matches

each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def check(inputs, interleaved=False, autocast=None):
    functions = (functools.partial(f, interleaved=interleaved) for f in (xops.rope, eager_rope))
    assert_matches(*functions, inputs, autocast=autocast)


def heads_of(qkv):
    """q and k as an attention layer takes them from its projection, [B, S, 7, head]."""
    return qkv[:, :, :3].transpose(1, 2), qkv[:, :, 3:5].transpose(1, 2)


@each_pairing
@pytest.mark.parametrize(
    ("width", "rotary"),
    [(128, 128), (64, 64), (80, 32), (96, 24), (70, 70), (33, 2), empty_case(16, 0)],
)
@pytest.mark.parametrize("samples", [1, 2], ids=["shared positions", "own positions"])
def test_values(device, dtype, width, rotary, samples, interleaved):
    check(rope_inputs(device, dtype, width=width, rotary=rotary, samples=samples), interleaved)


@each_pairing
@pytest.mark.fp32
def test_a_real_rotation_keeps_products_relative(device, interleaved):
    angles = torch.arange(9.0, device=device)[None, :, None] * torch.rand(16, device=device)
    angles = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 1, 2)
    q, k = torch.randn(2, 1, 1, 1, 32, device=device).expand(2, 1, 1, 9, 32)
    q, k = xops.rope(q, k, angles.cos(), angles.sin(), interleaved=interleaved)
    scores = (q @ k.mT)[0, 0]
    torch.testing.assert_close(scores[1:, 1:], scores[:-1, :-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("empty", [{"length": 0}, {"heads": (0, 2)}, {"heads": (3, 0)}], ids=str)
@pytest.mark.no_kernel
def test_empty(device, empty):
    check(rope_inputs(device, **empty))


@each_pairing
@pytest.mark.parametrize("columns", [slice(None), slice(128, None)], ids=["all", "last 64"])
def test_slices_of_one_projection(device, interleaved, columns):
    qkv = tensor((2, 11, 7, 192), device)
    *_, cos, sin = rope_inputs(device, length=11, width=64).values()

    def through(f):
        return lambda qkv, *rest: f(*heads_of(qkv[..., columns]), *rest, interleaved=interleaved)

    assert_matches(through(xops.rope), through(eager_rope), {"qkv": qkv, "cos": cos, "sin": sin})


def test_results_keep_the_order_of_heads_and_positions(device):
    q, k, cos, sin = rope_inputs(device, length=11).values()
    assert all(x.is_contiguous() for x in xops.rope(q, k, cos, sin))
    results = xops.rope(*heads_of(tensor((2, 11, 7, 32), device)), cos, sin)
    assert all(x.transpose(1, 2).is_contiguous() for x in results)


@pytest.mark.gpu
def test_one_launch_and_no_copy():
    *_, cos, sin = rope_inputs("cuda", length=11).values()
    q, k = heads_of(tensor((2, 11, 7, 32), "cuda"))
    (name,) = kernel_names(lambda: xops.rope(q, k, cos, sin))
    assert "rope_kernel" in name


@pytest.mark.parametrize("tables", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("active", [None, torch.bfloat16], ids=str)
def test_tables_of_another_dtype(device, dtype, tables, active):
    inputs = rope_inputs(device, dtype)
    check(inputs | {name: inputs[name].to(tables) for name in ("cos", "sin")}, autocast=active)


@each_pairing
@pytest.mark.parametrize("trained", [("q",), ("k",), ("cos",), ("q", "k", "cos", "sin")], ids=str)
@pytest.mark.parametrize("samples", [1, 2])
def test_only_some_gradients(device, trained, samples, interleaved):
    inputs = rope_inputs(device, rotary=16, samples=samples, trained=trained)
    check(inputs, interleaved)
    loose = [[x.requires_grad for x in f(*inputs.values())] for f in (xops.rope, eager_rope)]
    assert loose[0] == loose[1]


@each_pairing
@pytest.mark.parametrize("rotary", [32, 16, 6])
@pytest.mark.parametrize("compiled", [False, True])
def test_in_place(device, rotary, interleaved, compiled):
    qkv = tensor((2, 11, 7, 32), device, grad=False)
    *_, cos, sin = rope_inputs(device, length=11, rotary=rotary).values()
    expected = qkv.clone()
    rotated = xops.rope(*heads_of(qkv), cos, sin, interleaved=interleaved)
    for view, values in zip(heads_of(expected), rotated, strict=True):
        view.copy_(values)

    def rotate(qkv):
        return xops.rope(*heads_of(qkv), cos, sin, interleaved=interleaved, inplace=True)

    torch.compiler.reset()
    q, _ = (torch.compile(rotate, backend="aot_eager", fullgraph=True) if compiled else rotate)(qkv)
    assert q.data_ptr() == qkv.data_ptr()
    assert_same_bits(qkv, expected)


def test_in_place_under_autograd(device):
    *_, cos, sin = rope_inputs(device, length=11).values()

    def in_place(qkv):
        qkv = qkv.clone()
        xops.rope(*heads_of(qkv), cos, sin, inplace=True)
        return heads_of(qkv)

    inputs = {"qkv": tensor((2, 11, 7, 32), device)}
    assert_matches(in_place, lambda qkv: eager_rope(*heads_of(qkv), cos, sin), inputs)


def test_autograd_notices_a_write_to_what_it_saved(device):
    q, k, cos, sin = rope_inputs(device, trained=()).values()
    product = k * tensor((1,), device)
    xops.rope(q, k, cos, sin, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_in_place_on_shared_elements(device):
    q, _, cos, sin = rope_inputs(device, trained=()).values()
    expected = xops.rope(q, q, cos, sin)[0]
    torch.testing.assert_close(xops.rope(q, q, cos, sin, inplace=True)[0], expected)
    with pytest.raises(ValueError, match="q is an expanded tensor"):
        xops.rope(q[:, :1].expand_as(q), q.clone(), cos, sin, inplace=True)


@each_pairing
@pytest.mark.no_kernel
def test_gradcheck(device, interleaved):
    names = ("q", "k", "cos", "sin")
    inputs = rope_inputs(device, torch.float64, length=2, width=6, rotary=4, trained=names)
    function = functools.partial(xops.rope, interleaved=interleaved)
    torch.autograd.gradcheck(function, tuple(inputs.values()))


@given(
    sizes=st.fixed_dictionaries(
        {"length": st.integers(1, 30), "heads": st.tuples(st.integers(1, 9), st.integers(1, 4))}
    ),
    pairs=st.sampled_from([1, 5, 8, 16, 24]),
    tail=st.sampled_from([0, 3, 8, 40]),
    layouts=st.fixed_dictionaries(
        dict.fromkeys(("q", "k", "cos", "sin"), st.sampled_from((*LAYOUTS, "expanded")))
    ),
    interleaved=st.booleans(),
)
def test_random_shapes_and_strides(device, sizes, pairs, tail, layouts, interleaved):
    inputs = rope_inputs(device, width=2 * pairs + tail, rotary=2 * pairs, **sizes, **layouts)
    check(inputs, interleaved)
