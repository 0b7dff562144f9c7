"""Draws a call of any public function, and judges it by the accuracy rule."""

import contextlib
import dataclasses
import functools
import math
import os
import random
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import set_checkpoint_early_stop

import xops
from tests.experts import BASE, FACTORS, GATES, Routed
from tests.inputs import (
    BIASES,
    LAYOUTS,
    NAMES,
    loss_inputs,
    mlp_inputs,
    norm_inputs,
    pack,
    rope_inputs,
    tensor,
)
from tests.lora import Adapted
from tests.references import (
    both_log_probs,
    both_losses,
    eager_norm,
    eager_operand_sum,
    eager_packed,
    eager_rope,
    eager_silu_mul,
    eager_swiglu,
    fused_norm,
)
from tests.support import draws_for, on_tier
from xops.functional import cross_entropy
from xops.testing import assert_matches

PRODUCTS = (*["mlp"] * 3, *["lora"] * 3, "packed", "sum", "token losses", "reduced loss")
PRODUCTS += ("log-probs",)
KINDS = (*PRODUCTS, "mul", "norm", "rope")
# In a case's largest matrix over all draws; each costs some 400 bytes.
ELEMENTS = {"cuda": 24_000_000, "cpu": 200_000}


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    label: str
    fused: Callable
    eager: Callable
    make_inputs: Callable
    draws: int
    autocast: torch.dtype | None
    tier: str
    pools_scratch: bool  # without the pool, each small allocation has guard bands of its own
    workspace: int
    is_order_alone: bool  # fp32 products without dropout, whose errors come from the order of sums


