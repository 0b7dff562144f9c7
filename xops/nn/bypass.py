"""Whether a fused op may take a module's parameters and not call the module."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules

_USUAL_HANDLER = vars(Tensor)["__torch_function__"].__func__


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def call_obstacle(module: nn.Module) -> str | None:
    """What calling the module does beside its class's forward, if anything."""
    if "forward" in module.__dict__:
        return "has a forward of its own"
    return "has hooks" if has_hooks(module) else None


def parameter(module: nn.Module, name: str) -> Any:
    """Several times quicker than the attribute."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def weight_obstacle(module: nn.Module) -> str | None:
    weight = parameter(module, "weight")
    if type(weight) is nn.Parameter:
        return None
    # Quantized and sharded tensors bring their own kernels. A tracer's subclasses do not.
    handler = getattr(weight.__torch_function__, "__func__", None)
    if hasattr(weight, "__tensor_flatten__") or handler not in (None, _USUAL_HANDLER):
        return f"has a {type(weight).__name__} as its weight"
    return None


def linear_obstacle(layer: nn.Module) -> str | None:
    """Why calling the layer is more than F.linear on ordinary tensors, if it is."""
    if type(layer) is not nn.Linear:
        return f"is a {type(layer).__module__}.{type(layer).__name__}"
    return call_obstacle(layer) or weight_obstacle(layer)
