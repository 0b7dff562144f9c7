"""The gated MLP's forward under PyTorch's non-reentrant checkpointing.

The first pass throws away what is saved. The second one stops as soon as the last tensor is saved,
which an autograd function does only when it returns. So there the function ends at the hidden
values, and the down projection follows outside it, if the pass gets that far.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import _StopRecomputationError

from xops._ops import gated_mlp as ops
from xops._ops import projections
from xops._ops.layer import NO_LORA, lora_of_layer
from xops._ops.tensors import Maybe, own, token_count

_DOWN = 2  # among the layers
_HOME = "torch.utils.checkpoint"
_FIRST_PASS, _SECOND_PASS = "_checkpoint_hook", "_recomputation_hook"


def _pass_of(pack: Any) -> str | None:
    """Which pass has installed this saved-tensor hook."""
    # A selective policy needs the same ops in both passes.
    modes = _get_current_dispatch_mode_stack()
    if getattr(pack, "__module__", None) != _HOME or _HOME in (type(m).__module__ for m in modes):
        return None
    return str(pack.__qualname__.partition(".")[0])


def stop_second_pass() -> None:
    """Raises the exception that ends a second pass, if this is one.

    While torch 2.11 records the memory's history, it loses that exception on its way out of an
    autograd function, and raises a SystemError.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks and _pass_of(hooks[0]) == _SECOND_PASS:
        raise _StopRecomputationError


def _placeholder(like: Tensor, *sizes: int) -> Tensor:
    return like.new_empty(()).expand(sizes)


def forward(
    ctx: Any, inputs: Sequence[Tensor], activation: int, planes: int,
    settings: Sequence[float], seed: Maybe, factors: Sequence[Tensor], residual: Maybe,
) -> list[Tensor]:  # fmt: skip
    """The op's results. Also sets what `claim_saved` reads.

    In a second pass y is a placeholder, and `ctx.finish` computes it.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    current, (x, _, _, w3, _, _, b3) = hooks and _pass_of(hooks[0]), inputs
    # The second pass makes new planes for each backward, which nobody else can reach.
    is_private = hooks is None or current == _FIRST_PASS
    ctx.owns_saved, ctx.claimed = bool(planes) and is_private and type(x) is Tensor, False

    results: list[Tensor]
    if current == _FIRST_PASS and planes == 2:
        results = ops.forward(*inputs, activation, 1, settings, seed, factors, residual)
        results[1] = _placeholder(x, 2, token_count(x), w3.shape[1])
    elif current == _SECOND_PASS and planes:
        results = ops.hidden(*inputs, activation, planes, settings, seed, factors)
        hidden, shape = results[0], (*x.shape[:-1], len(w3))

        def finish() -> Tensor:
            lora = lora_of_layer(_DOWN, settings, seed, factors)
            y = own(projections.forward(hidden[0], [w3], b3, None, None, *lora)[0], shape)
            return y if residual is None else y.add_(residual)

        ctx.finish = finish
        results = [_placeholder(x, *shape), *results[planes - 1 :]]
    elif current == _SECOND_PASS and not factors:
        ctx.finish = lambda: ops.forward(*inputs, activation, 0, *NO_LORA, residual)[0]
        results = [_placeholder(x, *x.shape[:-1], len(w3))]
    else:
        results = ops.forward(*inputs, activation, planes, settings, seed, factors, residual)
    return results
