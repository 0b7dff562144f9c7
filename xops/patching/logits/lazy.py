"""A tensor of logits that notes what is done to it, and computes itself only if it has to."""

import itertools
import sys
import traceback
import weakref
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.overrides import handle_torch_function
from torch.utils._pytree import tree_leaves, tree_map_only

from xops.functional.autocast import autocast_dtype
from xops.functional.saving import WithValues
from xops.nn.bypass import is_pytorchs
from xops.patching.logits.gradients import Derive, Project, Reduce
from xops.patching.logits.recipe import NONLINEAR, Operation, Recipe, autocasting, noted
from xops.patching.logits.reductions import reduced
from xops.patching.logits.source import ModelCall, Source, is_capturing

_NO_MEMORY = (
    "xops' lazy logits have no memory to share. Pass `logits + 0`, or use PatchConfig(loss=False)."
)
_METADATA = {"shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_cpu", "is_nested"}
_METADATA |= {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__"}
_METADATA |= {"requires_grad", "grad_fn", "is_leaf", "is_sparse", "is_meta"}
_OF_THE_GRADIENT = {"register_hook", "retain_grad", "retains_grad", "grad", "_backward_hooks"}
# Mixed-precision trainers widen every output, and DistributedDataParallel copies it.
_DONE_TO_EVERY_OUTPUT = {"float", "clone", "to", "view_as"}
_ONLY_WAIT_FOR_THE_BACKWARD = ("torch.distributed.", "deepspeed.")
_plainly = torch._C.DisableTorchFunctionSubclass


def _name_of(func: Any) -> str:
    return str((func.__self__ if func.__name__ == "__get__" else func).__name__)


def _really_called(func: Any) -> Any:
    """PyTorch's functions name themselves by a global, where someone may have put a wrapper.

    That wrapper is running already, and must not run a second time.
    """
    if not isinstance(func, FunctionType) or is_pytorchs(func):
        return func
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][:8]
    for frame, caller in itertools.pairwise(frames):
        if frame.f_code is handle_torch_function.__code__:
            is_wrapper = caller.f_globals.get(caller.f_code.co_name) is func
            if is_wrapper and caller.f_code is not func.__code__:
                return FunctionType(caller.f_code, caller.f_globals)
            break
    return func


