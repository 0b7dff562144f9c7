"""Routed experts in each form that the op has, their plain PyTorch, and inputs for them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import xops
from tests.inputs import tensor
from tests.references import widen
from tests.support import draws_for
from xops._ops.activation import GELU, GELU_TANH, SILU
from xops._ops.expert_gate import Gate
from xops.functional.experts import routed_experts
from xops.testing import assert_matches

BASE = ("x", "w12", "w3", "scores", "b12", "b3")
FACTORS = ("lora_a12", "lora_b12", "lora_a3", "lora_b3")
GATES = {
    "silu": Gate(SILU),
    "gelu": Gate(GELU),
    "gelu_tanh": Gate(GELU_TANH),
    "clamped": Gate(SILU, 1.5),
    "gpt_oss": Gate(SILU, 1.5, 1.702, 1.0, True),
}
_ACTIVATIONS = {SILU: F.silu, GELU: F.gelu, GELU_TANH: lambda x: F.gelu(x, approximate="tanh")}
_SCALES = (0.5, 2.0)
# Multiples of these make gate and up exact in 16 bits.
_STEPS = {"x": 1, "w12": 1 / 8, "b12": 1 / 8, "lora_a12": 1 / 8, "lora_b12": 1 / 4}
BELOW_THE_GATE = tuple(_STEPS)


def choose(routing, tokens, k, count, device):
    """Each token's K ids, which differ unless the routing says otherwise."""
    popularity = torch.rand(*tokens, count, device=device)
    if routing == "uneven":
        popularity += torch.linspace(0, 1, count, device=device)
    experts = popularity.topk(k).indices
    if routing == "one expert":
        experts.fill_(count // 2)
    if routing == "repeated":
        experts.random_(count)
    if routing == "skipped":
        experts += count * (torch.rand(experts.shape, device=device) < 0.4)
    return experts + count if routing == "all skipped" else experts


@dataclass(frozen=True)
class Routed:
    gate: Gate = GATES["silu"]
    transposed: bool = False
    ranks: tuple = (0, 0)
    recompute: bool = False

    def inputs(
        self, device, dtype=torch.bfloat16, t=72, d=64, h=40, o=None, count=5, k=2,
        routing="uneven", biases=("b12", "b3"), trained=BASE + FACTORS, scores_dtype=None,
        **layouts,
    ):  # fmt: skip
        """A clamp's gradient jumps at its limit, and any rounding moves some values across that.

        So where a gradient goes through a clamp, the inputs are such that gate and up are exact.
        """
        is_exact = self.gate.limit and set(trained) & set(BELOW_THE_GATE)
        tokens, o = t if isinstance(t, tuple) else (t,), d if o is None else o

        def draw(name, *shape, own_dtype=dtype):
            is_stack = name[0] in "wl"
            scale = max(1, shape[-1]) ** -0.5 if is_stack else 1.0
            shape = (shape[0], shape[2], shape[1]) if is_stack and self.transposed else shape
            values = tensor(
                shape, device, own_dtype, layouts.get(name, "contiguous"), scale, grad=False
            )
            if is_exact and name in _STEPS:
                values.div_(_STEPS[name]).round_().mul_(_STEPS[name])
            return values.requires_grad_(name in trained)

        inputs = {
            "x": draw("x", *tokens, d),
            "w12": draw("w12", count, 2 * h, d),
            "w3": draw("w3", count, o, h),
            "experts": choose(routing, tokens, k, count, device),
            "scores": draw("scores", *tokens, k, own_dtype=scores_dtype or dtype),
            "b12": draw("b12", count, 2 * h) if "b12" in biases else None,
            "b3": draw("b3", count, o) if "b3" in biases else None,
        }
        for name, rank, width_in, width_out in zip(
            ("12", "3"), self.ranks, (d, h), (2 * h, o), strict=True
        ):
            if any(self.ranks):
                a, b = f"lora_a{name}", f"lora_b{name}"
                inputs[a] = draw(a, count, rank, width_in) if rank else None
                inputs[b] = draw(b, count, width_out, rank) if rank else None
        return inputs

    def fused(self, x, w12, w3, experts, scores, b12=None, b3=None, *factors):
        if self == Routed(recompute=self.recompute):
            return xops.moe_swiglu(x, w12, w3, experts, scores, b12, b3, recompute=self.recompute)
        return routed_experts(
            x, experts, scores, w12, w3, b12, b3, *factors or [None] * 4, self.gate.activation,
            [*self.gate.numbers(), *_SCALES], self.gate.interleaved, self.transposed,
            self.recompute,
        )  # fmt: skip

    def eager(self, x, w12, w3, experts, scores, b12=None, b3=None, *factors):
        """Each expert takes every token, and counts where it is chosen."""
        given = w12, w3, b12, b3, *(factors or [None] * 4)
        w12, w3, b12, b3, a12, f12, a3, f3 = (one if one is None else one.unbind() for one in given)
        activation, limit, slope, up_offset, interleaved = self.gate

        def linear(x, expert, weight, bias, a, b, scale):
            def own(stack):
                return stack[expert].T if self.transposed else stack[expert]

            y = F.linear(x, own(weight), None if bias is None else bias[expert])
            return y if a is None else y + F.linear(F.linear(x, own(a)), own(b)) * scale

        total = 0
        for expert in range(len(w12)):
            both = linear(x, expert, w12, b12, a12, f12, _SCALES[0])
            gate, up = (
                (both[..., ::2], both[..., 1::2]) if interleaved else both.tensor_split(2, -1)
            )
            if limit:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            value = (
                _ACTIVATIONS[activation](gate) if slope == 1 else gate * torch.sigmoid(slope * gate)
            )
            y = linear(value * (up + up_offset), expert, w3, b3, a3, f3, _SCALES[1])
            total = total + widen(y * (scores * (experts == expert)).sum(-1, keepdim=True))
        return total.to(y.dtype)


PLAIN = Routed()


def check_experts(device, case=PLAIN, dtype=torch.bfloat16, autocast=None, **options):
    first = case.inputs(device, dtype, **options)
    choices = [first["experts"].numel() // 2] if first["scores"].requires_grad else []
    count = draws_for(*choices, first["x"].shape[-1], *first["w3"].shape[1:])
    more = (case.inputs(device, dtype, **options) for _ in range(count - 1))
    assert_matches(case.fused, case.eager, first, *more, autocast=autocast)


def check_experts_in_kernels(device, *args, **options):
    """On a GPU, no call may go to the reference kernel."""
    if device == "cpu":
        return check_experts(device, *args, **options)
    before = xops._C.calls_on(xops._C.Tier.reference)
    check_experts(device, *args, **options)
    assert xops._C.calls_on(xops._C.Tier.reference) == before
