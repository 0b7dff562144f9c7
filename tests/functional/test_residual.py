"""The residual that patched models add in the gated MLP's last product."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import xops
from tests.inputs import LAYOUTS, NAMES, tensor
from tests.lora import Adapted, residual_mlp, same_masks
from tests.support import assert_same_bits, constrained, kernel_names, step

PLAIN = Adapted("swiglu", ((),) * 3)


def with_residual(case, device, dtype=torch.bfloat16, layout="contiguous", **options):
    inputs = case.inputs(device, dtype, **{"trained": (*NAMES, "a", "b")} | options)
    shape = (*inputs["x"].shape[:-1], len(inputs["w3"]))
    return {"residual": tensor(shape, device, dtype, layout)} | inputs


def assert_as_a_separate_add(case, inputs, wrap=lambda function: function):
    with same_masks(inputs["x"]):
        fused = step(wrap(functools.partial(residual_mlp, case)), inputs)
    apart = step(wrap(lambda residual, *rest: case.fused(*rest) + residual), inputs)
    assert_same_bits(fused, apart)


@pytest.mark.parametrize("layout", [*LAYOUTS, "expanded"])
@pytest.mark.parametrize("o", [64, 77])
def test_any_layout(device, dtype, layout, o):
    assert_as_a_separate_add(PLAIN, with_residual(PLAIN, device, dtype, layout, t=(3, 40), o=o))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("ranks", [((),) * 3, ((16,), (), (20, 8))], ids=str)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_with_adapters_and_checkpointing(device, recompute, ranks, checkpointed):
    def wrap(function):
        def again(*args):
            return checkpoint(lambda *args: function(*args).sin(), *args, use_reentrant=False)

        return again if checkpointed else function

    case = Adapted("swiglu", ranks, (0.2,), recompute)
    assert_as_a_separate_add(case, with_residual(case, device), wrap)


def test_when_nothing_else_needs_a_gradient(device):
    assert_as_a_separate_add(PLAIN, with_residual(PLAIN, device, trained=()))


@pytest.mark.gpu
def test_inference_in_chunks():
    with torch.no_grad():
        residual, *rest = with_residual(PLAIN, "cuda", t=30000, h=4096).values()
        assert_same_bits(residual_mlp(PLAIN, residual, *rest), PLAIN.call(*rest) + residual)


def test_a_wrong_shape_is_named(device):
    _, *rest = with_residual(PLAIN, device).values()
    with pytest.raises(ValueError, match=r"residual has shape \[72, 8\], expected \[72, 64\]"):
        residual_mlp(PLAIN, tensor((72, 8), device), *rest)


@pytest.mark.hopper
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("t", [1, 296, 5000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_tile(dtype, t, splits):
    kind, inputs = xops._C.Kind.linear, with_residual(PLAIN, "cuda", dtype, t=t, h=264, o=1128)
    for tile in range(len(xops._C.tiles(kind))):
        for multicast in xops._C.Multicast.__members__.values():
            with constrained(kind, tile=tile, multicast=multicast, splits=splits):
                assert_as_a_separate_add(PLAIN, inputs)


@pytest.mark.hopper
def test_it_takes_no_launch_of_its_own():
    inputs = with_residual(PLAIN, "cuda", t=2048, d=1024, h=2048).values()
    assert len(kernel_names(lambda: residual_mlp(PLAIN, *inputs))) == 2
