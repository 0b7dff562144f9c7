"""How a public function reaches its ops, whatever PyTorch is doing around it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from xops._ops.library import LIBRARY, Kernel


def differentiable(
    schema: str, *, function: type[torch.autograd.Function], inference: Kernel, plain: Kernel
) -> Callable[..., Any]:
    """Joins three forms of one computation, which all take the schema's arguments.

    `function` runs when a gradient is needed, and `inference`, which costs less, when none is.
    `plain` is ordinary PyTorch, for torch.func and forward-mode differentiation. The whole is
    also the op of this schema, so that it stays one differentiable node in a traced graph.

    If the last argument is a list of tensors, `function` takes them one by one.
    """
    name = schema[: schema.index("(")]
    ends_in_list = schema.rpartition(", ")[2].startswith("Tensor[]")

    def run(*args: Any) -> Any:
        if _is_transformed():
            return plain(*args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return function.apply(*args[:-1], *args[-1]) if ends_in_list else function.apply(*args)
        return inference(*args)

    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    op = getattr(torch.ops.xops, name).default

    def call(*args: Any) -> Any:
        return op(*args) if torch.compiler.is_compiling() else run(*args)

    return call


def is_differentiated(*args: Any) -> bool:
    return (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)) or _is_transformed()


def is_recorded(*args: Any) -> bool:
    """Whether eager autograd, and nothing else, follows a call with these arguments."""
    if torch.compiler.is_compiling() or _is_transformed():
        return False
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def refuse_double_backward() -> None:
    """For a backward that autograd cannot see into, whose results it would take for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "xops' fused backward cannot be differentiated again, so create_graph=True is not "
            "supported. For higher derivatives use torch.func, under which xops runs plain PyTorch."
        )
