"""Schemas, fakes and FLOP formulas."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import xops
from tests.calls import CALLS
from tests.experts import Routed
from tests.inputs import (
    NAMES,
    QKV_NAMES,
    loss_inputs,
    mlp_inputs,
    norm_inputs,
    pack,
    qkv_inputs,
    rope_inputs,
    tensor,
)
from tests.lora import Adapted
from tests.references import both_losses, eager_packed, eager_swiglu
from tests.support import step
from xops._ops.experts import INPUTS as EXPERT_INPUTS
from xops._ops.layer import NO_LORA

ops = torch.ops.xops


def base_and_adapters(inputs):
    """The ops' arguments, for one adapter on each projection or for none."""
    values = list(inputs.values())
    settings = [number for p in range(len(values[7::2])) for number in (p, p, 5000, 0.5)]
    seed = torch.tensor(3, device=values[0].device)
    return values[:7], (settings, seed, values[7:]) if settings else NO_LORA


each_case = pytest.mark.parametrize("ranks", [((),) * 3, ((16,), (5,), (20,))], ids=str)


@each_case
@pytest.mark.parametrize("planes", [0, 1, 2])
def test_gated_mlp_forward(device, ranks, planes):
    made = Adapted("swiglu", ranks).inputs(device, t=(3, 8), h=77, trained=())
    inputs, lora = base_and_adapters(made)
    torch.library.opcheck(ops.gated_mlp_forward, (*inputs, 0, planes, *lora))
    if planes:
        torch.library.opcheck(ops.gated_mlp_hidden, (*inputs, 0, planes, *lora))


@each_case
@pytest.mark.parametrize(
    ("planes", "wanted", "in_float"),
    [(2, NAMES, ()), (2, NAMES, NAMES), (1, ("w3", "b3"), ("b3",)), (0, NAMES, ())],
    ids=str,
)
def test_gated_mlp_backward(device, ranks, planes, wanted, in_float):
    made = Adapted("swiglu", ranks).inputs(device, t=(3, 8), h=77, trained=())
    inputs, lora = base_and_adapters(made)
    results = ops.gated_mlp_forward(*inputs, 0, planes, *lora)
    saved, u = results[1] if planes else None, results[-1] if lora[2] else None
    wanted, in_float = ([name in names for name in NAMES] for names in (wanted, in_float))
    if lora[2]:
        wanted += [planes != 1, planes != 1, False, planes != 1, True, True]
    args = (results[0], saved, *inputs[:6], 0, False, wanted, in_float, *lora, u)
    torch.library.opcheck(ops.gated_mlp_backward, args)
    # Tracers never get the overwriting form.
    torch.library.opcheck(
        ops.gated_mlp_backward_, args, test_utils=("test_schema", "test_faketensor")
    )


@pytest.mark.parametrize("packed", [False, True])
def test_gated_mul(device, packed):
    gate = tensor((3, 8, 10), device, layout="transposed", grad=False)
    args = (gate, None if packed else -gate, 0)
    torch.library.opcheck(ops.gated_mul_forward, args)
    torch.library.opcheck(
        ops.gated_mul_backward, (ops.gated_mul_forward(*args), *args, True, not packed)
    )


def test_operand_sum(device):
    a = tensor((24, 40), device, grad=False)
    torch.library.opcheck(ops.operand_sum_forward, (a, a.T))


@pytest.mark.parametrize("residual", [None, "padded"])
def test_rms_norm(device, residual):
    inputs = norm_inputs(device, torch.bfloat16, (3, 8, 40), (), x="transposed", residual=residual)
    x, weight, other = inputs["x"], inputs["weight"].float(), inputs.get("residual")
    torch.library.opcheck(ops.rms_norm_forward, (x, weight, other, 1e-6, 1.0))
    torch.library.opcheck(ops.rms_norm_backward, (x, other, x, weight, 1e-6, 1.0, True, True))


def test_rope(device):
    q, k, cos, sin = rope_inputs(device, rotary=16, trained=()).values()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    torch.library.opcheck(ops.rope_forward, (q, k, cos, sin, False, True))
    torch.library.opcheck(ops.rope_forward_, (q, k, cos, sin, True))


@pytest.mark.parametrize(
    ("reduction", "wanted", "in_float"), [(0, 0, 0), (1, 7, 0), (2, 3, 2), (1, 9, 0)]
)
def test_cross_entropy(device, dtype, reduction, wanted, in_float):
    inputs = loss_inputs(device, dtype, t=(3, 8), trained=()).values()
    settings = (-100, reduction, 0.0, 1.0, 0.0, wanted, in_float, 1 << 20)
    torch.library.opcheck(ops.cross_entropy_forward, (*inputs, None, *settings))


@pytest.mark.parametrize(("wanted", "in_float"), [(0, 0), (7, 0), (3, 2)])
def test_log_probs(device, dtype, wanted, in_float):
    inputs = loss_inputs(device, dtype, t=(3, 8), trained=()).values()
    settings = (-100, 1.0, 0.0, wanted, in_float, 1 << 20)
    torch.library.opcheck(ops.log_probs_forward, (*inputs, *settings))
    if wanted:
        *upstream, _, top_logit, depth = ops.log_probs_forward(*inputs, *settings)[:6]
        args = (*inputs, *upstream, top_logit, depth, *settings)
        torch.library.opcheck(ops.log_probs_backward, args)


@pytest.mark.parametrize("in_float", [False, True])
def test_cross_entropy_weight_gradient(device, dtype, in_float):
    dlogits, rows = (tensor((24, width), device, dtype, grad=False) for width in (341, 40))
    count = torch.tensor(24, dtype=torch.int32, device=device)
    torch.library.opcheck(ops.cross_entropy_weight_gradient, (dlogits, rows, count, in_float))


