"""Which gradients a Function computes, and when its backward may overwrite what it saved."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def spread(grads: Iterable[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The wanted gradients in their inputs' places."""
    left = iter(grads)
    return tuple([next(left) if needed else None for needed in needs])


def owns_saved(result: Tensor) -> bool:
    """For a forward: whether nobody else can reach what it saves.

    A saved-tensor hook may keep what it is given, and a tracer's tensors are subclasses.
    """
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True) is None and type(result) is Tensor
    )


def claim_saved(ctx: Any) -> bool:
    """Whether this backward may overwrite what was saved. If so, no later one can run.

    The forward has set `ctx.owns_saved`, and `ctx.claimed` to False.
    """
    if ctx.claimed:
        raise RuntimeError(
            "xops overwrote this call's saved tensors in an earlier backward that did not finish. "
            "Run the forward again, or pass retain_graph=True to a backward that may be repeated."
        )
    if (
        ctx.owns_saved
        and not torch.compiler.is_compiling()
        and not torch._C._autograd._get_current_graph_task_keep_graph()
    ):
        ctx.claimed = True
    return bool(ctx.claimed)


class WithValues(torch.autograd.Function):
    """Other memory, which autograd takes for `source`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, make: Any) -> Any:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None
