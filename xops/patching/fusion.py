"""What stands in for a module's forward, and how it is put there."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from xops.patching.config import PatchConfig

SWITCHED_OFF = "switched off"
_FUSION = "_xops_fusion"
_REBINDER = "_replicate_for_data_parallel"  # what nn.DataParallel calls

Module = Any  # nn.Module types every attribute as a tensor or a module


@dataclass(frozen=True)
class Fusion(ABC):
    """It holds no tensor and no module, so a copy of a model runs on the copy's own weights.

    It looks at the module in every call. Hooks and adapters that came after `patch` are honoured.
    """

    config: PatchConfig = field(default=PatchConfig(), kw_only=True)
    switches: ClassVar[tuple[str, ...]]  # any of which gives it work

    def bound(self, module: Module, config: PatchConfig) -> "Fusion":
        return replace(self, config=config)

    @abstractmethod
    def obstacles(self, module: Module) -> dict[str, str | None]:
        """For each thing that it fuses, why a call would not fuse that now, or None."""

    @abstractmethod
    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any: ...


def original(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def first_obstacle(
    module: nn.Module, names: Iterable[str], obstacle: Callable[[Any], str | None]
) -> str | None:
    """Among the children of these names."""
    for name in names:
        child = module._modules.get(name)
        if reason := "is not a module" if child is None else obstacle(child):
            return f"{name} {reason}"
    return None


@functools.cache
def _forward_for(unfused: Callable[..., Any]) -> Callable[..., Any]:
    """As a bound method of one function, it lets torch.compile use one graph for all layers."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (self.__dict__.get(_FUSION) or original)(self, *args, **kwargs)

    # Trainers and generate() read the signature. With __wrapped__, accelerate would unwrap it.
    vars(forward).update(__signature__=inspect.signature(unfused), is_fused=True)
    return forward


class _Rebinder:
    """Gives a module's copies a forward of their own, where Python or PyTorch would not."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # In this order, for pickle: it restores a bound method by looking up its name.
        module.__dict__[_REBINDER] = self
        module.__dict__["forward"] = MethodType(_forward_for(type(module).forward), module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebinder, (self.module,)

    def __call__(self) -> nn.Module:
        replica: nn.Module = type(self.module)._replicate_for_data_parallel(self.module)
        if has_fused_forward(replica):
            _Rebinder(replica)
        return replica


def has_fused_forward(module: nn.Module) -> bool:
    """Whether the instance's forward is ours, with nobody's wrapper around it."""
    forward = module.__dict__.get("forward")
    return hasattr(forward, "is_fused") and not hasattr(forward, "__wrapped__")


def can_install(module: nn.Module) -> bool:
    return _FUSION in module.__dict__ or "forward" not in module.__dict__


def installed(module: nn.Module) -> Fusion | None:
    return module.__dict__.get(_FUSION)


def install(module: nn.Module, fusion: Fusion | None) -> None:
    """With None, restores the module. Under a later wrapper, our forward stays and is idle."""
    state = module.__dict__
    if _FUSION not in state:
        if fusion is None:
            return
        _Rebinder(module)
    state[_FUSION] = fusion
    if fusion is None and has_fused_forward(module):
        del state[_FUSION], state["forward"], state[_REBINDER]
