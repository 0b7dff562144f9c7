"""A bad argument is named, with what came and what was expected."""

import pytest
import torch

import xops
from tests.support import check_mlp, mlp_inputs, pack, tensor


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda t: t[0, 0], ValueError, r"x has shape \[\], expected \[\.\.\., D\]"),
        ("x", lambda t: t.long(), TypeError, "x has dtype torch.int64, expected bfloat16"),
        ("x", lambda t: t.tolist(), TypeError, "x must be a tensor, but got list"),
        ("x", lambda t: t.detach().to_sparse(), TypeError, "x is a torch.sparse_coo tensor"),
        ("w1", lambda t: t.T, ValueError, r"w1 has shape \[64, 136\], expected \[any, 64\]"),
        ("w1", lambda t: None, TypeError, "w1 must be a tensor, but got NoneType"),
        ("w2", lambda t: None, TypeError, "w2 must be a tensor"),
        ("w2", lambda t: t[1:], ValueError, r"w2 has shape \[135, 64\], expected \[136, 64\]"),
        ("w2", lambda t: t.half(), TypeError, "w2 has dtype torch.float16, expected x's torch.bf"),
        ("w3", lambda t: t[None], ValueError, r"w3 has shape \[1, 64, 136\], expected \[any, 136"),
        ("b1", lambda t: t[:1], ValueError, r"b1 has shape \[1\], expected \[136\]"),
        ("b2", lambda t: t.to("meta"), ValueError, "b2 is on meta, expected x's c"),
        ("b3", lambda t: t[None], ValueError, r"b3 has shape \[1, 64\], expected \[64\]"),
        ("b3", lambda t: 1.0, TypeError, "b3 must be a tensor, but got float"),
    ],
)
def test_swiglu(device, name, change, error, message):
    inputs = mlp_inputs(device)
    with pytest.raises(error, match=message):
        xops.swiglu(**inputs | {name: change(inputs[name])})
    check_mlp(device)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "message"), [("w3", "w3 is on cpu"), ("x", "w1 is on cuda:0")])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_tensor_left_on_the_cpu(name, message, autocast):
    inputs = mlp_inputs("cuda", torch.float32)
    with pytest.raises(ValueError, match=message), torch.autocast("cuda", enabled=autocast):
        xops.swiglu(**inputs | {name: inputs[name].cpu()})


def test_weights_in_metas_order(device):
    x, w1, w2, w3, *_ = mlp_inputs(device).values()
    with pytest.raises(ValueError, match="Llama checkpoints call the down projection w2"):
        xops.swiglu(x, w1, w3, w2)


@pytest.mark.parametrize(
    ("name", "message"), [("w12", "w12 .* even number of rows"), ("b12", r"b12 .* \[272\]")]
)
def test_packed(device, name, message):
    inputs = pack(mlp_inputs(device))
    with pytest.raises(ValueError, match=message):
        xops.swiglu_packed(**inputs | {name: inputs[name][1:]})


def test_silu_mul(device):
    gate = tensor((4, 7), device)
    with pytest.raises(ValueError, match=r"gate has shape \[4, 7\], expected \[\.\.\., 2H\]"):
        xops.silu_mul(gate)
    with pytest.raises(ValueError, match=r"up has shape \[1, 7\], expected \[4, 7\]"):
        xops.silu_mul(gate, gate[:1])
    with pytest.raises(TypeError, match=r"up has dtype torch\.float32"):
        xops.silu_mul(gate, gate.float())
    with pytest.raises(TypeError, match=r"gate has dtype torch\.int32"):
        xops.silu_mul(gate.int(), gate.int())


def test_operand_sum(device):
    a = tensor((4, 7), device)
    with pytest.raises(ValueError, match=r"b has shape \[4, 7\], expected \[7, any\]"):
        xops.gemm_fused_operand_sum(a, a)
    with pytest.raises(ValueError, match=r"a has shape \[7\]"):
        xops.gemm_fused_operand_sum(a[0], a.T)


@pytest.mark.gpu
def test_out_of_memory():
    inputs = mlp_inputs("cuda", h=1 << 16)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
        xops.swiglu(**inputs | {"x": inputs["x"][:1].expand(1 << 22, 64)})
    check_mlp("cuda")
