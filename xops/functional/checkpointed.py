"""The forwards of the gated MLP and of the experts, under PyTorch's non-reentrant checkpointing.

The first pass throws away what is saved. The second one stops as soon as the last tensor is saved,
which an autograd function does only when it returns. So there the function ends at the hidden
values, and the down projection follows outside it, if the pass gets that far.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from xops._ops import experts, gated_mlp, projections
from xops._ops.layer import NO_LORA, lora_of_layer
from xops._ops.tensors import Maybe, own, token_count
from xops.functional.saving import FIRST_PASS, NO_HOOKS, SECOND_PASS, WithValues, current_pass

_DOWN = 2  # among the layers


def stop_second_pass() -> None:
    """Raises the exception that ends a second pass, if this is one.

    While torch 2.11 records the memory's history, it loses that exception on its way out of an
    autograd function, and raises a SystemError.
    """
    if current_pass() == SECOND_PASS:
        raise _StopRecomputationError


def _placeholder(like: Tensor, *sizes: int) -> Tensor:
    return like.new_empty(()).expand(sizes)


def _begin(ctx: Any, x: Tensor, saves: bool) -> str:
    """Returns the current pass, and sets what `claim_saved` reads."""
    current = current_pass()
    # The second pass makes new activations for each backward, which nobody else can reach.
    is_private = current in (NO_HOOKS, FIRST_PASS)
    ctx.owns_saved, ctx.claimed = saves and is_private and type(x) is Tensor, False
    return current


def finished(y: Any) -> Any:
    """An autograd function's result. In a second pass, this is where its values are computed."""
    finish = y.grad_fn.__dict__.pop("finish", None)
    return y if finish is None else WithValues.apply(y, finish)


def mlp_forward(
    ctx: Any, inputs: Sequence[Tensor], activation: int, planes: int,
    settings: Sequence[float], seed: Maybe, factors: Sequence[Tensor], residual: Maybe,
) -> list[Tensor]:  # fmt: skip
    """The op's results, in which y may be a placeholder until it is `finished`."""
    x, _, _, w3, _, _, b3 = inputs
    current = _begin(ctx, x, bool(planes))
    results: list[Tensor]
    if current == FIRST_PASS and planes == 2:
        results = gated_mlp.forward(*inputs, activation, 1, settings, seed, factors, residual)
        results[1] = _placeholder(x, 2, token_count(x), w3.shape[1])
    elif current == SECOND_PASS and planes:
        results = gated_mlp.hidden(*inputs, activation, planes, settings, seed, factors)
        hidden, shape = results[0], (*x.shape[:-1], len(w3))

        def finish() -> Tensor:
            lora = lora_of_layer(_DOWN, settings, seed, factors)
            y = own(projections.forward(hidden[0], [w3], b3, None, None, *lora)[0], shape)
            return y if residual is None else y.add_(residual)

        ctx.finish = finish
        results = [_placeholder(x, *shape), *results[planes - 1 :]]
    elif current == SECOND_PASS and not factors:
        ctx.finish = lambda: gated_mlp.forward(*inputs, activation, 0, *NO_LORA, residual)[0]
        results = [_placeholder(x, *x.shape[:-1], len(w3))]
    else:
        results = gated_mlp.forward(*inputs, activation, planes, settings, seed, factors, residual)
    return results


def experts_forward(ctx: Any, arguments: Sequence[Any], saves: bool) -> list[Tensor]:
    """The op's results, in which y may be a placeholder until it is `finished`."""
    x, *others = arguments
    if _begin(ctx, x, saves) != SECOND_PASS:
        results: list[Tensor] = experts.forward(*arguments, saves)
        return results
    y = _placeholder(x, *experts.Forward(*arguments).y_shape())
    if not saves:
        ctx.finish = lambda: experts.forward(*arguments, False)[0]
        return [y]
    hidden, saved = experts.hidden(*arguments, True)
    ctx.finish = lambda: experts.down(hidden, *others, False)[0]
    return [y, saved]
