"""Random shapes, strides and dtypes on a GPU, with a guard band on both sides of every allocation.

    python -m tests.soak --cases 2000

PyTorch takes another allocator only before its first allocation, so this is a program of its own.
"""

import argparse
import ctypes
import functools
import math
import os
import random

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import set_checkpoint_early_stop

import xops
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
    both_losses,
    eager_norm,
    eager_operand_sum,
    eager_packed,
    eager_rope,
    eager_silu_mul,
    eager_swiglu,
    fused_norm,
)
from tests.support import draws_for
from xops.functional import cross_entropy
from xops.testing import assert_all_accurate, evaluate, limit_tier

POISON = 0xFF  # NaN in every floating-point type, so that an unwritten or stray element shows
GUARD = 512
KINDS = (*["mlp"] * 3, *["lora"] * 3, "packed", "mul", "sum", "norm", "rope", "loss")
ELEMENTS = 24_000_000  # in a case's largest matrix over all draws; each costs some 400 bytes


class Arena:
    """Hands out poisoned memory from one block, and reuses none of it within a case."""

    def __init__(self, size):
        self.size, self.base, self.used, self.spans, self.live = size, None, GUARD, [], set()
        pointer, int_, size_t = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
        self.callbacks = (
            ctypes.CFUNCTYPE(pointer, size_t, int_, pointer)(self.allocate),
            ctypes.CFUNCTYPE(None, pointer, size_t, int_, pointer)(self.free),
        )
        addresses = (ctypes.cast(callback, pointer).value for callback in self.callbacks)
        torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))
        torch.cuda.init()
        base = pointer()
        runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
        assert runtime.cudaMalloc(ctypes.byref(base), size_t(size)) == 0
        self.base = base.value
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.base, False),
            "version": 2,
        }
        self.bytes = torch.as_tensor(self, device="cuda").fill_(POISON)

    def allocate(self, size, _device, _stream):
        if size == 0:
            return None
        start = self.used
        self.used = -(-(start + size + GUARD) // GUARD) * GUARD
        if self.used > self.size:
            print("the arena is full", flush=True)
            os._exit(1)
        self.spans.append((start, start + size))
        self.live.add(start)
        return self.base + start

    def free(self, address, *_):
        if address:
            self.live.remove(address - self.base)

    def check_guards(self):
        starts = [edge for begin, end in self.spans for edge in (begin - GUARD, end)]
        indices = torch.tensor(starts, device="cuda")[:, None] + torch.arange(GUARD, device="cuda")
        assert (self.bytes[indices] == POISON).all(), "a guard band was overwritten"

    def rewind(self):
        """Poisons everything after the last live allocation, and hands it out again."""
        self.spans = [span for span in self.spans if span[0] in self.live]
        kept = -(-(max((end for _, end in self.spans), default=0) + GUARD) // GUARD) * GUARD
        self.bytes[kept : self.used].fill_(POISON)
        self.used = kept


def run_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def size(most):
        value = math.exp(draw.uniform(math.log(4), math.log(most)))
        multiple = draw.choice((1, 8, 64))
        return max(1, round(value / multiple)) * multiple

    def layout():
        return draw.choice((*LAYOUTS, "contiguous", "contiguous"))

    dtype = draw.choice((torch.bfloat16, torch.bfloat16, torch.float16, torch.float32))
    autocast = draw.choice((None, None, None, torch.bfloat16, torch.float16))
    approximate = draw.choice((None, None, "none", "tanh"))
    options = {"approximate": approximate} if approximate else {}
    act = functools.partial(F.gelu, **options) if approximate else F.silu
    t, d, h, o = draw.choice((1, size(300), size(6000))), size(1500), size(3000), size(1500)
    draws = draws_for(d, h, o)
    t = min(t, ELEMENTS // (4 * draws * max(d, h, o)))
    most_draws = ELEMENTS // max(t * max(d, h, o), h * max(d, o))
    kind = draw.choice(KINDS)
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
    ignored = draw.choice((0, 0.5, 0.9))
    cross_entropy.WORKSPACE_BYTES = draw.choice((1 << 30, max(1 << 16, t * (d + h))))

    ranks = tuple(tuple(size(256) for _ in range(draw.choice((0, 1, 1, 1, 2)))) for _ in range(3))
    adapted = Adapted(
        draw.choice(("linear", "qkv", "swiglu")), ranks, (draw.choice((0, 0.1)),), recompute
    )
    lora = {"w1": mlp["w1"], "h": h, "o": o} if adapted.kind == "swiglu" else {"widths": (h, o, d)}
    lora |= {"t": t, "d": d, "x": layouts[0], "factors": layouts[1]}
    adapter_dtype = draw.choice((dtype, torch.float32))

    def make():
        if kind == "lora":
            return adapted.inputs("cuda", dtype, adapter_dtype, **lora)
        if kind == "norm":
            return norm_inputs("cuda", dtype, (t, h), x=layouts[0], residual=layouts[1])
        if kind == "rope":
            return rope_inputs("cuda", dtype, **rope)
        if kind == "loss":
            return loss_inputs("cuda", dtype, t, d, h, ignored, x=layouts[0], weight=layouts[1])
        if kind == "mlp":
            return mlp_inputs("cuda", dtype, t, d, h, o, **mlp)
        if kind == "packed":
            return pack(mlp_inputs("cuda", dtype, t, d, h, o, x=mlp["x"]))
        shapes = ((t, h), (t, h)) if kind == "mul" else ((h, t), (t, d))
        return {
            n: tensor(s, "cuda", dtype, a) for n, s, a in zip("ab", shapes, layouts, strict=True)
        }

    functions = {
        "mlp": (
            functools.partial(
                xops.geglu if approximate else xops.swiglu, recompute=recompute, **options
            ),
            functools.partial(eager_swiglu, act=act),
        ),
        "packed": (
            functools.partial(xops.swiglu_packed, recompute=recompute),
            eager_packed,
        ),
        "mul": (
            functools.partial(xops.gelu_mul if approximate else xops.silu_mul, **options),
            functools.partial(eager_silu_mul, act=act),
        ),
        "lora": (adapted.fused, adapted.eager),
        "sum": (xops.gemm_fused_operand_sum, eager_operand_sum),
        "norm": (fused_norm, eager_norm),
        "rope": [functools.partial(f, interleaved=interleaved) for f in (xops.rope, eager_rope)],
        "loss": both_losses(reduction="none", **loss),
    }[kind]
    tier = draw.choice(("hopper", "hopper", "hopper", "portable"))
    label = f"case {seed}, {kind} {t}x{d}x{h}x{o} {dtype} {autocast} {approximate} {tier}"
    evaluations = []

    def miss(draws):
        for _ in range(draws):
            # An early stop is an exception, which the arena's callbacks cannot pass on.
            with limit_tier(tier), set_checkpoint_early_stop(False):
                evaluations.append(evaluate(*functions, make(), autocast=autocast))
        try:
            assert_all_accurate(evaluations)
        except AssertionError as error:
            return f"{label}: {error}"
        return None

    # Among thousands of comparisons of two random errors, a few exceed the rule by chance. Such a
    # case gets more draws, and the same rule then judges them together with the one that missed.
    if first := miss(draws):
        print(f"drawing more for {first}", flush=True)
    return first and miss(min(32 * draws, most_draws) - draws)


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first case")
    args = parser.parse_args()
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or xops pools its small allocations
    arena = Arena(12 << 30)
    failures, live_counts = 0, []
    for seed in range(args.first, args.first + args.cases):
        if failure := run_case(seed):
            print(failure, flush=True)
            failures += 1
        arena.check_guards()
        arena.rewind()
        live_counts.append(len(arena.live))
    # cuBLAS allocates its workspaces during the first cases.
    leaked = live_counts[-1] - live_counts[len(live_counts) // 2]
    print(
        f"{args.cases} cases, {failures} mismatches, {leaked} leaks, guard bands intact",
        flush=True,
    )
    # Leaves at once: at a normal exit, PyTorch frees memory after the callbacks are gone.
    os._exit(int(failures > 0 or leaked > 0))


if __name__ == "__main__":
    main()
