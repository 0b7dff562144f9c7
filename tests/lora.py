"""Adapted projections and MLPs: their inputs, and both forms as functions of those inputs."""

import contextlib
import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import xops
from tests.inputs import mlp_inputs, qkv_inputs, tensor
from xops._ops.activation import SILU
from xops._ops.dropout import LEVELS, dropped
from xops.functional.layers import Layer, draw_seed, mlp
from xops.testing import assert_matches


@contextlib.contextmanager
def same_masks(x):
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        torch.manual_seed(7)
        yield


@dataclass(frozen=True)
class Adapted:
    kind: str  # linear, qkv, swiglu or geglu
    ranks: tuple[tuple[int, ...], ...] = ((16,), (8,), (20,))  # for each projection
    dropouts: tuple[float, ...] = (0.0,)  # for the adapters in turn
    recompute: bool = False
    scale: float = 1.0  # for all adapters, beside a factor for each

    @property
    def count(self):
        return 1 if self.kind == "linear" else 3

    def inputs(
        self, device, dtype=torch.bfloat16, adapter_dtype=None, trained="xab", factors="contiguous",
        **options,
    ):  # fmt: skip
        """x, three weights, three biases, and then A and B of each adapter.

        `trained` holds names, or "a" and "b" for all such factors.
        """
        trained = tuple(trained)
        if self.kind.endswith("glu"):
            inputs = mlp_inputs(device, dtype, trained=trained, **options)
        else:
            inputs = qkv_inputs(device, dtype, trained=trained, **options)
            inputs |= dict.fromkeys(["wk", "wv", "bk", "bv"] if self.count == 1 else [])
        for p, weight in enumerate(list(inputs.values())[1 : 1 + self.count]):
            for j, rank in enumerate(self.ranks[p]):
                for name, shape in {"a": (rank, weight.shape[1]), "b": (len(weight), rank)}.items():
                    key, scale = f"{name} {p}.{j}", max(1, shape[1]) ** -0.5
                    grad = name in trained or key in trained
                    inputs[key] = tensor(
                        shape, device, adapter_dtype or dtype, factors, scale, grad
                    )
        return inputs

    def adapters(self, factors):
        pairs = enumerate(zip(factors[::2], factors[1::2], strict=True))
        every = [
            xops.LoRA(a, b, self.scale * (0.7 + 0.1 * i), self.dropouts[i % len(self.dropouts)])
            for i, (a, b) in pairs
        ]
        ends = list(itertools.accumulate(map(len, self.ranks[: self.count]), initial=0))
        return [every[begin:end] for begin, end in itertools.pairwise(ends)]

    def call(self, x, *rest):
        weights, biases, adapters = rest[:3], rest[3:6], self.adapters(rest[6:])
        if self.kind == "linear":
            return xops.lora_linear(x, weights[0], adapters[0], biases[0])
        if self.kind == "qkv":
            return torch.cat(xops.lora_qkv(x, weights, adapters, biases), dim=-1)
        function = xops.lora_swiglu if self.kind == "swiglu" else xops.lora_geglu
        return function(x, weights, adapters, biases, recompute=self.recompute)

    def fused(self, x, *rest):
        with same_masks(x):
            return self.call(x, *rest)

    def eager(self, x, *rest):
        """As PEFT computes it, with the masks that `fused` draws."""
        adapters, streams, seed = self.adapters(rest[6:]), itertools.count(), None
        if any(self.dropouts):
            with same_masks(x):
                seed = draw_seed(x.device)

        def layer(p, x):
            y = total = F.linear(x, rest[p], rest[3 + p])
            for (a, b, scale, dropout), stream in zip(adapters[p], streams, strict=False):
                kept = x.to(a.dtype)
                if dropout:
                    sizes = x.shape[:-1].numel(), x.shape[-1]
                    mask = dropped(seed, stream, round(dropout * LEVELS), *sizes)
                    kept = kept.masked_fill(mask.view(x.shape), 0) / (1 - dropout)
                total = total + F.linear(F.linear(kept, a), b) * scale
            return total.to(y.dtype)

        if not self.kind.endswith("glu"):
            return torch.cat([layer(p, x) for p in range(self.count)], dim=-1)
        act = F.silu if self.kind == "swiglu" else F.gelu
        return layer(2, act(layer(0, x)) * layer(1, x))

    def check(self, *args, autocast=None, draws=2, **options):
        inputs = [self.inputs(*args, **options) for _ in range(draws)]
        assert_matches(self.fused, self.eager, *inputs, autocast=autocast)


def residual_mlp(case, residual, x, *rest):
    """residual + case.call(x, *rest) from one op, as a patched model computes it."""
    layers = list(map(Layer, rest[:3], rest[3:6], case.adapters(rest[6:])))
    return mlp(x, layers, SILU, case.recompute, residual)
