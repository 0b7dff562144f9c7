"""Whether a fused op may take a module's parameters and not call the module."""

import functools
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Dropout, Identity, Linear, Module, Parameter
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)

_USUAL_HANDLER = vars(Tensor)["__torch_function__"].__func__
_USUAL_LINEAR = torch._C._nn.linear


def is_pytorchs(function: Any) -> bool:
    """Whether a Python function was written in PyTorch, whatever name it bears."""
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    return bool(home.startswith("torch."))


# Each may have been replaced even before xops was imported.
_LINEAR, _DROPOUT, _IDENTITY, _USUAL_DROPOUT, _CROSS_ENTROPY = (
    function if is_pytorchs(function) else None
    for function in (
        *(layer.forward for layer in (nn.Linear, nn.Dropout, nn.Identity)),
        *(F.dropout, F.cross_entropy),
    )
)
_REPLACED = "runs code that has replaced PyTorch's"


def loss_obstacle() -> str | None:
    return None if F.linear is _USUAL_LINEAR and F.cross_entropy is _CROSS_ENTROPY else _REPLACED


def has_global_hooks() -> bool:
    return bool(
        _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
    )


def _has_own_hooks(state: dict[str, Any]) -> Any:
    """Takes a module's `__dict__`, which is several times quicker to read than its attributes."""
    return (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def pytorch_is_usual() -> bool:
    """Whether nobody has changed what all linear layers or all dropouts do."""
    return (
        Linear.forward is _LINEAR
        and F.linear is _USUAL_LINEAR
        and Identity.forward is _IDENTITY
        and Dropout.forward is _DROPOUT
        and F.dropout is _USUAL_DROPOUT
        and Linear.__call__ is Identity.__call__ is Dropout.__call__ is Module.__call__
        and not has_global_hooks()
    )


def is_bare(state: dict[str, Any]) -> bool:
    """Whether the module with this `__dict__` has neither hooks nor a forward of its own."""
    return not ("forward" in state or _has_own_hooks(state))


def only_moves_inputs(module: Any) -> bool:
    """For a forward on the instance, as `device_map` leaves it unless it offloads weights."""
    forward, hook = module.__dict__["forward"], module.__dict__.get("_hf_hook")
    if type(hook).__name__ == "AlignDevicesHook" and type(forward) is functools.partial:
        if hook.offload or hook.no_grad or hook.io_same_device:
            return False
        if getattr(forward.func, "__module__", None) != "accelerate.hooks":
            return False
        forward = module._old_forward
    return bool(forward == MethodType(type(module).forward, module))


def call_obstacle(module: nn.Module) -> str | None:
    """What calling the module does beside its class's forward, for an input on its device."""
    if "forward" in module.__dict__ and not only_moves_inputs(module):
        return "has a forward of its own"
    if type(module).__call__ is not Module.__call__:
        return "has a __call__ of its own"
    return "has hooks" if _has_own_hooks(module.__dict__) or has_global_hooks() else None


def replacement_obstacle(layer: nn.Module) -> str | None:
    """For an nn.Dropout or nn.Identity."""
    forward = type(layer).forward
    is_usual = forward is _IDENTITY or (forward is _DROPOUT and F.dropout is _USUAL_DROPOUT)
    return None if is_usual else _REPLACED


def parameter(module: nn.Module, name: str) -> Any:
    """Several times quicker than the attribute."""
    parameters = module.__dict__["_parameters"]
    return parameters[name] if name in parameters else getattr(module, name)


def tensor_obstacle(weight: Tensor) -> str | None:
    if type(weight) is Parameter:
        return None
    # Quantized and sharded tensors bring their own kernels. A tracer's subclasses do not.
    handler = getattr(weight.__torch_function__, "__func__", None)
    if hasattr(weight, "__tensor_flatten__") or handler not in (None, _USUAL_HANDLER):
        return f"has a {type(weight).__name__} as its weight"
    return None


def bare_parameters(layer: Any) -> tuple[Any, Any] | None:
    """The weight and bias of an untouched nn.Linear, found quickly, if `pytorch_is_usual()`."""
    if type(layer) is Linear:
        state = layer.__dict__
        parameters = state["_parameters"]
        if "weight" in parameters and "bias" in parameters and "forward" not in state:
            weight = parameters["weight"]
            if type(weight) is Parameter and not _has_own_hooks(state):
                return weight, parameters["bias"]
    return None


def linear_obstacle(layer: nn.Module) -> str | None:
    """Why calling the layer is more than F.linear on ordinary tensors, if it is."""
    if type(layer) is not Linear:
        return f"is a {type(layer).__module__}.{type(layer).__name__}"
    if Linear.forward is not _LINEAR or F.linear is not _USUAL_LINEAR:
        return _REPLACED
    return call_obstacle(layer) or tensor_obstacle(parameter(layer, "weight"))
