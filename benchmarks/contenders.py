"""xops and its peers, each set up to run one case in the way that suits it best."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import xops
from benchmarks.cases import PRECISIONS, Case
from benchmarks.timing import Job

DEFAULT = ("xops", "eager", "compile", "liger", "quack", "gemms")
OTHERS = (
    "xops-packed",
    "xops-module",
    "xops-compile",
    "xops-recompute",
    "xops-geglu",
    "xops-geglu-tanh",
)
_COLD_BYTES = 256 << 20  # five times an H100's L2


def eager(
    x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor,
    b1: Tensor | None = None, b2: Tensor | None = None, b3: Tensor | None = None,
    gated: Callable[[Tensor, Tensor], Tensor] = lambda gate, up: F.silu(gate) * up,
) -> Tensor:  # fmt: skip
    return F.linear(gated(F.linear(x, w1, b1), F.linear(x, w2, b2)), w3, b3)


def _quack(x: Tensor, w12: Tensor, w3: Tensor, *biases: Tensor) -> Tensor:
    from quack.mlp import mlp_func

    y: Tensor = mlp_func(x, w12, w3, "swiglu", *biases)  # reads w12's rows as interleaved
    return y


def _function(name: str) -> tuple[Callable[..., Tensor], bool]:
    """The contender, and whether it takes the gate and up projections packed."""
    if name == "liger":
        from liger_kernel.ops import LigerSiLUMulFunction

        return functools.partial(eager, gated=LigerSiLUMulFunction.apply), False
    if name.endswith("compile"):
        source = eager if name == "compile" else xops.swiglu
        return torch.compile(source, fullgraph=True, dynamic=False), False
    functions: dict[str, Callable[..., Tensor]] = {
        "eager": eager,
        "quack": _quack,
        "xops": xops.swiglu,
        "xops-geglu": xops.geglu,
        "xops-geglu-tanh": functools.partial(xops.geglu, approximate="tanh"),
        "xops-packed": xops.swiglu_packed,
        "xops-recompute": functools.partial(xops.swiglu, recompute=True),
    }
    return functions[name], name in ("quack", "xops-packed")


@dataclass(frozen=True)
class Problem:
    """A case on a device. It draws the tensors, with a variance of 1 for every activation."""

    case: Case
    device: str

    @property
    def weight_sets(self) -> int:
        _, d, h = self.case.shape
        return min(64, 1 + _COLD_BYTES // (6 * d * h)) + 1 if self.case.cold else 1

    def random(self, *shape: int, scale: float = 1.0, computed: bool = False) -> Tensor:
        dtype = PRECISIONS[self.case.precision][computed]
        values = torch.randn(shape, device=self.device).mul_(scale).to(dtype)
        return values.requires_grad_(not computed)

    def weights(self, packed: bool, computed: bool = False) -> list[Tensor]:
        _, d, h = self.case.shape
        shapes = [(2 * h, d), (d, h)] if packed else [(h, d), (h, d), (d, h)]
        weights = [self.random(*s, scale=s[1] ** -0.5, computed=computed) for s in shapes]
        biased = self.case.bias and not computed
        return weights + [self.random(s[0], scale=0.1) for s in shapes if biased]

    def jobs(self, name: str) -> dict[str, Job]:
        """The contender's job for each pass."""
        return self._products() if name == "gemms" else self._block(name)

    def _calls(self, name: str, x: Tensor) -> list[tuple[Callable[[], Tensor], list[Tensor]]]:
        """For each set of weights, a forward call and the tensors to differentiate it by."""
        if name == "xops-module":
            _, d, h = self.case.shape
            modules = [
                xops.SwiGLU(d, h, bias=self.case.bias, device=self.device, dtype=x.dtype)
                for _ in range(self.weight_sets)
            ]
            return [(functools.partial(m, x), [x, *m.parameters()]) for m in modules]
        function, packed = _function(name)
        sets = [[x, *self.weights(packed)] for _ in range(self.weight_sets)]
        return [(functools.partial(function, *inputs), inputs) for inputs in sets]

    def _block(self, name: str) -> dict[str, Job]:
        t, d, _ = self.case.shape
        stored, computed = PRECISIONS[self.case.precision]
        dy = self.random(t, d, computed=True)
        calls = itertools.cycle(self._calls(name, self.random(t, d)))

        def forward() -> tuple[Tensor, list[Tensor]]:
            call, inputs = next(calls)
            if stored == computed:
                return call(), inputs
            with torch.autocast(self.device, computed):
                return call(), inputs

        def backward(count: int) -> Callable[[], object]:
            graphs = [forward() for _ in range(count)]
            return lambda: torch.autograd.grad(*graphs.pop(), dy)

        return {
            "inference": lambda _: forward,
            "forward": lambda _: forward,
            "backward": backward,
            "both": lambda _: lambda: torch.autograd.grad(*forward(), dy),
        }

    def _products(self) -> dict[str, Job]:
        """The block's matrix products alone through cuBLAS, packed so that they are fewest."""
        t, d, h = self.case.shape
        x, dy, hidden, dpair = (self.random(t, width, computed=True) for width in (d, d, h, 2 * h))
        sets = itertools.cycle([self.weights(True, True) for _ in range(self.weight_sets)])

        def job(forward: bool, backward: bool) -> Job:
            def run() -> None:
                w12, w3 = next(sets)
                if forward:
                    torch.mm(x, w12.T)
                    torch.mm(hidden, w3.T)
                if backward:
                    for a, b in ((dy, w3), (dy.T, hidden), (dpair, w12), (dpair.T, x)):
                        torch.mm(a, b)

            return lambda _: run

        return {
            "inference": job(True, False),
            "forward": job(True, False),
            "backward": job(False, True),
            "both": job(True, True),
        }
