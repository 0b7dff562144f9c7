"""Recognises a gated MLP."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from xops._ops.activation import GELU, GELU_TANH, SILU, activate
from xops._ops.errors import FLOAT_TYPES
from xops.patching.layers import is_linear
from xops.patching.reading.probes import Experiment, Probe, Unsupported, agree
from xops.patching.reading.sandbox import Finding, Findings, Sandbox


@dataclass(frozen=True)
class MlpForm:
    projections: tuple[str, ...]  # gate, up and down; or gate and up packed, and down
    activation: int
    gate_last: bool  # whether the packed gate is the second half
    after: tuple[str, ...]  # the children that then take the result in turn


class _MlpSandbox(Sandbox):
    """Each linear layer gives random values."""

    inner: dict[str, torch.Tensor]  # the results of the layers that took x
    down: str  # the layer that took something else,
    hidden: Probe  # what that was,
    y_values: torch.Tensor  # and its result
    y: Probe | None  # the same, after any children that took it
    after: list[str]

    def recognise(self) -> MlpForm:
        ranks = itertools.cycle([(5,), (2, 1, 3)])
        forms = {self._form(dtype, next(ranks)) for dtype in FLOAT_TYPES}
        if len(forms) > 1:
            raise Unsupported("depends on its input's dtype or shape")
        return forms.pop()

    def call_child(self, child: Any, name: str, args: tuple[Any, ...]) -> Any:
        (x,) = args
        if x is self.y:
            self.after.append(name)
            self.y = self.experiment.probe(args[0].exact, args[0].claimed)
            return self.y
        if not is_linear(child):
            return None
        if name in self.inner or self.y is not None:
            raise Unsupported("is not a gated MLP")
        width = child.out_features
        y = self.experiment.random((*x.exact.shape[:-1], width), x.claimed, 3.0)
        if x is self.x:
            self.inner[name] = y.exact.clone()
        else:
            self.down, self.hidden, self.y = name, x, y
            self.y_values = y.exact.clone()
        return y

    def _form(self, dtype: torch.dtype, tokens: tuple[int, ...]) -> MlpForm:
        children = self.roots["module"].children()  # type: ignore[attr-defined]
        width = next(child.in_features for child in children if is_linear(child))
        self.experiment = Experiment()
        self.x = self.experiment.random((*tokens, width), dtype)
        self.inner, self.after, self.y = {}, [], None
        x_values, result = self.x.exact.clone(), self.run(self.x)
        self.experiment.require_no_rounding_below(dtype)
        if self.y is None or len(self.inner) not in (1, 2):
            raise Unsupported("is not a gated MLP")
        # An activation may have written in place.
        is_intact = torch.equal(self.x.exact, x_values) and torch.equal(self.y.exact, self.y_values)
        if result is not self.y or not is_intact:
            raise Unsupported("does more than a gated MLP")
        names, halves = list(self.inner), list(self.inner.values())
        if len(names) == 1:
            self.check(f"module._modules[{names[0]!r}].out_features == {halves[0].shape[-1]}")
            halves = list(halves[0].tensor_split(2, -1))
        if halves[0].shape == halves[1].shape:
            for activation, order in itertools.product((SILU, GELU, GELU_TANH), (1, -1)):
                gate, up = halves[::order]
                if agree(self.hidden.exact, activate(gate, activation) * up):
                    gate_last = len(names) == 1 and order == -1
                    return MlpForm(
                        (*names[::order], self.down), activation, gate_last, (*self.after,)
                    )
        raise Unsupported("is not gated by SiLU or GELU alone")


def _find(module: nn.Module, forward: Any) -> Finding:
    sandbox = _MlpSandbox(module, forward)
    return sandbox.finding(sandbox.recognise)


find_mlp = Findings(_find)
