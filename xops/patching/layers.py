"""What calling a linear layer would compute now: a plain one, one of PEFT's, or a 4-bit one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Dropout, Identity, Linear

from xops._ops.layer import MOST_ADAPTERS
from xops.functional.autocast import autocast_dtype
from xops.functional.layers import Layer, LoRA
from xops.functional.quantized import is_4bit
from xops.nn.bypass import (
    bare_parameters,
    call_obstacle,
    is_bare,
    linear_obstacle,
    parameter,
    pytorch_is_usual,
    replacement_obstacle,
)
from xops.patching.fingerprint import recognise
from xops.patching.fusion import SWITCHED_OFF, Module

# The classes whose code is known, and their names in known_code.txt.
CLASSES = {
    "peft.tuners.lora.layer.Linear": "LoraLinear",
    "peft.tuners.lora.bnb.Linear4bit": "LoraLinear4bit",
    "bitsandbytes.nn.modules.Linear4bit": "Linear4bit",
}
*_LORA_LAYERS, _4BIT = CLASSES.values()


class Group(NamedTuple):
    """Layers that one op can stand in for."""

    layers: list[Layer]
    plain: bool  # with no active adapter and no quantised weight
    quantized: bool
    compute_dtype: torch.dtype | None  # that 4-bit layers cast x to
    device: torch.device

    def taking(self, x: Any) -> "Group | str":
        """The group, or why its layers have to be called on this input."""
        if not isinstance(x, Tensor) or x.device != self.device or x.is_nested:
            return "has an input that is no dense tensor on its weights' device"
        if self.compute_dtype in (None, x.dtype, torch.float32) or autocast_dtype(x):
            return self
        return "has 4-bit layers that round their input, while the adapters keep its precision"

    def run(self, function: Callable[..., Any], x: Tensor, *settings: Any) -> Any:
        """function(x, layers, *settings), in the dtypes that the layers themselves would use."""
        if not self.quantized:
            return function(x, self.layers, *settings)
        dtype = autocast_dtype(x) or self.compute_dtype or x.dtype
        layers = [
            Layer(w, b if b is None else b.to(dtype), adapters) for w, b, adapters in self.layers
        ]
        result = function(x if autocast_dtype(x) else x.to(dtype), layers, *settings)
        return result.to(x.dtype) if isinstance(result, Tensor) else [y.to(x.dtype) for y in result]


def is_linear(layer: Any) -> bool:
    """Also one that adapters wrap. Whether it can be fused is for `read_group` to say."""
    while isinstance(layer, nn.Module) and "base_layer" in layer._modules:
        layer = layer._modules["base_layer"]
    return isinstance(layer, nn.Linear)


def role_of(module: Module, fusion: str, names: Iterable[str]) -> str:
    """The fusion's name in the report, which says whether these children have adapters."""
    adapted = any(hasattr(module._modules.get(name), "base_layer") for name in names)
    return f"lora_{fusion}" if adapted else fusion


def read_plain(module: Module, names: Sequence[str], x: Any) -> tuple[list[Any], list[Any]] | None:
    """The weights and biases of these children, if they are bare nn.Linears that take x.

    It is the quick way to the most common answer of `read_group`.
    """
    children = module.__dict__["_modules"]
    if type(children.get(names[0])) is not Linear or not pytorch_is_usual():
        return None
    if not isinstance(x, Tensor) or x.is_nested:
        return None
    device, weights, biases = x.device, [], []
    for name in names:
        bare = bare_parameters(children.get(name))
        if bare is None or bare[0].device != device:
            return None
        weights.append(bare[0])
        biases.append(bare[1])
    return weights, biases


