"""The lazy logits' place in the autograd graph.

A fused loss sends its gradients straight to the hidden states and the weight. The logits' own nodes
still run, with no gradient, because FSDP hangs its hooks on them. If someone watches the logits'
gradient, the loss computes it after all and sends it through these nodes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xops.functional.entry import refuse_double_backward
from xops.functional.saving import spread
from xops.patching.logits.recipe import Operation, Recipe


def _take_recipe(ctx: Any) -> Any:
    """Frees it as autograd frees saved tensors. None if an earlier backward has."""
    recipe = ctx.recipe
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.recipe = ctx.operation = None
    return recipe


def _pull_back(function: Callable[..., Any], inputs: list[Tensor], needs: Any, grad: Tensor) -> Any:
    refuse_double_backward()
    leaves = [x.detach().requires_grad_(needed) for x, needed in zip(inputs, needs, strict=True)]
    with torch.enable_grad():
        result = function(*leaves)
    return torch.autograd.grad(result, [leaf for leaf in leaves if leaf.requires_grad], grad)


def _require(recipe: Recipe | None) -> Recipe:
    if recipe is None:
        raise RuntimeError(
            "Trying to backward through xops' logits a second time. Pass retain_graph=True to the "
            "first backward."
        )
    return recipe


class Project(torch.autograd.Function):
    """From the hidden states and the parameters to the lazy tensor that `make` returns."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], recipe: Recipe, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.recipe = recipe
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe, needs = _take_recipe(ctx), ctx.needs_input_grad
        if recipe is not None:
            # An optimizer's step comes next, and by now most callers have dropped the logits.
            alive = recipe.source.living_tensors()
            if any(tensor.is_pending() for tensor in alive):
                recipe.source.keep_if_trained(may_wait=False)
        if grad is None:
            return (None,) * len(needs)
        inputs = [_require(recipe).rows, *recipe.source.parameters()]
        grads = _pull_back(lambda rows, *rest: recipe.of(rows, rest), inputs, needs[2:], grad)
        return spread(grads, needs)


class Derive(torch.autograd.Function):
    """From lazy logits with this recipe to the lazy result of an operation on them."""

    @staticmethod
    def forward(
        ctx: Any, lazy: Tensor, make: Any, recipe: Recipe, operation: Operation, is_linear: bool
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.recipe, ctx.operation, ctx.is_linear = recipe, operation, is_linear
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        operation, recipe = ctx.operation, _take_recipe(ctx)
        if grad is None:
            return (None,) * 5
        layout = _require(recipe).layout
        if ctx.is_linear:  # so its gradient does not depend on the values
            values = torch.empty(layout.shape, dtype=layout.dtype, device=recipe.device)
        else:
            values = recipe.values()
        return spread(_pull_back(operation, [values], [True], grad), ctx.needs_input_grad)


class Reduce(torch.autograd.Function):
    """Ties `result` to the lazy logits. It is `operation` of them, but came from their source."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, lazy: Tensor, recipe: Recipe, operation: Any) -> Tensor:
        ctx.recipe, ctx.operation = recipe, operation
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operation, recipe = ctx.operation, _require(_take_recipe(ctx))
        alive = recipe.source.living_tensors()
        with torch._C.DisableTorchFunctionSubclass():
            is_watched = recipe.source.is_watched or any(tensor.retains_grad for tensor in alive)
        if ctx.needs_input_grad[0] and not is_watched:
            return grad, None, None, None
        return None, *_pull_back(operation, [recipe.values()], [True], grad), None, None
