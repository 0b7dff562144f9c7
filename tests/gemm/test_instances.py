"""Every compiled kernel, whether or not the planner would choose it for these shapes."""

import itertools

import pytest
import torch

import xops
from tests.inputs import qkv_inputs, tensor
from tests.lora import Adapted
from tests.references import eager_operand_sum, eager_qkv, qkv
from tests.support import check_loss, check_mlp, constrained
from xops.testing import assert_matches

_C = pytest.importorskip("xops._C", reason="needs the compiled extension")
pytestmark = pytest.mark.hopper

each_multicast = pytest.mark.parametrize("multicast", _C.Multicast.__members__.values(), ids=str)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def kernels(*kinds):
    return [(kind, i) for kind in kinds for i in range(len(_C.tiles(kind)))]


KERNELS = kernels(_C.Kind.linear, _C.Kind.gate_up, _C.Kind.gate_up_grad)
MASKED_KERNELS = [(k, i) for k, i in KERNELS if _C.tiles(k)[i].masking != _C.Masking.none]
LOSS_KERNELS = kernels(_C.Kind.dynamic, _C.Kind.softmax)
ORIENTATIONS = ("contiguous", "transposed")


@each_multicast
@each_half
@pytest.mark.parametrize(("kind", "tile"), KERNELS, ids=str)
def test_ragged_tiles_in_each_orientation(kind, tile, multicast, dtype):
    with constrained(kind, tile=tile, multicast=multicast):
        for x, w in itertools.product(ORIENTATIONS, repeat=2):
            check_mlp("cuda", dtype, t=296, d=200, h=328, o=264, x=x, w1=w, w2=w, w3=w)


@pytest.mark.slow
@each_multicast
@pytest.mark.parametrize(("kind", "tile"), KERNELS, ids=str)
def test_many_tiles_for_each_block(kind, tile, multicast):
    with constrained(kind, tile=tile, multicast=multicast):
        check_mlp("cuda", torch.float32, autocast=torch.bfloat16, t=5000, d=456, h=4104, o=840)


@each_multicast
@each_half
@pytest.mark.parametrize(("kind", "tile"), KERNELS, ids=str)
def test_adapters_with_ragged_tiles(kind, tile, multicast, dtype):
    masks = _C.tiles(kind)[tile].masking != _C.Masking.none
    for dropout, w in itertools.product([0.0, 0.3][: 1 + masks], ORIENTATIONS):
        case = Adapted("swiglu", ((16,), (72,), (8, 8)), (dropout,))
        with constrained(kind, tile=tile, multicast=multicast, splits=1 + (w == "transposed")):
            case.check("cuda", dtype, draws=1, t=296, d=264, h=840, o=200, w1=w, w2=w, w3=w)


@pytest.mark.slow
@each_multicast
@pytest.mark.parametrize(("kind", "tile"), MASKED_KERNELS, ids=str)
def test_dropout_with_many_tiles_for_each_block(kind, tile, multicast):
    with constrained(kind, tile=tile, multicast=multicast):
        Adapted("swiglu", dropouts=(0.3,)).check("cuda", draws=1, t=20000, d=840, h=1400)


@each_multicast
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tile", range(len(_C.tiles(_C.Kind.linear))))
def test_operand_sum_and_split_k(tile, multicast, splits):
    with constrained(_C.Kind.linear, tile=tile, multicast=multicast, splits=splits):
        check_mlp("cuda", t=296, d=200, h=328, o=61)
        assert_matches(qkv, eager_qkv, qkv_inputs("cuda", t=296, d=200, widths=(200, 72, 136)))
        for a, b in itertools.product(ORIENTATIONS, repeat=2):
            inputs = {
                "a": tensor((296, 456), "cuda", layout=a),
                "b": tensor((456, 264), "cuda", layout=b),
            }
            assert_matches(xops.gemm_fused_operand_sum, eager_operand_sum, inputs)


@each_multicast
@each_half
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(("kind", "tile"), LOSS_KERNELS, ids=str)
def test_loss_with_full_partial_and_empty_chunks(kind, tile, multicast, splits, dtype, monkeypatch):
    monkeypatch.setattr("xops.functional.cross_entropy.WORKSPACE_BYTES", 1_600_000)
    with constrained(kind, tile=tile, multicast=multicast, splits=splits):
        for weight, trained in zip(ORIENTATIONS, [("x", "weight", "bias"), ()], strict=True):
            sizes = {"t": 1400, "d": 264, "v": 661, "ignored": 0.6, "weight": weight}
            check_loss("cuda", dtype, {"reduction": "none"}, draws=1, trained=trained, **sizes)


@pytest.mark.slow
@each_multicast
@pytest.mark.parametrize(("kind", "tile"), LOSS_KERNELS, ids=str)
def test_loss_with_many_tiles_for_each_block(kind, tile, multicast, monkeypatch):
    monkeypatch.setattr("xops.functional.cross_entropy.WORKSPACE_BYTES", 64 << 20)
    with constrained(kind, tile=tile, multicast=multicast):
        check_loss("cuda", draws=3, t=3000, d=840, v=15001, ignored=0.2)