class LazyLogits(Tensor):
    """It has a real place in the autograd graph, so hooks and custom Functions work on it."""

    recipe: Recipe
    viewed: "tuple[LazyLogits, Operation, bool] | None"  # its base, the view, and the grad mode
    computed: Tensor | None = None
    node: Any = None  # the grad_fn that it was made with
    is_hooked = False
    is_detoured = False  # somebody's custom Function lies between it and its source

    @staticmethod
    def __new__(cls, recipe: Recipe, viewed: Any = None) -> "LazyLogits":  # noqa: ANN001
        layout = recipe.layout
        lazy = Tensor._make_wrapper_subclass(
            cls, layout.shape, dtype=layout.dtype, device=recipe.device
        )
        torch._C._set_storage_access_error_msg(lazy, _NO_MEMORY)
        vars(lazy).update(recipe=recipe, viewed=viewed)
        recipe.source.tensors.append(weakref.ref(lazy))
        return lazy

    def __init__(self, *_: object) -> None:
        pass

    def is_pending(self) -> bool:
        """Whether no memory holds its values yet, so that nobody can have changed them."""
        return self.computed is None and (self.viewed is None or self.viewed[0].is_pending())

    def _is_replayed(self) -> bool:
        """Whether a CUDA graph may give it other values at any time."""
        return self.recipe.source.is_captured and not is_capturing(self.recipe.rows)

    def _has_detour(self) -> bool:
        with _plainly():
            return self.is_detoured or self.grad_fn is not self.node

    def compute(self, reason: str) -> Tensor:
        if self.computed is not None:
            return self.computed
        # The first reader's grad mode must not decide for those who come later.
        with torch.inference_mode(False), torch.enable_grad():
            if self.viewed is None:
                self.recipe.source.call.note(f"{reason} needs the logits whole")
                computed: Tensor = WithValues.apply(self, self.recipe.values)
            else:
                base, view, grad_mode = self.viewed
                whole = base.compute(reason)
                with torch.set_grad_enabled(grad_mode):
                    computed = view(whole if grad_mode else whole.detach())
                if self.is_hooked or self._has_detour():
                    computed = WithValues.apply(self, computed.detach)
        if not self._is_replayed():
            self.computed = computed
        return computed

    def _keeps_its_gradient(self) -> bool:
        """Whether all of the gradient passes its own node."""
        if self.is_hooked or self.is_pending():
            return True
        with _plainly():
            is_intact = self.computed is not None and self.computed._version == 0
            return self.viewed is None and is_intact and self.requires_grad

    def _derive(self, name: str, recipe: Recipe, operation: Operation) -> Tensor | None:
        if recipe is self.recipe:
            return self
        source, layouts = recipe.source, (recipe.layout, self.recipe.layout)
        is_view = layouts[0].untyped_storage() is layouts[1].untyped_storage()
        if self._is_replayed() and not is_view:
            return None
        if not source.call.is_running and name not in _DONE_TO_EVERY_OUTPUT:
            source.keep_if_trained(may_wait=True)  # whoever slices logits may also store them
        has_grad = torch.is_grad_enabled() and name != "detach"

        def make() -> LazyLogits:
            return LazyLogits(recipe, (self, operation, has_grad) if is_view else None)

        with torch.set_grad_enabled(has_grad), _plainly():
            lazy: Any = Derive.apply(self, make, self.recipe, operation, name not in NONLINEAR)
            lazy.node, lazy.is_detoured = lazy.grad_fn, self._has_detour()
        return lazy  # type: ignore[no-any-return]

    def _reduce(self, func: Any, args: Any, kwargs: Any) -> Any:
        with _plainly():
            is_tracked = torch.is_grad_enabled() and self.requires_grad
        with torch.set_grad_enabled(is_tracked and not self._has_detour()):
            results = reduced(self.recipe, func, args, kwargs)
        if results is None or not is_tracked:
            return results
        first, *rest = [results] if isinstance(results, Tensor) else results
        if not first.is_floating_point():
            return results
        device, active = self.recipe.device, autocast_dtype(first)

        def operation(logits: Tensor) -> Any:
            with autocasting(device, active):
                result = func(logits, *args, **kwargs)
            return result if isinstance(result, Tensor) else result[0]

        with _plainly():
            first = Reduce.apply(first, self, self.recipe, operation)
        return type(results)([first, *rest]) if rest else first

    def _answer(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`func(self, *args, **kwargs)` without computing all logits, or None."""
        name, others = func.__name__, tree_leaves((args, kwargs))
        if any(isinstance(other, LazyLogits) and name != "view_as" for other in others):
            is_sum = name in ("add", "__add__") and len(others) == 1
            return _merged(self, others[0]) if is_sum else None
        if found := noted(self.recipe, func, args, kwargs):
            return self._derive(name, *found)
        return self._reduce(func, args, kwargs)

    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = _really_called(func)
        kwargs, name = kwargs or {}, _name_of(func)
        first: Any = args[0] if args else None
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):

            def watched(lazy: LazyLogits) -> Tensor:
                lazy.recipe.source.is_watched = True
                return lazy if lazy._keeps_its_gradient() else lazy.compute(name)

            args, kwargs = tree_map_only(LazyLogits, watched, (args, kwargs))
            with _plainly():
                return func(*args, **kwargs)
        if isinstance(first, LazyLogits):
            is_of_gradient = getattr(getattr(func, "__self__", func), "__name__", "")
            if is_of_gradient in _OF_THE_GRADIENT and first._keeps_its_gradient():
                first.is_hooked |= name in ("register_hook", "retain_grad")
                if name == "register_hook" and not _only_waits([*args, *kwargs.values()][1]):
                    first.recipe.source.is_watched = True
                with _plainly():
                    return func(*args, **kwargs)
            if first.is_pending():
                if name == "_base":
                    return first.viewed and first.viewed[0]
                if name in _METADATA:
                    with _plainly():
                        return func(*args, **kwargs)
                if (result := first._answer(func, args[1:], kwargs)) is not None:
                    return result
        return _on_real_logits(name, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that has turned `__torch_function__` off. Autograd has already seen the call."""
        if func._schema.is_mutable and isinstance(args[0], LazyLogits):
            raise RuntimeError(_NO_MEMORY)

        def values(lazy: LazyLogits) -> Tensor:
            return lazy.recipe.values() if lazy.is_pending() else lazy.compute(str(func)).detach()

        args, kwargs = tree_map_only(LazyLogits, values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _only_waits(hook: Any) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.startswith(_ONLY_WAIT_FOR_THE_BACKWARD)


def _on_real_logits(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    temporaries: list[Tensor] = []

    def real(lazy: LazyLogits) -> Tensor:
        computed = lazy.compute(name.strip("_"))
        temporaries.extend([computed] if lazy.computed is None else [])
        return computed

    args, kwargs = tree_map_only(LazyLogits, real, (args, kwargs))
    result = func(*args, **kwargs)
    if any(tensor._version for tensor in temporaries):
        raise RuntimeError(
            "xops computes the logits of a CUDA graph anew for each read, so they cannot be "
            "changed in place. Change a clone of them."
        )
    return result


def _merged(first: LazyLogits, second: LazyLogits) -> Tensor | None:
    """The sum of two products, such as a layer's and its adapter's, as one wider product."""
    recipes, source = (first.recipe, second.recipe), first.recipe.source
    for lazy, recipe in zip((first, second), recipes, strict=True):
        is_plain = lazy.is_pending() and not lazy.is_hooked and not lazy._has_detour()
        if not (is_plain and recipe.source.call.is_running and recipe.scale and recipe.cap is None):
            return None
        with _plainly():
            if lazy.requires_grad != (torch.is_grad_enabled() and _is_trained(recipe)):
                return None
        # fp16 lacks the range for an adapter that is kept in fp32.
        if source.dtype == torch.float16 != recipe.source.dtype or recipe.device != first.device:
            return None
    if first.shape != second.shape:
        return None
    scales: list[Any] = [recipe.scale for recipe in recipes]
    rows = [
        (r.rows * s if s != 1 else r.rows).to(source.dtype)
        for r, s in zip(recipes, scales, strict=True)
    ]
    parameters = [recipe.source.parameters() for recipe in recipes]
    weights = [own[0].to(source.dtype) for own in parameters]
    biases = [bias * s for own, s in zip(parameters, scales, strict=True) for bias in own[1:]]
    # The kernels read rows of a multiple of 16 bytes without a copy.
    padding = 0, -sum(weight.shape[1] for weight in weights) % 8
    rows[1], weights[1] = F.pad(rows[1], padding), F.pad(weights[1], padding)
    bias: Any = sum(biases[1:], biases[0]).to(source.dtype) if biases else None
    with autocasting(first.device, None):
        merged = lazy_linear(source.call, torch.cat(rows, -1), torch.cat(weights, 1), bias)
    return merged.to(torch.promote_types(first.dtype, second.dtype))


def _is_trained(recipe: Recipe) -> bool:
    return any(t.requires_grad for t in (recipe.source.hidden, *recipe.source.parameters()))


def lazy_linear(
    call: ModelCall, x: Tensor, weight: Tensor, bias: Tensor | None = None, copies_now: bool = False
) -> Tensor:
    """F.linear. `copies_now` is for parameters that may not outlive this call."""
    parameters = [weight] if bias is None else [weight, bias]
    source = Source(call, x, parameters)
    if copies_now:
        source.keep()
    layout = torch.empty((*x.shape[:-1], len(weight)), dtype=source.dtype, device="meta")
    recipe = Recipe(source, x, layout, x.device)
    with _plainly():
        lazy: Any = Project.apply(lambda: LazyLogits(recipe), recipe, x, *parameters)
        lazy.node = lazy.grad_fn
    return lazy  # type: ignore[no-any-return]
