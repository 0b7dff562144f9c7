"""How logits follow from their source, and the operations that can be noted without computing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from xops.patching.logits.source import Source

Operation = Callable[[Tensor], Tensor]

_RESHAPES = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}
_ALIASES = {"detach", "clone"}
_CASTS = {"float", "double", "half", "bfloat16", "to", "type_as"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "__truediv__", "true_divide"}
_SOFTMAXES = {"softmax", "log_softmax"}
NONLINEAR = {"tanh", *_SOFTMAXES}


def active_autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocasting(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Autocast to this dtype, or none. Entering it takes time, so only if that is a change."""
    if active_autocast(device) is dtype:
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@dataclass(frozen=True)
class Recipe:
    """The logits are `maps`, in turn, of the product of `rows` and the source's weight."""

    source: Source
    rows: Tensor  # the hidden states, sliced and reshaped as the logits were
    layout: Tensor  # on the meta device, with the logits' shape, strides and dtype
    device: torch.device
    maps: tuple[Operation, ...] = ()  # each works on any number of whole rows
    # The maps are `scale * z`, or `cap * tanh(scale * z)`. A scale of None says that they are not.
    scale: float | None = 1.0
    cap: float | None = None

    def of(self, rows: Tensor, parameters: list[Tensor]) -> Tensor:
        with autocasting(rows.device, self.source.autocast):
            logits = torch._C._nn.linear(rows, *parameters)
        for function in self.maps:
            logits = function(logits)
        return logits

    @torch.no_grad()
    def values(self) -> Tensor:
        return self.of(self.rows, self.source.parameters())


def dim_is_last(dim: object, tensor: Tensor) -> bool:
    return type(dim) is int and dim in (-1, tensor.dim() - 1)


def _leaves_rows_whole(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or any(isinstance(part, list | bool) for part in parts):
        return False
    masks = [p.dim() for p in parts if isinstance(p, Tensor) and p.dtype == torch.bool]
    used = sum(part is not None for part in parts) + sum(masks) - len(masks)
    if any(part is Ellipsis for part in parts[:-1]) or used >= rank + (parts[-1] is Ellipsis):
        return isinstance(parts[-1], slice) and parts[-1] == slice(None)
    return True


def _moved(recipe: Recipe, name: str, operation: Operation, args: Any) -> Recipe | None:
    if name == "__getitem__":
        (index,) = args
        if not _leaves_rows_whole(index, recipe.layout.dim()):
            return None
        rows = recipe.rows[index]
        if any(isinstance(p, Tensor) for p in (index if isinstance(index, tuple) else [index])):
            layout = recipe.layout.new_empty((*rows.shape[:-1], recipe.source.vocabulary))
            return replace(recipe, rows=rows, layout=layout)
        return replace(recipe, rows=rows, layout=operation(recipe.layout))
    layout = operation(recipe.layout)
    if layout.shape[-1:] != recipe.layout.shape[-1:] or layout.dtype != recipe.layout.dtype:
        return None
    rows = recipe.rows.reshape(*layout.shape[:-1], recipe.rows.shape[-1])
    return recipe if layout is recipe.layout else replace(recipe, rows=rows, layout=layout)


def _mapped(recipe: Recipe, name: str, operation: Operation, args: Any) -> Recipe | None:
    sizes = 0, recipe.source.vocabulary
    empty = torch.empty(sizes, dtype=recipe.layout.dtype, device=recipe.device)
    result = operation(empty)
    if result is empty:
        return recipe
    # Logits that go to the CPU are about to be read.
    if not result.is_floating_point() or result.device.type != empty.device.type:
        return None
    scale, cap = recipe.scale, recipe.cap
    exact_dtypes = recipe.source.dtype, torch.float32, torch.float64
    if scale is None or name in _SOFTMAXES or result.dtype not in exact_dtypes:
        scale = None
    elif name == "tanh":
        scale, cap = (scale, 1.0) if cap is None else (None, None)
    elif name not in _CASTS:
        factor = 1 / args[0] if name in _QUOTIENTS else args[0]
        scale, cap = (scale * factor, None) if cap is None else (scale, cap * factor)
    layout = recipe.layout.new_empty(recipe.layout.shape, dtype=result.dtype)
    return Recipe(
        recipe.source, recipe.rows, layout, result.device, (*recipe.maps, operation), scale, cap
    )


def noted(recipe: Recipe, func: Any, args: Any, kwargs: Any) -> tuple[Recipe, Operation] | None:
    """The recipe of `func(logits, *args, **kwargs)` and that operation, if it can stay lazy."""
    name, device = func.__name__, recipe.device
    active = active_autocast(device)
    if name in _SOFTMAXES:
        if not dim_is_last(args[0] if args else kwargs.get("dim"), recipe.layout):
            return None
        args, kwargs = args[1:], {key: kwargs[key] for key in kwargs if key != "dim"}
        args = (-1, *args)
    elif name == "__getitem__":  # whose caller may change the index afterwards
        args = tree_map_only(Tensor, Tensor.clone, args)
    elif name == "view_as":
        args = [torch.empty(other.shape, device="meta") for other in args]
    elif name in _CASTS:  # which need only another tensor's dtype and device
        args = tree_map_only(Tensor, lambda other: other.new_empty(0), args)

    def operation(logits: Tensor) -> Any:
        with autocasting(device, active):
            return func(logits, *args, **kwargs)

    is_scaled = name in _PRODUCTS | _QUOTIENTS and len(args) == 1 and not kwargs
    if name in _RESHAPES | _ALIASES or name == "__getitem__":
        result = _moved(recipe, name, operation, args)
    elif (is_scaled and type(args[0]) in (int, float) and args[0]) or (
        name in _CASTS | NONLINEAR and "out" not in kwargs
    ):
        result = _mapped(recipe, name, operation, args)
    else:
        return None
    return None if result is None else (result, operation)
