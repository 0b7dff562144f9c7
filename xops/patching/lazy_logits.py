"""Logits that are computed when someone reads them, and cost nothing until then."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from xops.functional.autocast import autocast_dtype
from xops.functional.entry import refuse_double_backward
from xops.functional.saving import spread


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class _Recipe:
    """The hidden states, the weight and any bias, and how they become logits."""

    def __init__(self, inputs: list[Tensor], divisor: float, softcap: float | None) -> None:
        self.inputs = [tensor.detach() for tensor in inputs]
        self.versions = _versions(self.inputs)
        self.divisor, self.softcap = divisor, softcap
        self.autocast = autocast_dtype(inputs[0])
        self.shape = (*inputs[0].shape[:-1], len(inputs[1]))
        self.device = inputs[0].device
        self.needs_copy = True

    def keep_parameters(self) -> None:
        """Takes a copy, before something changes or frees them."""
        if self.needs_copy and self.versions == _versions(self.inputs):
            self.inputs[1:] = [tensor.clone() for tensor in self.inputs[1:]]
            self.versions, self.needs_copy = _versions(self.inputs), False

    def compute(self, inputs: list[Tensor]) -> Tensor:
        if self.versions != _versions(self.inputs):
            raise RuntimeError(
                "xops computes these logits when they are first read, but the output projection or "
                "its input has been modified since. Read them sooner, or use "
                "PatchConfig(loss=False)."
            )
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            logits = F.linear(*inputs)
            logits = logits if self.divisor == 1 else logits / self.divisor
            return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


class LazyLogits(Tensor):
    """Any use but a look at its metadata goes to the real logits, which the first use computes.

    It has a real place in the autograd graph, so hooks and custom Functions work on it.
    """

    recipe: _Recipe
    computed: Tensor | None = None

    @staticmethod
    def __new__(cls, recipe: _Recipe, dtype: torch.dtype) -> "LazyLogits":  # noqa: ANN001
        lazy = Tensor._make_wrapper_subclass(cls, recipe.shape, dtype=dtype, device=recipe.device)
        lazy.recipe = recipe
        return lazy

    def compute(self) -> Tensor:
        if self.computed is None:
            recipe, dtype = self.recipe, self.dtype
            with torch.enable_grad():
                self.computed = _Alias.apply(self, lambda: recipe.compute(recipe.inputs).to(dtype))
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if isinstance(first, LazyLogits) and first.computed is None:
            if func in _ON_METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})
            # Mixed-precision trainers widen every output, and DistributedDataParallel copies it.
            if func in (Tensor.float, Tensor.clone) and len(args) == 1 and not kwargs:
                dtype = torch.float32 if func is Tensor.float else first.dtype
                return _Alias.apply(first, lambda: LazyLogits(first.recipe, dtype))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyLogits, LazyLogits.compute, (args, kwargs or {}))
        return func(*args, **kwargs)


_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "is_cuda", "requires_grad", "grad_fn")
_METHODS = ("size", "dim", "numel", "is_floating_point", "register_hook", "__len__")
_ON_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "_backward_hooks")),
    getattr(Tensor, "_backward_hooks").__set__,  # noqa: B009 (it has no declared type)
    *(getattr(Tensor, name) for name in _METHODS),
}


class _Alias(torch.autograd.Function):
    """What `make` returns, as the same values as `source` to autograd."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.recipe = recipe
        return LazyLogits(recipe, recipe.autocast or inputs[0].dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        refuse_double_backward()
        pairs = zip(ctx.recipe.inputs, needs[1:], strict=True)
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in pairs]
        with torch.enable_grad():
            logits = ctx.recipe.compute(leaves)
        trained = [leaf for leaf in leaves if leaf.requires_grad]
        return spread(torch.autograd.grad(logits, trained, grad), needs)


def lazy_logits(
    hidden: Tensor, head: nn.Linear, divisor: float, softcap: float | None, loss: Tensor
) -> Tensor:
    """The head's logits as they are now, even if they are read after the optimizer's step."""
    inputs = [hidden, *(p for p in (head.weight, head.bias) if p is not None)]
    recipe = _Recipe(inputs, divisor, softcap)
    if getattr(head, "_is_fsdp_managed_module", False):
        recipe.keep_parameters()  # FSDP frees the gathered weight when it likes
    elif loss.requires_grad and any(tensor.requires_grad for tensor in inputs[1:]):
        # A step follows a backward, and by then most callers have dropped the logits.
        alive = weakref.ref(recipe)

        def before_backward(*_: object) -> None:
            if wanted := alive():
                wanted.keep_parameters()

        assert loss.grad_fn is not None
        loss.grad_fn.register_prehook(before_backward)
    logits: Tensor = _Project.apply(recipe, *inputs)
    return logits
