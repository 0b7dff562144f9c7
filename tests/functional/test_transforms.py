"""Compilation, export, meta tensors, torch.func and higher derivatives, for every function."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import xops
from tests.support import (
    assert_same_bits,
    eager_operand_sum,
    eager_packed,
    eager_silu_mul,
    eager_swiglu,
    mlp_inputs,
    pack,
    step,
    tensor,
)


def joined(function):
    return lambda a, b: torch.column_stack(function(a, b))


CALLS = {
    "swiglu": (xops.swiglu, eager_swiglu, mlp_inputs),
    "recompute": (functools.partial(xops.swiglu, recompute=True), eager_swiglu, mlp_inputs),
    "packed": (xops.swiglu_packed, eager_packed, lambda *a, t: pack(mlp_inputs(*a, t=t))),
    "silu_mul": (xops.silu_mul, eager_silu_mul, lambda *a, t: {"gate": tensor((t, 48), *a)}),
    "operand_sum": (
        joined(xops.gemm_fused_operand_sum),
        joined(eager_operand_sum),
        lambda *a, t: {"a": tensor((t, 48), *a), "b": tensor((48, 56), *a)},
    ),
}


@pytest.fixture(params=CALLS)
def call(request):
    torch.compiler.reset()
    return CALLS[request.param]


def test_one_graph_for_every_token_count(device, call):
    function, _, make = call
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for t in (72, 130, 7):
        inputs = make(device, torch.bfloat16, t=t)
        assert_same_bits(step(compiled, inputs), step(function, inputs))
    assert counter.frame_count == 1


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


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains(device, call, strict):
    function, _, make = call

    class Module(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    inputs = make(device, torch.bfloat16, t=72)
    program = torch.export.export(Module(), tuple(inputs.values()), strict=strict)
    assert "torch.ops.xops" in program.graph_module.code
    assert_same_bits(step(program.module(), inputs), step(function, inputs))


def test_meta_tensors(call):
    function, eager, make = call
    inputs = make("meta", torch.float16, t=72)
    actual, expected = ([(r.shape, r.dtype) for r in step(f, inputs)] for f in (function, eager))
    assert actual == expected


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


def test_forward_mode(device, call):
    function, eager, make = call
    first, *rest = (value.detach() for value in make(device, torch.float32, t=5).values())
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(first, first.cos())
        tangents = [forward_ad.unpack_dual(f(dual, *rest)).tangent for f in (function, eager)]
    torch.testing.assert_close(*tangents, rtol=1e-4, atol=1e-4)


def test_create_graph_is_a_clear_error(device, call):
    function, _, make = call
    inputs = list(make(device, torch.float32, t=5).values())
    with pytest.raises(RuntimeError, match="create_graph=True is not supported"):
        torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True)
