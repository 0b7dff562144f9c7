"""What non-reentrant checkpointing computes again."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import (
    _allowed_determinism_checks_to_fns,
    checkpoint,
    set_checkpoint_early_stop,
)
from torch.utils.flop_counter import FlopCounterMode

import xops
from tests.experts import GATES, Routed
from tests.inputs import NAMES, mlp_inputs
from tests.lora import Adapted
from tests.references import eager_swiglu
from tests.support import assert_same_bits, ops_run, step, trained

ENDINGS = {"the last op": lambda y: y + 1, "followed by another": torch.sin}
each_ending = pytest.mark.parametrize("then", ENDINGS.values(), ids=ENDINGS)


def checkpointed(function, then=lambda y: y):
    return functools.partial(checkpoint, lambda *args: then(function(*args)), use_reentrant=False)


def flops(function, inputs):
    with FlopCounterMode(display=False) as counter:
        step(function, inputs)
    return counter.get_total_flops()


def seeded_step(function, inputs):
    torch.manual_seed(1)
    return step(function, inputs)


@each_ending
@pytest.mark.parametrize("wanted", [NAMES, ("x",), ("w3",)], ids=str)
def test_it_takes_no_more_products_than_eager(device, then, wanted):
    inputs = mlp_inputs(device, o=40, trained=wanted)
    fused, eager = (flops(checkpointed(f, then), inputs) for f in (xops.swiglu, eager_swiglu))
    assert fused == eager


def test_with_adapters_it_repeats_gate_up_and_the_thin_products(device):
    case, t, d, h = Adapted("swiglu", ((16,), (8,), (20,))), 72, 64, 136
    inputs = case.inputs(device, t=t, d=d, h=h)
    repeated = flops(checkpointed(case.call), inputs) - flops(case.call, inputs)
    assert repeated == 2 * t * (2 * d * h + (16 + 8) * (d + h) + 20 * h)


def test_with_recompute_the_second_pass_computes_nothing(device):
    inputs, again = mlp_inputs(device), functools.partial(xops.swiglu, recompute=True)
    assert flops(checkpointed(again), inputs) == flops(again, inputs)


@each_ending
@pytest.mark.parametrize("stops_early", [True, False])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("ranks", [((),) * 3, ((16,), (), (20, 8))], ids=str)
def test_the_results_stay_the_same(device, then, stops_early, recompute, ranks):
    case = Adapted("swiglu", ranks, (0.2,), recompute)
    inputs = case.inputs(device, t=(3, 50))
    with set_checkpoint_early_stop(stops_early):
        actual = seeded_step(checkpointed(case.call, then), inputs)
    assert_same_bits(actual, seeded_step(lambda *args: then(case.call(*args)), inputs))


def test_one_checkpoint_inside_another(device):
    inputs = mlp_inputs(device)
    actual = step(checkpointed(checkpointed(xops.swiglu), torch.sin), inputs)
    assert_same_bits(actual, step(lambda *args: xops.swiglu(*args).sin(), inputs))


def test_the_backward_reuses_the_recomputed_memory(device):
    run = functools.partial(step, checkpointed(xops.swiglu), mlp_inputs(device))
    assert ops_run(run)["xops.gated_mlp_backward_"] == 1


def test_a_retained_graph(device):
    inputs = mlp_inputs(device)
    loss = checkpointed(xops.swiglu)(*inputs.values()).sum()
    first = torch.autograd.grad(loss, trained(inputs), retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, trained(inputs)), first)


@pytest.mark.gpu
@pytest.mark.parametrize("then", [lambda y: y, lambda y: xops.rms_norm(y, None)])
def test_while_the_memorys_history_is_recorded(then):
    inputs = mlp_inputs("cuda")
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        actual = step(checkpointed(xops.swiglu, then), inputs)
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert_same_bits(actual, step(lambda *args: then(xops.swiglu(*args)), inputs))


@pytest.mark.parametrize(
    ("ending", "recompute", "products"),
    [("the last op", False, 2), ("the last op", True, 0), ("followed by another", False, 3)],
)
def test_experts_repeat_only_what_the_backward_reads(device, ending, recompute, products):
    case, t, k, d, h = Routed(recompute=recompute), 72, 2, 64, 40
    inputs = case.inputs(device, t=t, k=k, d=d, h=h)
    repeated = flops(checkpointed(case.fused, ENDINGS[ending]), inputs) - flops(case.fused, inputs)
    assert repeated == products * 2 * t * k * d * h


@each_ending
@pytest.mark.parametrize("stops_early", [True, False])
@pytest.mark.parametrize("t", [1, (3, 50)], ids=str)
@pytest.mark.parametrize(
    "case",
    [Routed(), Routed(recompute=True), Routed(transposed=True, ranks=(16, 8))],
    ids=["plain", "recomputed", "adapted"],
)
def test_the_experts_results_stay_the_same(device, then, stops_early, t, case):
    inputs = case.inputs(device, t=t, o=24, routing="skipped")
    with set_checkpoint_early_stop(stops_early):
        actual = step(checkpointed(case.fused, then), inputs)
    assert_same_bits(actual, step(lambda *args: then(case.fused(*args)), inputs))


@each_ending
def test_experts_with_an_unfused_gate(device, then):
    case = Routed(GATES["gpt_oss"], True, (16, 8))
    inputs = case.inputs(device, t=(3, 50), o=24, routing="skipped")
    actual = step(checkpointed(case.fused, then), inputs)
    assert_same_bits(actual, step(lambda *args: then(case.fused(*args)), inputs))


def test_the_experts_backward_reuses_the_recomputed_memory(device):
    run = functools.partial(step, checkpointed(xops.moe_swiglu), Routed().inputs(device))
    assert ops_run(run)["xops.experts_backward_"] == 1


@pytest.mark.parametrize("kind", ["qkv", "swiglu"])
def test_trained_parameters_pass_by_the_checkpoints_hooks(device, kind):
    """Those take the host several microseconds for each tensor."""
    case = Adapted(kind)
    plain = case.inputs(device)
    parameters = {
        name: torch.nn.Parameter(value) if value is not None and value.requires_grad else value
        for name, value in plain.items()
    }
    seen = []
    with mock.patch.dict(
        _allowed_determinism_checks_to_fns, default=lambda x: seen.append(x.shape)
    ):
        actual = step(checkpointed(case.call), parameters)
    assert seen
    assert not set(seen) & {value.shape for value in trained(parameters)[1:]}
    assert_same_bits(actual, step(case.call, plain))


def test_a_parameter_whose_values_are_exchanged_for_the_forward(device):
    """As a hook does that adds noise to a weight, or rounds it."""
    case = Adapted("qkv")
    plain = case.inputs(device)
    name = list(plain)[-1]
    parameter = torch.nn.Parameter(torch.zeros_like(plain[name]))

    def exchanging(*args):
        own, parameter.data = parameter.data, plain[name].detach()
        try:
            return case.call(*args)
        finally:
            parameter.data = own

    actual = step(checkpointed(exchanging), plain | {name: parameter})
    assert_same_bits(actual, step(case.call, plain))
