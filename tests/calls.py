"""Every public function with one output, its plain form, and inputs for a number of tokens."""

import functools

import torch

import xops
from tests import support
from tests.support import loss_inputs, mlp_inputs, norm_inputs, pack, rope_inputs, tensor
from xops.functional.qkv import qkv


def joined(function, join=torch.column_stack):
    return lambda *args: join(function(*args))


def heads(pair):
    return torch.cat(pair, dim=1)


def loss(**options):
    return (*support.both_losses(**options), loss_inputs)


CALLS = {
    "swiglu": (xops.swiglu, support.eager_swiglu, mlp_inputs),
    "recompute": (functools.partial(xops.swiglu, recompute=True), support.eager_swiglu, mlp_inputs),
    "packed": (xops.swiglu_packed, support.eager_packed, lambda *a, t: pack(mlp_inputs(*a, t=t))),
    "silu_mul": (
        xops.silu_mul,
        support.eager_silu_mul,
        lambda *a, t: {"gate": tensor((t, 48), *a)},
    ),
    "operand_sum": (
        joined(xops.gemm_fused_operand_sum),
        joined(support.eager_operand_sum),
        lambda *a, t: {"a": tensor((t, 48), *a), "b": tensor((48, 56), *a)},
    ),
    "qkv": (joined(qkv), joined(support.eager_qkv), support.qkv_inputs),
    "rms_norm": (xops.rms_norm, support.eager_norm, lambda *a, t: norm_inputs(*a, (t, 48))),
    "add_rms_norm": (
        joined(support.fused_norm),
        joined(support.eager_norm),
        lambda *a, t: norm_inputs(*a, (t, 48), residual="contiguous"),
    ),
    "rope": (
        joined(xops.rope, heads),
        joined(support.eager_rope, heads),
        lambda *a, t: rope_inputs(*a, length=t),
    ),
    "mean_loss": loss(),
    "token_losses": loss(reduction="none", softcap=5.0),
}