@each_case
def test_projections(device, ranks):
    made = Adapted("qkv", ranks).inputs(device, t=(3, 8), trained=())
    (x, *weights, bq, _, bv), lora = base_and_adapters(made)
    torch.library.opcheck(ops.projections_forward, (x, weights, bq, None, bv, *lora))
    results = *ops.projections_forward(x, weights, None, None, None, *lora), None
    wanted, in_float = [True] * (7 + len(lora[2])), [True, False, True, False, False, True]
    args = (list(results[:3]), x, weights, wanted, in_float, *lora, results[3])
    torch.library.opcheck(ops.projections_backward, args)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(
    "case", [Routed(), Routed(transposed=True, ranks=(8, 16))], ids=["plain", "adapted"]
)
def test_experts(device, case, saves):
    inputs = case.inputs(device, t=(3, 8), trained=(), scores_dtype=torch.float32)
    args = (*map(inputs.get, EXPERT_INPUTS), 0, [0.0, 1.0, 0.0, 0.5, 2.0], False, case.transposed)
    torch.library.opcheck(ops.experts_forward, (*args, saves))
    torch.library.opcheck(ops.experts_hidden, (*args, saves))
    hidden, *_ = ops.experts_hidden(*args, saves)
    torch.library.opcheck(ops.experts_down, (hidden, *args[1:], False))
    y, saved, *_ = *ops.experts_forward(*args, saves), None
    wanted = [name in inputs and name != "experts" for name in EXPERT_INPUTS]
    args = (*args, y, saved, wanted, [saves, False, False, saves, False, saves], True)
    torch.library.opcheck(ops.experts_backward, args)
    torch.library.opcheck(
        ops.experts_backward_, args, test_utils=("test_schema", "test_faketensor")
    )


@pytest.mark.fp32
def test_scale(device):
    factor = torch.tensor(0.3, device=device)
    for op in (ops.scale, ops.scale_):
        torch.library.opcheck(op, ([tensor((5, 7), device, grad=False)], factor, factor + 1))


@pytest.mark.fp32
def test_cast(device):
    tensors = [
        tensor(shape, device, torch.float32, "transposed", grad=False)
        for shape in [(5, 7), (3,)] * 5
    ]
    torch.library.opcheck(ops.cast, (tensors, torch.float16))
    for copy, original in zip(ops.cast(tensors, torch.float16), tensors, strict=True):
        assert torch.equal(copy, original.half())


def test_differentiable_ops(device):
    torch.library.opcheck(ops.gated_mlp, (*mlp_inputs(device).values(), 0, False))
    inputs, lora = base_and_adapters(Adapted("swiglu").inputs(device))
    torch.library.opcheck(ops.gated_mlp, (*inputs, 0, False, *lora, inputs[0].detach().cos()))
    torch.library.opcheck(ops.adapted_mlp, (*inputs, 0, False, *lora))
    inputs, lora = base_and_adapters(Adapted("qkv").inputs(device))
    torch.library.opcheck(ops.projections, (*inputs, True, *lora))
    torch.library.opcheck(ops.gated_mul, (tensor((8, 10), device), None, 0))
    torch.library.opcheck(
        ops.gemm_fused_operand_sum, (tensor((8, 16), device), tensor((16, 24), device))
    )
    norm = norm_inputs(device, torch.bfloat16, (8, 40), residual="contiguous")
    torch.library.opcheck(ops.rms_norm, (*norm.values(), 1e-6, 0.0))
    torch.library.opcheck(ops.rope, (*rope_inputs(device).values(), False))
    settings = (-100, 1, 0.0, 1.0, 0.0)
    torch.library.opcheck(ops.linear_cross_entropy, (*loss_inputs(device).values(), *settings))
    torch.library.opcheck(ops.linear_log_probs, (*loss_inputs(device).values(), -100, 1.0, 0.0))


def flops(function, inputs):
    with FlopCounterMode(display=False) as counter:
        step(function, inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("trained", [NAMES, *zip(NAMES)], ids=str)
def test_flops_are_eagers(device, trained):
    inputs = mlp_inputs(device, o=40, trained=trained)
    assert flops(xops.swiglu, inputs) == flops(eager_swiglu, inputs)


def test_flops_of_packed_and_recomputed():
    inputs = pack(mlp_inputs("cpu", t=72, d=64, h=136))
    again = functools.partial(xops.swiglu_packed, recompute=True)
    assert flops(again, inputs) == flops(eager_packed, inputs) + 4 * 72 * 64 * 136


@pytest.mark.parametrize("trained", [("x",), ("x", "weight", "bias")], ids=str)
def test_flops_of_the_loss(trained):
    fused, eager = (flops(f, loss_inputs("cpu", trained=trained)) for f in both_losses())
    assert fused == eager


@pytest.mark.parametrize("trained", [QKV_NAMES, ("x",), ("wk",)], ids=str)
def test_flops_of_qkv(trained):
    fused, eager = (flops(f, qkv_inputs("cpu", trained=trained)) for f in CALLS["qkv"][:2])
    assert fused == eager


@pytest.mark.parametrize("kind", ["linear", "qkv", "swiglu"])
@pytest.mark.parametrize("trained", ["xab", "a", "b"])
def test_flops_with_adapters(kind, trained):
    case = Adapted(kind)
    fused, eager = (flops(f, case.inputs("cpu", trained=trained)) for f in (case.call, case.eager))
    assert fused == eager


def test_flops_of_operand_sum():
    inputs = {"a": tensor((8, 16), "cpu"), "b": tensor((16, 24), "cpu")}
    assert flops(lambda a, b: xops.gemm_fused_operand_sum(a, b)[0], inputs) == 3 * 2 * 8 * 16 * 24
