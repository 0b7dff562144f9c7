"""Recognises routed experts whose weights are stacked as transformers stacks them.

Their gate is read as an MLP is. No probe can follow the routing, so that has to be transformers'
own code, and is tried on tiny weights.
"""

import inspect
import itertools
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from xops._ops.activation import GELU, GELU_TANH, SILU
from xops._ops.errors import FLOAT_TYPES
from xops._ops.expert_gate import Gate
from xops._ops.tensors import Maybe
from xops.functional.experts import routed_experts
from xops.patching.reading.probes import Experiment, Unsupported, agree
from xops.patching.reading.sandbox import Finding, Findings, Sandbox

WEIGHTS = ("gate_up_proj", "down_proj")
BIASES = ("gate_up_proj_bias", "down_proj_bias")
OTHER_FORM = "does not take x, ids and scores for weights that are stacked as in transformers"
_UNKNOWN = "has an implementation that xops does not know"
_INTERFACE = "transformers.integrations.moe"
_WIDTH = 8  # of the tiny weights
_NO_FACTORS = (None,) * 4


@dataclass(frozen=True)
class ExpertsForm:
    gate: Gate
    count: int
    arguments: tuple[str, ...]  # the names of x, the ids and the scores
    has_bias: bool = False
    transposed: bool = False
    # The ids after the last expert that pass x on as it is. They have unused rows in gate_up_proj.
    identities: int = 0

    def compute(
        self, inputs: list[Tensor], parameters: list[Any], factors: tuple[Maybe, ...] = _NO_FACTORS,
        scales: tuple[float, ...] = (1.0, 1.0), recompute: bool = False,
    ) -> Any:  # fmt: skip
        (x, experts, scores), (w12, *others), gate = inputs, parameters, self.gate
        y = routed_experts(
            *inputs, w12[: self.count] if self.identities else w12, *others, *factors,
            gate.activation, [*gate.numbers(), *scales], gate.interleaved, self.transposed,
            recompute,
        )  # fmt: skip
        if not self.identities:
            return y
        return y + x * scores.where(experts >= self.count, 0).sum(1, keepdim=True)


def _home(function: Any) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__"))


def has_stacked_experts(module: nn.Module, forward: Any) -> bool:
    if _home(forward) == _INTERFACE:
        return True
    stacks = map(module._parameters.get, WEIGHTS)
    return all(stack is not None and stack.dim() == 3 for stack in stacks)


