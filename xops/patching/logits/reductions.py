"""What lazy logits answer without a matrix of all tokens and words."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.tensors import as_matrix, wide_dtype
from xops.functional.autocast import autocast_dtype
from xops.functional.cross_entropy import linear_cross_entropy
from xops.functional.entry import refuse_double_backward
from xops.functional.saving import spread
from xops.nn.bypass import loss_obstacle
from xops.patching.logits.recipe import Recipe, autocasting, dim_is_last

CHUNK_ELEMENTS = 1 << 26  # of the logits that a reduction holds at a time
# Where each takes `dim`, after the logits.
_REDUCTIONS = dict.fromkeys(("logsumexp", "argmax", "max", "amax", "sum", "mean", "gather"), 0)
_REDUCTIONS |= {"topk": 1}


def _cross_entropy(recipe: Recipe, target: Tensor, options: dict[str, Any]) -> Tensor | None:
    """F.cross_entropy passes on all of its options by name."""
    scale, cap = recipe.scale, recipe.cap
    if (
        scale is None
        or not (math.isfinite(scale) and (cap is None or 0 < cap < math.inf))
        or any(options[name] is not None for name in ("weight", "size_average", "reduce"))
        or (type(target), target.dtype, target.dim()) != (Tensor, torch.int64, 1)
        or target.shape != recipe.layout.shape[:-1]
        or not target.device == recipe.device == recipe.rows.device
    ):
        return None
    dtype = recipe.layout.dtype
    dtype = wide_dtype(recipe.layout) if autocast_dtype(target) else dtype
    weight, *bias = recipe.source.parameters()
    with autocasting(recipe.device, recipe.source.autocast):
        loss = linear_cross_entropy(
            recipe.rows,
            weight,
            target,
            bias=bias[0] if bias else None,
            logit_scale=scale if cap is None else scale * cap,
            softcap=cap,
            **{name: options[name] for name in ("ignore_index", "reduction", "label_smoothing")},
        )
    recipe.source.call.is_fused = True
    return loss.to(dtype)


def _chunks(rows: Tensor, weight: Tensor) -> list[slice]:
    count = max(1, CHUNK_ELEMENTS // len(weight))
    return [slice(first, first + count) for first in range(0, len(rows), count)]


class _InChunks(torch.autograd.Function):
    """`reduce(rows, parameters, part)` gives a tuple. The backward computes each chunk again."""

    @staticmethod
    def forward(ctx: Any, reduce: Callable[..., Any], rows: Tensor, *parameters: Tensor) -> Any:
        ctx.reduce = reduce
        ctx.save_for_backward(rows, *parameters)
        parts = [reduce(rows[part], parameters, part) for part in _chunks(rows, parameters[0])]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        rows, *parameters = leaves = [t.detach().requires_grad_(needs) for t, needs in pairs]
        totals = [torch.zeros_like(t, dtype=wide_dtype(t)) for t in leaves if t.requires_grad]
        for part in _chunks(rows, parameters[0]):
            with torch.enable_grad():
                chunk = rows[part]
                result = ctx.reduce(chunk, parameters, part)[0]
            trained = [tensor for tensor in (chunk, *parameters) if tensor.requires_grad]
            grads = torch.autograd.grad(result, trained, grad[part])
            for tensor, total, one in zip(trained, totals, grads, strict=True):
                (total[part] if tensor is chunk else total).add_(one)
        return spread(totals, ctx.needs_input_grad)


def _over_the_vocabulary(recipe: Recipe, func: Any, args: Any, kwargs: Any) -> Any:
    name, leading = func.__name__, recipe.layout.shape[:-1]
    args, kwargs, place = list(args), dict(kwargs), _REDUCTIONS[name]
    holder, key = (args, place) if len(args) > place else (kwargs, "dim")
    dim = args[place] if len(args) > place else kwargs.get("dim", -1 if name == "topk" else None)
    if not dim_is_last(dim, recipe.layout) or "out" in kwargs:
        return None
    holder[key] = -1
    index = None
    if name == "gather":
        index = args.pop() if len(args) == 2 else kwargs.pop("index", None)
        if not isinstance(index, Tensor) or index.shape[:-1] != leading or not index.numel():
            return None
        index = as_matrix(index)
    active, kinds = autocast_dtype(recipe.rows), []

    def reduce(rows: Tensor, parameters: Any, part: slice) -> tuple[Tensor, ...]:
        logits = recipe.of(rows, parameters)
        with autocasting(recipe.device, active):
            result = func(
                logits, *args, **kwargs, **{} if index is None else {"index": index[part]}
            )
        kinds.append(type(result))
        return (result,) if isinstance(result, Tensor) else tuple(result)

    inputs = [t.to(recipe.source.dtype) for t in (recipe.rows, *recipe.source.parameters())]
    results = _InChunks.apply(reduce, as_matrix(inputs[0]), *inputs[1:])
    results = [result.view((*leading, *result.shape[1:])) for result in results]
    return results[0] if kinds[0] is Tensor else kinds[0](results)


def reduced(recipe: Recipe, func: Any, args: Any, kwargs: Any) -> Any:
    """`func(logits, *args, **kwargs)`, or None if that needs the logits whole."""
    if recipe.layout.numel() == 0:
        return None
    if func is F.cross_entropy and not loss_obstacle():
        return _cross_entropy(recipe, args[0], kwargs)
    if func.__name__ in _REDUCTIONS:
        return _over_the_vocabulary(recipe, func, args, kwargs)
    return None
