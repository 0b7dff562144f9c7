"""How a public function reaches its ops, whatever PyTorch is doing around it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from xops._ops.compile_cache import tag_compiled_graphs
from xops._ops.library import LIBRARY
from xops._ops.recorded import Kernel, is_transformed
from xops.functional.checkpointed import stop_second_pass


def applying(function: type[torch.autograd.Function]) -> Kernel:
    """`function.apply` outside torch.func, without the microseconds of its wrapper in Python."""
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    unwrap = torch._C._functorch.unwrap_if_dead  # for a tensor that has outlived a transform

    def run(*args: Any) -> Any:
        try:
            return apply(*[unwrap(arg) if type(arg) is Tensor else arg for arg in args])
        except SystemError:
            stop_second_pass()
            raise

    return run


def differentiable(
    schema: str, *, training: Kernel, inference: Kernel, plain: Kernel
) -> Callable[..., Any]:
    """Joins three forms of one computation, which all take the schema's arguments.

    `training` applies an autograd function, and `inference`, which costs less, is for calls that
    need no gradient. `plain` is ordinary PyTorch, for torch.func, forward-mode AD, torch.jit.trace
    and ONNX. The whole is also the op of this schema, so that it stays one differentiable node in
    a traced graph.
    """
    name = schema[: schema.index("(")]

    def call(*args: Any, is_in_op: bool = False) -> Any:
        if is_compiling() and not is_in_op:
            return op(*args)
        if is_transformed():
            return plain(*args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return training(*args)
        return inference(*args)

    def run_as_op(*args: Any) -> Any:
        if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
            return plain(*args)
        tag_compiled_graphs()
        return call(*args, is_in_op=True)

    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run_as_op, "CompositeImplicitAutograd")
    op = getattr(torch.ops.xops, name).default
    return call


def is_differentiated(*args: Any) -> bool:
    return (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)) or is_transformed()


def is_recorded(*args: Any) -> bool:
    """Whether eager autograd, and nothing else, follows a call with these arguments."""
    if is_compiling() or is_transformed():
        return False
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def refuse_double_backward() -> None:
    """For a backward that autograd cannot see into, whose results it would take for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "xops' fused backward cannot be differentiated again, so create_graph=True is not "
            "supported. For higher derivatives use torch.func, under which xops runs plain PyTorch."
        )
