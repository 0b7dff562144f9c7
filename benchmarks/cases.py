"""What the MLP benchmark measures."""

import math
import random
from dataclasses import dataclass

import torch

PASSES = ("inference", "forward", "backward", "both")
PRECISIONS = {  # the tensors' dtype, and that of the products
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
    "bf16-autocast": (torch.float32, torch.bfloat16),
    "fp16-autocast": (torch.float32, torch.float16),
}

Shape = tuple[int, int, int]  # T, D, H


@dataclass(frozen=True)
class Case:
    shape: Shape
    passes: tuple[str, ...]
    precision: str = "bf16"
    bias: bool = False
    graph: bool = False
    cold: bool = False  # enough sets of weights take turns that none stays in L2

    def __str__(self) -> str:
        flags = [name for name in ("bias", "graph", "cold") if getattr(self, name)]
        return " ".join(["x".join(map(str, self.shape)), self.precision, *flags])


_VIT = ((9456, 1536, 4096), (4728, 1536, 4096), (4440, 1536, 4096), (4728, 1536, 1024))
_LARGE = ((8192, 4096, 14336), (4096, 2048, 8192), (9456, 1536, 4096))
_SMALL = ((4096, 576, 1536), (512, 768, 2048))
_DECODERS = ((4096, 14336), (2048, 8192), (896, 4864))
_TOKENS = (1, 8, 32, 64, 65, 96, 128, 129, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_ODD = (
    (257, 1024, 2730),
    (1370, 1024, 2730),
    (8224, 1024, 2730),
    (1370, 1280, 3420),
    (4096, 128, 341),
)
_WHOLE = ("inference", "both")

SUITES = {
    # The shapes and precisions that xFormers published for its SwiGLU.
    "vit": [
        *(
            Case(shape, ("forward", "backward", "both"), precision, bias=True)
            for shape in _VIT
            for precision in ("bf16", "fp16", "fp16-autocast")
        ),
        Case(_VIT[1], ("both",), "fp16-autocast", bias=True, graph=True),
    ],
    "llm": [
        *(Case(shape, _WHOLE) for shape in (*_LARGE, _VIT[3], *_SMALL)),
        *(Case(shape, ("both",), graph=True) for shape in _SMALL),
    ],
    "decode": [
        Case((t, d, h), ("inference",), graph=graph, cold=True)
        for d, h in _DECODERS
        for t in (1, 16, 64)
        for graph in (True, False)
    ],
    "tokens": [Case((t, 2048, 8192), ("inference",), graph=True, cold=True) for t in _TOKENS],
    "odd": [Case(shape, _WHOLE, bias=True) for shape in _ODD],
}


def random_cases(count: int, seed: int) -> list[Case]:
    """Sizes are log-uniform. D is a multiple of 64, and three H in four are too."""
    draw = random.Random(seed)

    def between(low: float, high: float, multiple: int = 1) -> int:
        value = math.exp(draw.uniform(math.log(low), math.log(high)))
        return max(1, round(value / multiple)) * multiple

    cases = []
    for _ in range(count):
        d = between(256, 5120, 64)
        h = between(1.5 * d, 4.5 * d, draw.choice((1, 64, 64, 64)))
        t = between(*draw.choice(((1, 2048), (2048, 16384))))
        cases.append(Case((t, d, h), _WHOLE, bias=draw.random() < 0.5))
    return cases
