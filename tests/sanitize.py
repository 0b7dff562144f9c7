"""Runs every kernel on small inputs, for compute-sanitizer. It compares no values.

    compute-sanitizer --tool racecheck python -m tests.sanitize

racecheck cannot take the tests themselves: it aborts in the cuBLAS kernels of their references. For
the other tools, `--portable` adds the experts' kernels that run only beside cuBLAS.
"""

import itertools
import sys

import torch

import xops
from tests.calls import joined
from tests.experts import GATES, Routed
from tests.inputs import loss_inputs, mlp_inputs, norm_inputs, rope_inputs, tensor
from tests.lora import Adapted, residual_mlp
from tests.references import both_log_probs, both_losses, fused_norm
from tests.support import constrained, step
from xops import _C
from xops.testing import limit_tier

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # where only this script is put to the test


def gemms():
    mlp = mlp_inputs(DEVICE, t=296, d=136, h=264)
    loss = loss_inputs(DEVICE, t=296, d=136, v=341)
    for kind, multicast in itertools.product(
        *(e.__members__.values() for e in (_C.Kind, _C.Multicast))
    ):
        if kind.name.startswith("grouped"):
            continue
        in_loss = kind in (_C.Kind.dynamic, _C.Kind.softmax)
        for tile in range(len(_C.tiles(kind))):
            with constrained(kind, tile=tile, multicast=multicast):
                step(*((both_losses()[0], loss) if in_loss else (xops.swiglu, mlp)))
                if kind == _C.Kind.linear:
                    residual_mlp(Adapted("swiglu", ((),) * 3), mlp["x"], *mlp.values())
                if kind == _C.Kind.softmax:
                    step(joined(both_log_probs()[0]), loss)


def adapters():
    case = Adapted("swiglu", ((16,), (72,), (8, 8)), (0.3,))
    inputs = case.inputs(DEVICE, t=296, d=136, h=840)
    for kind in (_C.Kind.linear, _C.Kind.gate_up_grad):
        for tile, multicast in itertools.product(
            range(len(_C.tiles(kind))), _C.Multicast.__members__.values()
        ):
            if _C.tiles(kind)[tile].masking != _C.Masking.none:
                with constrained(kind, tile=tile, multicast=multicast):
                    step(case.call, inputs)


def experts_in_fp16():
    case = Routed(ranks=(16, 8))
    step(case.fused, case.inputs(DEVICE, torch.float16, routing="skipped"))


def experts():
    case = Routed(ranks=(16, 8))
    inputs = case.inputs(DEVICE, t=600, d=136, h=264, routing="skipped")
    kinds = _C.Kind.grouped_linear, _C.Kind.grouped_gate_up, _C.Kind.grouped_gate_up_grad
    for kind, multicast in itertools.product(kinds, _C.Multicast.__members__.values()):
        for tile in range(len(_C.tiles(kind))):
            with constrained(kind, tile=tile, multicast=multicast):
                step(case.fused, inputs)
                if kind == _C.Kind.grouped_gate_up:  # which gathers x if it has no adapters
                    xops.moe_swiglu(
                        *[inputs[name] for name in ("x", "w12", "w3", "experts", "scores")]
                    )
    case = Routed(GATES["gpt_oss"], transposed=True)
    step(case.fused, case.inputs(DEVICE, routing="one expert"))
    experts_in_fp16()
    xops.moe_swiglu(*Routed().inputs(DEVICE, t=1, routing="skipped", trained=()).values())


def row_kernels():
    for dtype in (torch.bfloat16, torch.float32):
        for rows, width in ((300, 64), (600, 4096), (9, 341), (3, 20000), (3, 5001)):
            inputs = norm_inputs(DEVICE, dtype, (rows, width), residual="contiguous")
            step(lambda *args: fused_norm(*args)[0], inputs)
        for rotary in (32, 6):
            inputs = rope_inputs(DEVICE, dtype, rotary=rotary)
            step(lambda *args: xops.rope(*args)[0], inputs)
        step(xops.silu_mul, {"gate": tensor((9, 682), DEVICE, dtype)})
    for options in ({"label_smoothing": 0.1}, {"logit_scale": 40.0}):
        step(both_losses(**options)[0], loss_inputs(DEVICE, t=40, v=5003))
    step(both_losses()[0], loss_inputs(DEVICE, t=40, d=136))
    step(joined(both_log_probs()[0]), loss_inputs(DEVICE, torch.float16, t=40, v=5003))
    case = Adapted("swiglu", dropouts=(0.3,))
    step(case.call, case.inputs(DEVICE, torch.float16))


if __name__ == "__main__":
    gemms()
    adapters()
    experts()
    row_kernels()
    if "--portable" in sys.argv:
        with limit_tier("portable"):
            experts_in_fp16()
    torch.get_device_module(DEVICE).synchronize()
    print(f"ran every call on {DEVICE}")
