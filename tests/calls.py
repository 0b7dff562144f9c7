"""Every public function with one output, its plain form, and inputs for a number of tokens."""

import functools

import torch

import xops
from tests.experts import PLAIN
from tests.inputs import loss_inputs, mlp_inputs, norm_inputs, pack, qkv_inputs, rope_inputs, tensor
from tests.lora import Adapted
from tests.references import (
    both_log_probs,
    both_losses,
    eager_norm,
    eager_operand_sum,
    eager_packed,
    eager_qkv,
    eager_rope,
    eager_silu_mul,
    eager_swiglu,
    fused_norm,
    qkv,
)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def joined(function, join=torch.column_stack):
    return lambda *args: join(function(*args))


def heads(pair):
    return torch.cat(pair, dim=1)


def loss(**options):
    return (*both_losses(**options), loss_inputs)


def adapted(kind):
    case = Adapted(kind)
    return case.call, case.eager, case.inputs


CALLS = {
    "swiglu": (xops.swiglu, eager_swiglu, mlp_inputs),
    "recompute": (functools.partial(xops.swiglu, recompute=True), eager_swiglu, mlp_inputs),
    "packed": (xops.swiglu_packed, eager_packed, lambda *a, t: pack(mlp_inputs(*a, t=t))),
    "silu_mul": (
        xops.silu_mul,
        eager_silu_mul,
        lambda *a, t: {"gate": tensor((t, 48), *a)},
    ),
    "operand_sum": (
        joined(xops.gemm_fused_operand_sum),
        joined(eager_operand_sum),
        lambda *a, t: {"a": tensor((t, 48), *a), "b": tensor((48, 56), *a)},
    ),
    "qkv": (joined(qkv), joined(eager_qkv), qkv_inputs),
    "lora_qkv": adapted("qkv"),
    "lora_swiglu": adapted("swiglu"),
    "moe_swiglu": (xops.moe_swiglu, PLAIN.eager, PLAIN.inputs),
    "rms_norm": (xops.rms_norm, eager_norm, lambda *a, t: norm_inputs(*a, (t, 48))),
    "add_rms_norm": (
        joined(fused_norm),
        joined(eager_norm),
        lambda *a, t: norm_inputs(*a, (t, 48), residual="contiguous"),
    ),
    "rope": (
        joined(xops.rope, heads),
        joined(eager_rope, heads),
        lambda *a, t: rope_inputs(*a, length=t),
    ),
    "mean_loss": loss(),
    "token_losses": loss(reduction="none", softcap=5.0),
    "log_probs": (*map(joined, both_log_probs(temperature=0.7)), loss_inputs),
}