def _fit(draws, t, widths, elements):
    """Sizes that leave room for this many draws."""
    while draws(t, *widths) * max(widths) * max(4 * t, sorted(widths)[1]) > elements:
        if 4 * t > max(widths):
            t = -(-t // 2)
        else:
            widths = [-(-width // 2) if width == max(widths) else width for width in widths]
    return t, *widths


def _size(draw, most, multiples=(1, 8, 64)):
    value = math.exp(draw.uniform(math.log(4), math.log(most)))
    multiple = draw.choice(multiples)
    return max(1, round(value / multiple)) * multiple


def _draw_experts(seed, device):
    """Only 16-bit cases of whole 16-byte rows, since all others run plain PyTorch."""
    draw = random.Random(seed)
    gate = draw.choice(("silu", "silu", *GATES))
    ranks = draw.choice(((0, 0), (0, 0), (_size(draw, 128, [8]), draw.choice((0, 16)))))
    routed = Routed(GATES[gate], draw.random() < 0.3, ranks, draw.random() < 0.25)
    count, t = _size(draw, 64, [1]), draw.choice((1, _size(draw, 300), _size(draw, 6000)))
    widths = [_size(draw, 1500, (8, 64)) for _ in range(3)]
    k = draw.randint(1, min(8, count))

    def draws(t, *widths):
        return draws_for(t * k // 2, *widths, *filter(None, ranks))

    t, *widths = _fit(draws, t, widths, ELEMENTS[device] // count)
    d, h, o = (-(-width // 8) * 8 for width in widths)
    # With few tokens and many draws, the weights alone could fill the arena.
    each = draws(t, d, h, o) * (
        (2 * h + ranks[0]) * (d + ranks[0]) + (o + ranks[1]) * (h + ranks[1])
    )
    count = max(k, min(count, 2 * ELEMENTS["cuda"] // each))
    dtype, autocast = draw.choice(
        ((torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16))
    )
    options = {
        "routing": draw.choice(("uneven", "uneven", "one expert", "repeated", "skipped")),
        "biases": draw.sample(("b12", "b3"), draw.randint(0, 2)),
        "trained": draw.choice((BASE + FACTORS, (), draw.sample(BASE + FACTORS, 3))),
        **{name: draw.choice((*LAYOUTS, *["contiguous"] * 4)) for name in BASE},
    }
    pools_scratch, tier = draw.random() < 0.5, "reference"
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        tier = "hopper"
    # With fewer rows, the portable tier may leave a call to plain PyTorch.
    if device == "cuda" and t * k > count and (tier == "reference" or draw.random() < 0.3):
        tier = "portable"
    return Case(
        seed,
        f"case {seed}, experts {t}x{d}x{h}x{o}, {k} of {count}, {dtype} {tier} {routed} {options}",
        routed.fused,
        routed.eager,
        functools.partial(routed.inputs, device, dtype, t, d, h, o, count, k, **options),
        draws=draws(t, d, h, o),
        autocast=autocast,
        tier=tier,
        pools_scratch=pools_scratch,
        workspace=1 << 30,
        is_order_alone=False,
    )


def draw_case(seed, device):
    if seed % 10 == 9:
        return _draw_experts(seed, device)
    draw = random.Random(seed)
    size = functools.partial(_size, draw)

    def layout():
        return draw.choice((*LAYOUTS, "contiguous", "contiguous"))

    kind = draw.choice(KINDS)
    dtype = draw.choice((torch.bfloat16, torch.bfloat16, torch.float16, torch.float32))
    autocast = draw.choice((None, None, None, torch.bfloat16, torch.float16))
    approximate = draw.choice((None, None, "none", "tanh"))
    options = {"approximate": approximate} if approximate else {}
    act = functools.partial(F.gelu, **options) if approximate else F.silu
    ignored = draw.choice((0, 0.5, 0.9))
    ranks = tuple(tuple(size(256) for _ in range(draw.choice((0, 1, 1, 1, 2)))) for _ in range(3))

    def draws(t, *widths):
        """Settled before any result is seen. Few tokens or a low rank leave few free errors."""
        if kind == "reduced loss":
            return draws_for(1)
        if kind in ("token losses", "log-probs"):
            return draws_for(int(t * (1 - ignored)), *widths)
        if kind == "lora":
            return draws_for(t, *widths, *sum(ranks, ()))
        return draws_for(t, *widths) if kind == "norm" else draws_for(*widths)

    t, widths = draw.choice((1, size(300), size(6000))), (size(1500), size(3000), size(1500))
    t, d, h, o = _fit(draws, t, widths, ELEMENTS[device])
    mlp = {
        "biases": draw.sample(BIASES, draw.randint(0, 3)),
        "trained": draw.choice((NAMES, draw.sample(NAMES, draw.randint(0, 4)))),
        **{name: layout() for name in NAMES},
    }
    layouts, recompute = (layout(), layout()), draw.random() < 0.25

    pairs, interleaved = min(size(128), (d + 1) // 2), draw.random() < 0.5
    rope = {"length": 1 + t // 64, "heads": (1 + h % 7, 1 + o % 3), "rotary": 2 * pairs}
    rope |= {"width": 2 * pairs + draw.choice((0, 0, 5, 16)), "q": layouts[0], "cos": layouts[1]}
    loss = draw.choice(({}, {}, {"softcap": 4.0}, {"label_smoothing": 0.1}))

    dropouts = (draw.choice((0, 0.1)),)
    adapted = Adapted(draw.choice(("linear", "qkv", "swiglu")), ranks, dropouts, recompute)
    lora = {"w1": mlp["w1"], "h": h, "o": o} if adapted.kind == "swiglu" else {"widths": (h, o, d)}
    lora |= {"t": t, "d": d, "x": layouts[0], "factors": layouts[1]}
    adapter_dtype = draw.choice((dtype, torch.float32))

    def make_inputs():
        if kind == "lora":
            return adapted.inputs(device, dtype, adapter_dtype, **lora)
        if kind == "norm":
            return norm_inputs(device, dtype, (t, h), x=layouts[0], residual=layouts[1])
        if kind == "rope":
            return rope_inputs(device, dtype, **rope)
        if "loss" in kind or kind == "log-probs":
            inputs = loss_inputs(device, dtype, t, d, h, ignored, x=layouts[0], weight=layouts[1])
            inputs["target"][-1].clamp_(min=0)  # the mean of no tokens is NaN
            return inputs
        if kind == "mlp":
            return mlp_inputs(device, dtype, t, d, h, o, **mlp)
        if kind == "packed":
            return pack(mlp_inputs(device, dtype, t, d, h, o, x=mlp["x"]))
        shapes = ((t, h), (t, h)) if kind == "mul" else ((h, t), (t, d))
        return {
            n: tensor(s, device, dtype, a) for n, s, a in zip("ab", shapes, layouts, strict=True)
        }

    functions = {
        "mlp": (
            functools.partial(
                xops.geglu if approximate else xops.swiglu, recompute=recompute, **options
            ),
            functools.partial(eager_swiglu, act=act),
        ),
        "packed": (functools.partial(xops.swiglu_packed, recompute=recompute), eager_packed),
        "mul": (
            functools.partial(xops.gelu_mul if approximate else xops.silu_mul, **options),
            functools.partial(eager_silu_mul, act=act),
        ),
        "lora": (adapted.fused, adapted.eager),
        "sum": (xops.gemm_fused_operand_sum, eager_operand_sum),
        "norm": (fused_norm, eager_norm),
        "rope": [functools.partial(f, interleaved=interleaved) for f in (xops.rope, eager_rope)],
        "token losses": both_losses(reduction="none", **loss),
        "log-probs": both_log_probs(softcap=loss.get("softcap"), temperature=0.8),
        "reduced loss": both_losses(reduction=draw.choice(("mean", "mean", "sum")), **loss),
    }[kind]
    in_16_bits = dtype != torch.float32 or (autocast and kind in PRODUCTS)
    tier = "reference" if device == "cpu" else "portable"
    if tier == "portable" and torch.cuda.get_device_capability() == (9, 0) and in_16_bits:
        tier = draw.choice(("hopper", "hopper", "hopper", "portable"))
    return Case(
        seed,
        f"case {seed}, {kind} {t}x{d}x{h}x{o} {dtype} {autocast} {approximate} {tier}",
        *functions,
        make_inputs,
        draws=draws(t, d, h, o),
        autocast=autocast,
        tier=tier,
        pools_scratch=draw.random() < 0.5,
        workspace=draw.choice((1 << 30, max(1 << 16, t * (d + h)))),
        is_order_alone=kind in PRODUCTS and not in_16_bits and not (kind == "lora" and dropouts[0]),
    )


def _miss(case):
    """What breaks the accuracy rule, if anything. The inputs are the same in every run."""
    torch.manual_seed(case.seed)
    draws = [case.make_inputs() for _ in range(case.draws)]
    apart = {} if case.pools_scratch else {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    try:
        with (
            contextlib.nullcontext() if case.tier == "reference" else on_tier(case.tier),
            mock.patch.dict(os.environ, apart),
            mock.patch.object(cross_entropy, "WORKSPACE_BYTES", case.workspace),
            mock.patch.object(cross_entropy, "SMALL_GRADIENT_BYTES", 0),
            # An early stop is an exception, which the arena's callbacks cannot pass on.
            set_checkpoint_early_stop(False),
        ):
            assert_matches(case.fused, case.eager, *draws, autocast=case.autocast)
    except AssertionError as error:
        return str(error)
    return None


def _on_the_cpu(eager):
    def run(*inputs):
        results = eager(*(value if value is None else value.cpu() for value in inputs))
        return tree_map(lambda result: result.to(inputs[0].device), results)

    return run


def judge(case):
    """Why the case fails, or None. Every run has the same inputs and upstream gradients.

    A second run tells a wrong result from one that varies. In fp32, eager's error depends on the
    order in which its library happens to sum, so there eager on the CPU may set the bound too.
    """
    first = _miss(case)
    if first is None:
        return None
    is_repeated = _miss(case) == first
    on_the_cpu = dataclasses.replace(case, eager=_on_the_cpu(case.eager))
    if is_repeated and case.is_order_alone and _miss(on_the_cpu) is None:
        print(f"only eager on the CPU allows {case.label}: {first}", flush=True)
        return None
    again = "the same" if is_repeated else "something else, so the result varies"
    return f"{case.label}: {first} A second run on these inputs gave {again}."