class _ExpertsSandbox(Sandbox):
    def recognise(self) -> ExpertsForm:
        real, forward = self.roots["module"], self.roots["function"]
        self.check(f"function is {self.constant(forward)}")
        for members in ("_modules", "_parameters", "_buffers"):
            self.check(f"len(module.{members}) == {len(getattr(real, members))}")
        for name, value in vars(real).items():  # the switches that a later release may read
            if type(value) is bool and name.startswith(("has_", "is_")):
                self.check(f"module.{name} is {value}")
        recognise = self._by_interface if _home(forward) == _INTERFACE else self._by_forward
        return recognise(self.enter(real, "module"), forward)

    def _by_interface(self, module: Any, forward: Any) -> ExpertsForm:
        """The forward calls the implementation that the model's configuration names."""
        if not module.has_gate:
            raise Unsupported("has no gate")
        parts = inspect.getclosurevars(forward).nonlocals
        own, interface = parts["original_forward"], parts["experts_interface"]
        gate, names = self._gate(module._apply_gate), tuple(inspect.signature(own).parameters)[1:]
        form = ExpertsForm(gate, module.num_experts, names, module.has_bias, module.is_transposed)
        functions = {None: own, "eager": own} if self._is_from_transformers(own) else {}
        for name, function in dict(interface).items():  # generate() switches between them
            self.check(f"{self.constant(interface)}[{name!r}] is {self.constant(function)}")
            if _home(function) == _INTERFACE and self._is_from_transformers(function):
                functions[name] = function
        known = tuple(name for name, function in functions.items() if self._agrees(function, form))
        if not self.check(f"module.config._experts_implementation in {known}"):
            raise Unsupported(_UNKNOWN)
        return form

    def _by_forward(self, module: Any, forward: Any) -> ExpertsForm:
        real: Any = self.roots["module"]
        if len(names := tuple(inspect.signature(forward).parameters)[1:]) != 3:
            raise Unsupported(OTHER_FORM)
        for name in real._modules:
            if not self.check(f"call_obstacle(module._modules[{name!r}]) is None"):
                raise Unsupported(f"{name} has hooks or a forward of its own")
        for name in WEIGHTS:
            self.check(f"parameter(module, {name!r}).shape[0] == {len(getattr(real, name))}")
        gate = self._gate(lambda both: module.act_fn(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1])
        count = len(real.down_proj)
        form = ExpertsForm(gate, count, names, identities=len(real.gate_up_proj) - count)
        if not (self._is_from_transformers(forward) and self._agrees(forward, form)):
            raise Unsupported(_UNKNOWN)
        return form

    def _gate(self, apply: Any) -> Gate:
        gates = {_find_gate(apply, dtype) for dtype in FLOAT_TYPES}
        if len(gates) > 1:
            raise Unsupported("depends on its input's dtype")
        return gates.pop()

    def _is_from_transformers(self, function: Any, *callers: Any) -> bool:
        """With the functions that it calls, if it is one of the interface's."""
        scope = function.__globals__ if _home(function) == _INTERFACE else {}
        for name in function.__code__.co_names if scope else ():
            if isinstance(called := scope.get(name), FunctionType) and called not in callers:
                self.check(f"{self.constant(scope)}[{name!r}] is {self.constant(called)}")
                if not self._is_from_transformers(called, function, *callers):
                    return False
        return _home(function).startswith("transformers.")

    def _agrees(self, function: Any, form: ExpertsForm) -> bool:
        """Whether it computes that form on a copy of the module with tiny weights."""
        module, generator = self.roots["module"], torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        ids = form.count + form.identities
        weights = [random(ids, 2 * _WIDTH, _WIDTH), random(form.count, _WIDTH, _WIDTH)]
        biases = [random(*weight.shape[:2]) if form.has_bias else None for weight in weights]
        parameters = [*(w.mT.contiguous() if form.transposed else w for w in weights), *biases]
        twin = object.__new__(type(module))
        vars(twin).update(
            vars(module), _parameters=dict(zip(WEIGHTS + BIASES, parameters, strict=True))
        )
        x = random(16, _WIDTH) * max(1, form.gate.limit / 3)  # so that many values reach a limit
        inputs = [x, random(16, ids).topk(min(2, ids)).indices, random(16, min(2, ids))]
        inputs[1][0, 0] = ids - 1
        expected = form.compute(inputs, parameters)
        try:
            error = function(twin, *inputs) - expected
        except Exception:
            return False
        return bool(error.abs().max() <= 1e-4 * expected.abs().max())


def _find_gate(apply: Any, dtype: torch.dtype) -> Gate:
    experiment = Experiment()
    clamps = experiment.clamps = []
    probe = experiment.random((5, 6 * _WIDTH), dtype, 3.0)
    both, hidden = probe.exact.clone(), apply(probe).exact
    experiment.require_no_rounding_below(dtype)
    clamps.sort(key=lambda clamp: clamp.bounds[0] is not None)  # the gate's has no lower bound
    limit = float(clamps[0].bounds[1] or 0) if clamps else 0.0
    if [clamp.bounds for clamp in clamps] == (
        [(None, limit), (-limit, limit)] if limit > 0 else []
    ):
        activations, slopes = (
            (SILU, GELU, GELU_TANH),
            [n for n in (1.0, *experiment.numbers) if n > 0],
        )
        for options in itertools.product(activations, [limit], slopes, (0.0, 1.0), (False, True)):
            halves = (gate := Gate(*options)).split(both)
            is_clamped = all(map(agree, halves, (clamp.values for clamp in clamps)))
            if is_clamped and agree(hidden, gate.multiply(*[c.result for c in clamps] or halves)):
                return gate
    raise Unsupported("has a gate that xops does not know")


def _find(module: nn.Module, forward: Any) -> Finding:
    sandbox = _ExpertsSandbox(module, forward)
    return sandbox.finding(sandbox.recognise)


find_experts = Findings(_find)
