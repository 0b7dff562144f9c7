"""Runs a copy of a layer, without data, to see whether only its attention mixes tokens."""

import copy
from collections import UserDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from xops.nn.bypass import tensor_obstacle
from xops.patching.attention import Attention
from xops.patching.fingerprint import recognise
from xops.patching.fusion import Module
from xops.patching.padding.masks import PASSED_ON
from xops.patching.reading.probes import Unsupported
from xops.patching.reading.rewriting import FUSION
from xops.patching.reading.tokenwise import NoKernels, Tokenwise

_PRIMES = 131, 1_000_003  # numbers of tokens, far apart in case the code has a threshold
MASK, CACHE = object(), object()  # these stand for such arguments


class Sketch(NamedTuple):
    """A tensor among a layer's arguments."""

    shape: tuple[int | None, ...]  # with None for the tokens
    dtype: torch.dtype


class Shared(NamedTuple):
    """The mapping in which layers leave keys and values for later layers."""

    items: tuple[tuple[Any, tuple[Sketch, ...]], ...]


def _empty(shape: Any, dtype: torch.dtype) -> Tensor:
    """With one floating-point type, no autocast is needed."""
    return torch.empty(
        shape, device="meta", dtype=torch.float32 if dtype.is_floating_point else dtype
    )


def _without_data(x: Tensor) -> Tensor:
    if type(x).__name__ != "DTensor" and (reason := tensor_obstacle(x)):
        raise Unsupported(reason)
    return _empty(x.shape, x.dtype)


class _Rowwise(nn.Module):
    """Stands in for a module that treats each token by itself, but needs data to run."""

    def __init__(self, width: int | None) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        return x.new_empty(*x.shape[:-1], self.width or x.shape[-1])


class _Cache:
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return keys, values


class _Shadow:
    """It is also the fusion of each copied attention module, and leaves attention itself out."""

    def __init__(self, tokens: int, mask: Any) -> None:
        self.check, self.mask = Tokenwise(tokens), mask
        self.modules: list[nn.Module] = []
        self.shared: UserDict[Any, Any] = UserDict()

    def copy(self, module: Module) -> Any:
        home, name = type(module).__module__, type(module).__name__
        if home.startswith("peft.") and "base_layer" in module._modules:
            return self.copy(module.base_layer)
        if recognise(type(module).forward) == "Linear4bit":
            return _Rowwise(module.out_features)
        if home.startswith("transformers.") and name.endswith("Experts"):
            return _Rowwise(None)
        shadow = object.__new__(type(module))
        for key, value in vars(module).items():
            if key == "_modules":
                value = {name: child and self.copy(child) for name, child in value.items()}
            elif key == FUSION:
                value = self if isinstance(value, Attention) else None
            elif isinstance(value, dict | list | set):
                value = copy.copy(value)
                if "_hooks" in key:
                    value.clear()
            if key not in ("forward", "gradient_checkpointing"):
                vars(shadow)[key] = tree_map_only(Tensor, _without_data, value)
        vars(shadow).update(_real=[module], gradient_checkpointing=False)
        self.modules.append(shadow)
        return shadow

    def argument(self, value: Any) -> Any:
        if isinstance(value, Shared):
            self.shared.update({key: tuple(map(self.argument, kv)) for key, kv in value.items})
            return self.shared
        if isinstance(value, Sketch):
            sizes = [self.check.tokens if size is None else size for size in value.shape]
            return _empty(sizes, value.dtype)
        return self.mask if value is MASK else _Cache() if value is CACHE else value

    def trace(self, layer: Module, arguments: Any) -> list[Any]:
        args, kwargs = tree_map(
            self.argument, arguments, is_leaf=lambda x: isinstance(x, Sketch | Shared)
        )
        shadow, tokens = self.copy(layer), self.check.tokens
        with torch.no_grad(), NoKernels(), self.check:
            result = shadow(*args, **kwargs)
        for part in tree_leaves(result):
            if part is not None and (part.shape[:2] != (1, tokens) and len(part) != tokens):
                raise Unsupported("returns something else than a value for each token")
        if not all(type(kv) is tuple and self._are_heads(*kv) for kv in self.shared.values()):
            raise Unsupported("shares more than keys and values with other layers")
        if any(map(self.check.axes, tree_leaves([vars(module) for module in self.modules]))):
            raise Unsupported("keeps its tokens' values after the call")
        return self.check.trace

    def _are_heads(self, *tensors: Tensor) -> bool:
        return all(x.dim() == 4 and x.shape[::2] == (1, self.check.tokens) for x in tensors)

    # The rewritten forward of attention calls the methods below.

    def run(self, module: Module, forward: Any, args: Any, kwargs: Any) -> Any:
        (real,) = module._real
        form = vars(real)[FUSION].form(real, forward)
        if isinstance(form, str):
            raise Unsupported(form)
        return form.function(module, *args, **kwargs)

    def project(self, module: Module, names: Any, x: Any) -> dict[int, Tensor]:
        return {}

    def project_one(self, module: Module, is_output: bool, name: str, x: Any) -> Any:
        return getattr(module, name)(x)

    def rotate(
        self, module: Module, place: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return function(*args, **kwargs)

    def attention(self, module: Module, attend: Any, *tensors: Any) -> Callable[..., Any]:
        return self._attend if tensors[-1] is self.mask else attend

    def _attend(
        self, _: Any, q: Any, k: Any, v: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if name not in PASSED_ON}
        if not self._are_heads(q, k, v) or any(map(self.check.axes, tree_leaves((args, kwargs)))):
            raise Unsupported("gives its attention more than q, k, v and a mask")
        return q.new_empty(1, self.check.tokens, q.shape[1], v.shape[3]), None


def _compare(layer: Module, arguments: Any) -> None:
    few, many = _PRIMES
    # The layer would have got a tensor for its mask, and will get an object.
    masks = _empty((1, 1, few, few), torch.bool), object()
    first = _Shadow(few, masks[0]).trace(layer, arguments)
    if first != _Shadow(many, masks[1]).trace(layer, arguments):
        raise Unsupported("computes something that depends on the length")


def mixing_obstacle(layer: Module, arguments: Any) -> str | None:
    """Why the layer cannot run on packed tokens, with (args, kwargs) as sketched."""
    try:
        # A new thread has none of the caller's autocast or tensor modes.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_compare, layer, arguments).result()
    except Unsupported as reason:
        return str(reason)
    except Exception:
        return "does something that xops cannot follow"
    return None
