"""A bad argument is named, with what came and what was expected."""

import pytest
import torch

import xops
from tests.calls import CALLS
from tests.inputs import loss_inputs, mlp_inputs, norm_inputs, pack, rope_inputs, tensor
from tests.support import check_mlp

pytestmark = pytest.mark.no_kernel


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


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, w: {"weight": w[1:]}, ValueError, r"weight has shape \[7\], expected \[8\]"),
        (lambda x, w: {"weight": w.long()}, TypeError, r"weight has dtype torch\.int64"),
        (lambda x, w: {"x": x.int()}, TypeError, r"x has dtype torch\.int32"),
        (lambda x, w: {"x": x[0, 0]}, ValueError, r"x has shape \[\]"),
        (lambda x, w: {"residual": x[:1]}, ValueError, r"residual .* expected \[4, 8\]"),
        (lambda x, w: {"residual": x.float()}, TypeError, r"residual has dtype torch\.float32"),
        (lambda x, w: {"eps": -1.0}, ValueError, r"eps is -1\.0"),
        (lambda x, w: {"weight": None, "offset": 1.0}, ValueError, "no weight to add it to"),
    ],
)
def test_rms_norm(device, change, error, message):
    inputs = norm_inputs(device, torch.bfloat16, (4, 8))
    with pytest.raises(error, match=message):
        xops.rms_norm(**inputs | change(*inputs.values()))


@pytest.mark.parametrize(
    ("names", "change", "error", "message"),
    [
        ("q", lambda t: t[0], ValueError, r"q has shape \[5, 19, 32\]"),
        ("k", lambda t: t[:, :, 1:], ValueError, r"k .* expected \[2, any, 19, 32\]"),
        ("k", lambda t: t.float(), TypeError, r"k has dtype torch\.float32"),
        ("cos sin", lambda t: t[:, 1:], ValueError, r"cos .* expected \[2, 19, any\]"),
        ("cos sin", lambda t: t[..., 1:], ValueError, "expected an even width"),
        ("cos sin", lambda t: t.repeat(1, 1, 2), ValueError, "at most q's 32"),
        ("sin", lambda t: t[:1], ValueError, r"sin has shape \[1, 19, 32\]"),
        ("sin", lambda t: None, TypeError, "sin must be a tensor"),
    ],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_rope(device, names, change, error, message, inplace):
    inputs = rope_inputs(device, trained=())
    with pytest.raises(error, match=message):
        xops.rope(
            **inputs | {name: change(inputs[name]) for name in names.split()}, inplace=inplace
        )


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("weight", lambda t: t.T, ValueError, r"weight .* expected \[any, 64\]"),
        ("weight", lambda t: t.float(), TypeError, r"weight has dtype torch\.float32"),
        ("bias", lambda t: t[1:], ValueError, r"bias .* expected \[341\]"),
        ("target", lambda t: t[1:], ValueError, r"target has shape \[149\], expected \[150\]"),
        ("target", lambda t: t.int(), TypeError, r"target .* torch\.int64, but got torch\.int32"),
        ("reduction", lambda _: "max", ValueError, "reduction is 'max'"),
        ("label_smoothing", lambda _: 1.5, ValueError, r"label_smoothing is 1\.5"),
        ("softcap", lambda _: 0.0, ValueError, r"softcap is 0\.0"),
    ],
)
def test_linear_cross_entropy(device, name, change, error, message):
    inputs = loss_inputs(device)
    with pytest.raises(error, match=message):
        xops.linear_cross_entropy(**inputs | {name: change(inputs.get(name))})


@pytest.mark.parametrize(
    "name", ["eps", "offset", "logit_scale", "softcap", "label_smoothing", "ignore_index"]
)
def test_a_tensor_where_a_number_goes(device, name):
    """Its gradient would be lost."""
    function, inputs = xops.linear_cross_entropy, loss_inputs(device)
    if name in ("eps", "offset"):
        function, inputs = xops.rms_norm, norm_inputs(device, torch.bfloat16, (4, 8))
    number = torch.tensor(1) if name == "ignore_index" else torch.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match=f"{name} is a Tensor, expected a number"):
        function(**inputs, **{name: number})


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
def test_any_tensor_left_on_the_cpu(call):
    function, _, make = CALLS[call]
    inputs = make("cuda", torch.bfloat16, t=8)
    for name in inputs if len(inputs) > 1 else ():
        with pytest.raises(ValueError, match="cpu"):
            function(*(inputs | {name: inputs[name].cpu()}).values())


@pytest.mark.gpu
def test_row_kernels_out_of_memory():
    x = tensor((1, 4096), "cuda").expand(1 << 26, 4096)
    heads, cos = x.view(1, 1, -1, 4096), x[None]
    calls = (
        lambda: xops.rms_norm(x, None),
        lambda: xops.rope(heads, heads, cos, cos),
        lambda: xops.linear_cross_entropy(x, x[:8], x.new_zeros(len(x), dtype=torch.int64)),
    )
    for call in calls:
        with pytest.raises(torch.OutOfMemoryError):
            call()


@pytest.mark.gpu
def test_out_of_memory():
    inputs = mlp_inputs("cuda", h=1 << 16)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
        xops.swiglu(**inputs | {"x": inputs["x"][:1].expand(1 << 22, 64)})
    check_mlp("cuda")


@pytest.mark.gpu
def test_a_check_in_the_extension_says_which():
    """A backward has no checks in Python, so the extension's own message comes through."""
    dy, x = tensor((8, 16), "cuda", grad=False), tensor((9, 16), "cuda", grad=False)
    rest = [False, True], [], [], None, [], None
    with pytest.raises(RuntimeError, match="x has a shape that does not fit"):
        torch.ops.xops.projections_backward([dy], x, [], *rest)
    with pytest.raises(RuntimeError, match="dw1 needs a tensor that is None"):
        torch.ops.xops.projections_backward([dy], None, [], *rest)
    with pytest.raises(RuntimeError, match="the arguments fail `count >= 1 && count <= kMaxLayers"):
        torch.ops.xops.projections_backward([dy] * 4, dy, [], *rest)
