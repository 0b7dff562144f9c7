"""Recognises an RMSNorm."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xops._ops.errors import FLOAT_TYPES
from xops.patching.reading.probes import Experiment, Probe, Unsupported, agree
from xops.patching.reading.sandbox import Finding, Findings, Sandbox

DtypePair = tuple[torch.dtype, torch.dtype]  # of x and of the weight, or of x twice
_ANY_WIDTH = 23  # for a norm without a weight; a prime, so that no groups divide it


@dataclass(frozen=True)
class NormForm:
    weight: str | None  # the attribute's name
    eps: float
    offset: float
    result_dtypes: dict[DtypePair, torch.dtype]
    changed_by_autocast: tuple[DtypePair, ...]


class _NormSandbox(Sandbox):
    def tensor(self, value: Tensor, name: str, owner_place: str) -> Any:
        if owner_place != "module" or self.name not in (None, name):
            raise Unsupported("has more parameters than one weight")
        if value.shape != self.weight.exact.shape:
            raise Unsupported(f"has a {name} that is not one value for each column")
        self.name: str | None = name
        return self.weight

    def recognise(self) -> NormForm:
        formulas, result_dtypes, changed = set(), {}, []
        ranks = itertools.cycle([(15,), (3, 1, 5), (5, 3)])
        for pair in itertools.product(FLOAT_TYPES, FLOAT_TYPES):
            experiment = Experiment()
            y, *formula = self._formula(experiment, pair, next(ranks))
            formulas.add(tuple(formula))
            result_dtypes[pair] = y.claimed
            changed += [pair] if experiment.depends_on_autocast else []
        if len(formulas) > 1:
            raise Unsupported("depends on its input's dtype or shape")
        name, eps, offset = formulas.pop()
        return NormForm(name, eps, offset, result_dtypes, tuple(changed))

    def _formula(self, experiment: Experiment, pair: DtypePair, tokens: tuple[int, ...]) -> Any:
        module: Any = self.roots["module"]
        tensors = [*module._parameters.values(), vars(module).get("weight")]
        width = next((t.shape[-1] for t in tensors if t is not None and t.dim()), _ANY_WIDTH)
        # Rows of all sizes, so that eps shows.
        scales = torch.logspace(-10, 4, 15, dtype=torch.float64).view(*tokens, 1)
        x = experiment.random((*tokens, width), pair[0], scales)
        self.weight, self.name = experiment.random((width,), pair[1]), None
        y = self.run(x)
        experiment.require_no_rounding_below(*pair)
        if isinstance(y, Probe):
            squares = x.exact.square().mean(-1, keepdim=True)
            offsets = (0.0, 1.0) if self.name else (0.0,)
            for eps, offset in itertools.product([*experiment.numbers, 0.0], offsets):
                gain = self.weight.exact + offset if self.name else 1
                if eps >= 0 and agree(y.exact, x.exact * (squares + eps).rsqrt() * gain):
                    return y, self.name, eps, offset
        raise Unsupported("computes something else than an RMSNorm")


def _find(module: nn.Module, forward: Any) -> Finding:
    sandbox = _NormSandbox(module, forward)
    return sandbox.finding(sandbox.recognise)


find_norm = Findings(_find)
