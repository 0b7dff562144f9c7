"""Routed experts, and PEFT's adapters on their parameters."""

import contextlib
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from xops._ops.errors import FLOAT_TYPES
from xops._ops.experts import ID_TYPES
from xops._ops.recorded import is_transformed
from xops.functional.autocast import autocast_dtype
from xops.nn.bypass import call_obstacle, parameter, tensor_obstacle
from xops.patching.fingerprint import recognise
from xops.patching.fusion import (
    SWITCHED_OFF,
    Fusion,
    Module,
    constant_when_compiled,
    has_fused_forward,
    installed,
    own_forward,
)
from xops.patching.reading.experts import BIASES, WEIGHTS, ExpertsForm, find_experts
from xops.patching.reading.sandbox import Finding

# The methods of PEFT's wrapper that decide what it computes, by their names in known_code.txt.
WRAPPER = "peft.tuners.lora.layer.ParamWrapper"
WRAPPER_METHODS = {
    "forward": "ParamWrapper",
    "_activate_lora": "ParamActivation",
    "get_delta_factors": "ParamFactors",
}
_OTHER_ARGUMENTS = "was called with other arguments than x, ids and scores on its weights' device"
_CONTEXT_MANAGER = contextlib.contextmanager(lambda: iter(())).__code__  # which all of them run
_ALWAYS = Finding("", lambda module, forward: True)