def read_group(module: Module, names: Sequence[str], with_adapters: bool) -> Group | str:
    """The children of these names, or why they have to be called."""
    layers, kinds, plain = [], [], True
    children, is_usual = module.__dict__["_modules"], pytorch_is_usual()
    for name in names:
        base = child = children.get(name)
        if child is None:
            return f"{name} is not a module"
        adapters: Sequence[LoRA] | str = ()
        if type(child) is not Linear and recognise(type(child).forward) in _LORA_LAYERS:
            base, adapters = (
                child.__dict__["_modules"]["base_layer"],
                _active_adapters(child, is_usual),
            )
        if isinstance(adapters, str):
            return f"{name} {adapters}"
        quantized = type(base) is not Linear and recognise(type(base).forward) == _4BIT
        if not (parameters := bare_parameters(base) if is_usual else None):
            if reason := _quantized_obstacle(base) if quantized else linear_obstacle(base):
                return f"{name} {reason}" if base is child else f"{name}.base_layer {reason}"
            parameters = parameter(base, "weight"), parameter(base, "bias")
        weight, bias = parameters
        for adapter in adapters:
            if adapter.a.dtype is torch.float64 is not weight.dtype:
                return f"{name} has adapters in float64"
        layers.append(Layer(weight, bias, adapters))
        kinds.append((quantized, base.compute_dtype if quantized else None, weight.device))
        plain = plain and not (quantized or adapters)
    if kinds.count(kinds[0]) < len(kinds):
        return "its layers are not all on one device and quantised alike"
    return Group(layers, plain, *kinds[0]) if plain or with_adapters else SWITCHED_OFF


def _active_adapters(layer: Module, is_usual: bool) -> list[LoRA] | str:
    state, adapters = layer.__dict__, []
    is_quick = is_usual and is_bare(state) and type(layer).__call__ is nn.Module.__call__
    if not is_quick and (reason := call_obstacle(layer)):
        return reason
    if layer.merged:
        return "is about to unmerge its adapters" if layer.disable_adapters else []
    parts = state["_modules"]
    for name in () if layer.disable_adapters else layer.active_adapters:
        if (a := parts["lora_A"].__dict__["_modules"].get(name)) is None:
            continue
        if name in state["lora_variant"]:
            return f"has the variant {type(layer.lora_variant[name]).__name__}"
        first = _factor(a, is_usual)
        second = _factor(parts["lora_B"].__dict__["_modules"][name], is_usual)
        probability = _probability(parts["lora_dropout"].__dict__["_modules"][name], is_usual)
        for part in (first, second, probability):
            if type(part) is str:
                return f"has an adapter with a part that {part}"
        scale = state["scaling"][name]
        if type(scale) is not float and isinstance(scale, Tensor):
            return "has an adapter whose scale is a tensor, as for a hot swap"
        adapters.append(LoRA(first, second, scale, probability))
    if len(adapters) > MOST_ADAPTERS:
        return f"has more than {MOST_ADAPTERS} active adapters"
    return adapters


def _factor(layer: Module, is_usual: bool) -> Any:
    """Its weight, or an obstacle."""
    if is_usual and (bare := bare_parameters(layer)) and bare[1] is None:
        return bare[0]
    return linear_obstacle(layer) or (layer.weight if layer.bias is None else "has a bias")


def _probability(layer: Module, is_usual: bool) -> Any:
    """That of a dropout in this call, or an obstacle."""
    is_idle = type(layer) is Identity
    if not is_idle and (type(layer) is not Dropout or layer.inplace):
        return f"is a {type(layer).__name__}"
    is_quick = is_usual and is_bare(layer.__dict__)
    obstacle = None if is_quick else call_obstacle(layer) or replacement_obstacle(layer)
    return obstacle or (0.0 if is_idle or not layer.training else layer.p)


def _quantized_obstacle(layer: Module) -> str | None:
    if torch.compiler.is_compiling():
        return "is quantised, and is being compiled"
    # bitsandbytes has kernels for inference that read the packed weight.
    if not (layer.training or torch.is_grad_enabled()):
        return "is quantised, and is not being trained"
    weight = layer.weight
    if not is_4bit(weight) or getattr(weight.quant_state, "packing_format_for_cpu", False):
        return "has a weight that bitsandbytes cannot dequantise as it is"
    return call_obstacle(layer)
