"""What an autograd function saves, and when its backward may overwrite that."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from xops.functional.quantized import Quantized, dense

_CHECKPOINT = "torch.utils.checkpoint"
# The passes of a non-reentrant checkpoint have the names of their saved-tensor hooks' classes.
FIRST_PASS, SECOND_PASS = "_checkpoint_hook", "_recomputation_hook"
NO_HOOKS, OTHER_HOOKS = "none", "other"


def current_pass() -> str:
    """Who has installed the saved-tensor hooks that are in force."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return NO_HOOKS
    # A selective policy needs the same ops in both passes.
    homes = [type(mode).__module__ for mode in _get_current_dispatch_mode_stack()]
    if getattr(hooks[0], "__module__", None) != _CHECKPOINT or _CHECKPOINT in homes:
        return OTHER_HOOKS
    return str(hooks[0].__qualname__.partition(".")[0])


def save_for_backward(ctx: Any, *values: Any) -> None:
    """Like the context's own, but it keeps quantised weights aside.

    In a checkpoint it also keeps trained parameters aside. The graph holds them anyway, and the
    checkpoint's hooks would take the host several microseconds for each. They are detached, as in
    those hooks, so that a later assignment to `.data` does not reach them.
    """
    is_checkpointed = current_pass() in (FIRST_PASS, SECOND_PASS)
    if not is_checkpointed and Quantized not in map(type, values):
        ctx.aside = None
        ctx.save_for_backward(*values)
        return
    ctx.aside = aside = {
        index: value if isinstance(value, Quantized) else value.detach()
        for index, value in enumerate(values)
        if type(value) is Quantized
        or (is_checkpointed and type(value) is Parameter and value.requires_grad)
    }
    ctx.save_for_backward(*[None if i in aside else value for i, value in enumerate(values)])


def saved_tensors(ctx: Any, dtype: torch.dtype) -> Any:
    """With the quantised weights in this dtype."""
    if not ctx.aside:
        return ctx.saved_tensors
    return dense([ctx.aside.get(i, saved) for i, saved in enumerate(ctx.saved_tensors)], dtype)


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
