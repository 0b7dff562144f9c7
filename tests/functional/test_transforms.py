"""Compilation, export, meta tensors, torch.func and higher derivatives, for every function."""

import pytest
import torch

import xops
from tests.calls import CALLS, Calling
from tests.inputs import loss_inputs, mlp_inputs, rope_inputs
from tests.support import assert_same_bits, step


@pytest.fixture(params=CALLS)
def call(request):
    torch.compiler.reset()
    return CALLS[request.param]


def test_one_graph_for_every_token_count(device, call):
    function, _, make = call
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for t in (72, 130, 7):
        inputs = make(device, torch.bfloat16, t=t)
        with torch.compiler.set_stance("default" if t == 72 else "fail_on_recompile"):
            assert_same_bits(step(compiled, inputs), step(function, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_inductor(device, autocast):
    torch.compiler.reset()
    dtype = torch.float32 if autocast else torch.bfloat16

    def function(*args):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return xops.silu_mul(xops.swiglu(*args))

    compiled = torch.compile(function, fullgraph=True)
    inputs = mlp_inputs(device, dtype, t=(3, 24), h=141)
    assert_same_bits(step(compiled, inputs), step(function, inputs))
    with torch.no_grad():
        assert_same_bits(compiled(*inputs.values()), function(*inputs.values()))


@pytest.mark.slow
def test_inductor_from_norm_to_loss(device):
    torch.compiler.reset()

    def function(x, weight, gain, target, cos, sin):
        normal, x = xops.rms_norm(x, gain, residual=x)
        heads = normal.unflatten(2, (2, 32)).transpose(1, 2)
        q, k = xops.rope(heads[:, :1], heads[:, 1:], cos, sin)
        x = torch.cat([k, q], 1).transpose(1, 2).flatten(2)
        return xops.linear_cross_entropy(x, weight, target)

    inputs, tables = loss_inputs(device, t=(2, 19), v=64), rope_inputs(device)
    inputs |= {name: tables[name] for name in ("cos", "sin")}
    assert_same_bits(step(torch.compile(function, fullgraph=True), inputs), step(function, inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains(device, call, strict):
    function, _, make = call
    inputs = make(device, torch.bfloat16, t=72)
    program = torch.export.export(Calling(function), tuple(inputs.values()), strict=strict)
    assert "torch.ops.xops" in program.graph_module.code
    assert_same_bits(step(program.module(), inputs), step(function, inputs))


def test_meta_tensors(call):
    function, eager, make = call
    inputs = make("meta", torch.float16, t=72)
    actual, expected = ([(r.shape, r.dtype) for r in step(f, inputs)] for f in (function, eager))
    assert actual == expected


@pytest.mark.no_kernel
def test_torch_func(device, call):
    function, eager, make = call
    first, *rest = make(device, torch.float32, t=5).values()

    def transforms(f):
        def of_first(value):
            return f(value, *rest)

        gradient = torch.func.grad(lambda value: of_first(value).square().sum())
        return [
            torch.func.jvp(of_first, (first,), (first.cos(),)),
            torch.func.vmap(gradient)(torch.stack([first, -first])),
            torch.func.grad(lambda value: gradient(value).sum())(first),
        ]

    torch.testing.assert_close(transforms(function), transforms(eager), rtol=1e-4, atol=1e-4)


def test_a_tensor_that_has_outlived_a_transform(device, call):
    function, _, make = call
    inputs, escaped = make(device, torch.bfloat16, t=5), []
    first, *rest = inputs.values()
    torch.func.grad(lambda value: escaped.append(value) or value.sum())(first)
    actual = step(lambda *_: function(escaped[0], *rest), inputs)
    assert_same_bits(actual, step(function, inputs))


@pytest.mark.no_kernel
def test_forward_mode(device, call):
    function, eager, make = call
    first, *rest = (value.detach() for value in make(device, torch.float32, t=5).values())
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(first, first.cos())
        tangents = [forward_ad.unpack_dual(f(dual, *rest)).tangent for f in (function, eager)]
    torch.testing.assert_close(*tangents, rtol=1e-4, atol=1e-4)


@pytest.mark.fp32
def test_create_graph_is_a_clear_error(device, call):
    function, _, make = call
    inputs = list(make(device, torch.float32, t=5).values())
    with pytest.raises(RuntimeError, match="create_graph=True is not supported"):
        torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)


@pytest.mark.parametrize("how", ["is_grads_batched", "vectorize"])
def test_batched_gradients_are_right_or_refused_with_the_way_out(device, call, how):
    function, eager, make = call
    first, *rest = make(device, torch.float16, t=3).values()

    def gradients(f):
        if how == "vectorize":
            return torch.autograd.functional.jacobian(lambda x: f(x, *rest), first, vectorize=True)
        y = f(first, *rest)
        return torch.autograd.grad(y, first, y.new_ones(2, *y.shape), is_grads_batched=True)

    if function is CALLS["operand_sum"][0]:  # whose backward is plain PyTorch
        torch.testing.assert_close(gradients(function), gradients(eager), rtol=2e-3, atol=2e-2)
        return
    with pytest.raises(RuntimeError, match=r"xops.*Pass False, or use torch\.func\.jacrev"):
        gradients(function)
