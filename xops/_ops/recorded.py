"""Gradients for a graph that holds an inner op, without the autograd function that was around it.

`run_decompositions()`, `make_fx` and `symbolic_trace` record such graphs, and users save them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

Kernel = Callable[..., Any]


def is_transformed() -> bool:
    """Whether torch.func, forward-mode AD or torch.jit.trace is on. All need plain PyTorch."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (not is_dynamo_compiling() and torch._C._is_tracing())
    )


class _ThroughReference(torch.autograd.Function):
    """Runs the op's own kernel, and differentiates its reference kernel."""

    @staticmethod
    def forward(ctx: Any, call: Kernel, reference: Kernel, structure: Any, *leaves: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[leaf if isinstance(leaf, Tensor) else None for leaf in leaves])
        ctx.numbers = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.reference, ctx.structure = reference, structure
        results = call(*pytree.tree_unflatten(leaves, structure))
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        with torch.enable_grad():
            # Views, so that a tensor that is passed twice gets each use's gradient once.
            pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            leaves = [number if saved is None else saved.view_as(saved) for saved, number in pairs]
            results = ctx.reference(*pytree.tree_unflatten(leaves, ctx.structure))
        outputs = zip(pytree.tree_leaves(results), grads, strict=True)
        used = [(y, dy) for y, dy in outputs if dy is not None and y.requires_grad]
        found = torch.autograd.grad(
            [y for y, _ in used],
            [leaf for leaf, needed in zip(leaves, needs, strict=True) if needed],
            [dy for _, dy in used],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        left = iter(found)
        return None, None, None, *[next(left) if needed else None for needed in needs]


def for_graphs(schema: torch.FunctionSchema, call: Kernel, reference: Kernel) -> Kernel:
    """`call` for a caller that may want gradients."""

    def run(*args: Any, **keywords: Any) -> Any:
        if keywords:
            left = schema.arguments[len(args) :]
            args += tuple(keywords.get(one.name, one.default_value) for one in left)
        if is_transformed():
            return reference(*args)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return call(*args)
        if schema.is_mutable:
            return reference(*args)
        leaves, structure = pytree.tree_flatten(args)
        apply: Any = _ThroughReference.apply
        results = apply(call, reference, structure, *leaves)
        return list(results) if isinstance(results, tuple) else results

    return run