class _Adapter(NamedTuple):
    """As PEFT holds it: `a` is [E * rank, inputs], and `b` [outputs, rank * E]."""

    a: Tensor
    b: Tensor
    scale: float

    def factors(self, form: ExpertsForm, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """As the op takes them, with zeros up to a rank of whole 16-byte chunks."""
        a = self.a.unflatten(0, (form.count, -1))
        b = self.b.unflatten(1, (-1, form.count)).permute(2, 0, 1)
        if missing := -a.shape[1] % 8:
            a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
        stacks = (a.mT, b.mT) if form.transposed else (a, b)
        return tuple(
            one.to(dtype, memory_format=torch.contiguous_format).contiguous() for one in stacks
        )


class Experts(Fusion):
    def find(self, module: Module, forward: FunctionType) -> Finding:
        return find_experts(module, forward)

    def read(self, module: Module, forward: FunctionType) -> tuple[ExpertsForm, list[Any]] | str:
        """The form with the weights and biases, or the obstacle."""
        if not self.config.experts:
            return SWITCHED_OFF
        if is_parametrized(module):
            return "has parametrized weights"
        if isinstance(form := self.form(module, forward), str):
            return form
        tensors = [
            parameter(module, name) for name in (WEIGHTS + BIASES if form.has_bias else WEIGHTS)
        ]
        if reason := next(filter(None, map(tensor_obstacle, tensors)), None):
            return reason
        dtype = tensors[0].dtype
        if dtype not in FLOAT_TYPES or any(tensor.dtype != dtype for tensor in tensors):
            return "has quantised weights, or weights of several dtypes"
        if tensors[1].shape[0] != form.count:
            return "has weights for another number of experts than it says"
        return form, [*tensors, None, None][:4]

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        found = self.read(module, forward)
        return {"experts": found if isinstance(found, str) else None}

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        y = self.fused(module, forward, args, kwargs, {})
        self.count("experts", y if isinstance(y, str) else None)
        return forward(module, *args, **kwargs) if isinstance(y, str) else y

    def fused(
        self,
        module: Module,
        forward: FunctionType,
        args: Any,
        kwargs: Any,
        adapters: dict[str, _Adapter],
    ) -> Any:
        """The result, or the obstacle."""
        if is_transformed():
            return "ran under torch.func or a tracer"
        if isinstance(found := self.read(module, forward), str):
            return found
        form, parameters = found
        inputs = [*args, *(kwargs.get(name) for name in form.arguments[len(args) :] if kwargs)]
        if len(args) + len(kwargs) != 3 or not _are_usual(inputs, parameters[0].device):
            return _OTHER_ARGUMENTS
        if adapters and form.identities:
            return "has adapters, and experts that pass their input on"
        x, dtype = inputs[0], parameters[0].dtype
        factors: tuple[Tensor | None, ...] = ()
        for name in WEIGHTS:
            factors += adapters[name].factors(form, dtype) if name in adapters else (None, None)
        scales = tuple(adapters[name].scale if name in adapters else 1.0 for name in WEIGHTS)
        if not autocast_dtype(x) or torch.float64 in (dtype, x.dtype):
            inputs[0] = x.to(dtype)
        y = form.compute(inputs, parameters, factors, scales, self.config.recompute_mlp)
        return y.to(x.dtype)


def _are_usual(inputs: list[Any], device: torch.device) -> bool:
    if len(inputs) != 3 or not all(
        isinstance(one, Tensor) and one.device == device and one.dim() == 2 for one in inputs
    ):
        return False
    x, experts, scores = inputs
    return (
        experts.dtype in ID_TYPES
        and scores.is_floating_point()
        and scores.shape == experts.shape
        and experts.shape[0] == x.shape[0]
        and not any(type(one) is not Tensor and tensor_obstacle(one) for one in inputs)
    )


def _is_wrapper(module: Module) -> bool:
    return "base_layer" in module._modules and "parameter_name" in module.__dict__


def wraps_experts(module: Module) -> bool:
    """Whether it is one of PEFT's wrappers, of which each adapted parameter has one."""
    inner = module
    while _is_wrapper(inner):
        inner = inner._modules["base_layer"]
    return inner is not module and isinstance(installed(inner), Experts)


class AdaptedExperts(Fusion):
    """It stands in for all wrappers around the experts, which would merge their adapters."""

    def find(self, module: Module, forward: FunctionType) -> Finding:
        return _ALWAYS

    def _read(self, module: Module) -> tuple[Module, dict[str, _Adapter]] | str:
        """The experts and their active adapters, or the obstacle."""
        adapters: dict[str, _Adapter] = {}
        layer = module
        while _is_wrapper(layer):
            adapter, name = _active_adapter(layer), layer.parameter_name
            if isinstance(adapter, str):
                return adapter
            if adapter and (name not in WEIGHTS or name in adapters):
                return f"has an adapter on {name} that is no weight's only one"
            if adapter:
                adapters[name] = adapter
            layer = layer._modules["base_layer"]
            if reason := call_obstacle(layer):
                return f"has a base layer that {reason}"
        if not (isinstance(installed(layer), Experts) and has_fused_forward(layer)):
            return "has a base layer that is not patched"
        return (layer, adapters) if self.config.lora_mlp or not adapters else SWITCHED_OFF

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        if isinstance(found := self._read(module), str):
            return {"lora_experts": found}
        inner = found[0]
        return {"lora_experts": installed(inner).obstacles(inner, own_forward(inner))["experts"]}

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        y: Any = self._read(module)
        if not isinstance(y, str):
            inner, adapters = y
            y = installed(inner).fused(inner, own_forward(inner), args, kwargs, adapters)
        self.count("experts", y if isinstance(y, str) else None)
        return forward(module, *args, **kwargs) if isinstance(y, str) else y


def _runs_known_code(wrapper: Module) -> bool:
    for method, known in WRAPPER_METHODS.items():
        if method == "forward":  # which an instance's own forward may call
            function = own_forward(wrapper)
        else:
            function = None if method in wrapper.__dict__ else getattr(type(wrapper), method, None)
        if _known_as(function) != known:
            return False
    return True


@constant_when_compiled
def _known_as(function: Any) -> Any:
    is_context_manager = (
        isinstance(function, FunctionType) and function.__code__ is _CONTEXT_MANAGER
    )
    return recognise(function.__wrapped__ if is_context_manager else function)


def _active_adapter(wrapper: Module) -> _Adapter | str | None:
    if not _runs_known_code(wrapper):
        return "has adapters whose code xops does not know"
    if wrapper.merged:
        return "is about to unmerge its adapters" if wrapper.disable_adapters else None
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.disable_adapters or not names:
        return None
    if len(names) > 1:
        return "has several active adapters"
    (name,) = names
    adapter = _Adapter(
        wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name]
    )
    if isinstance(adapter.scale, Tensor):
        return "has an adapter whose scale is a tensor, as for a hot swap"
    return tensor_obstacle(adapter.a) or tensor_obstacle(adapter.b) or adapter
