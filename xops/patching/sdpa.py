"""Grouped heads under a mask, for which transformers repeats the keys and values."""

import ast
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from xops._ops.recorded import is_transformed
from xops.functional.autocast import product_dtype
from xops.patching.fusion import find_by_rewriting
from xops.patching.reading.rewriting import Body

_HOME = "transformers.integrations.sdpa_attention"
_DECISION = "use_gqa_in_sdpa"


def _always_group(body: Body) -> None:
    for call in body.calls():
        if getattr(call.func, "id", None) == _DECISION:
            body.replace(call, ast.Constant(True))


def _kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, heads: int) -> int:
    """The one that PyTorch would choose if k and v had this many heads."""
    dtype = product_dtype(q)

    def like(x: Tensor, count: int) -> Tensor:
        shape = len(x), count, *x.shape[2:]
        return x.new_empty(shape[-1:], dtype=dtype).expand(shape).requires_grad_(x.requires_grad)

    tensors = like(q, q.shape[1]), like(k, heads), like(v, heads)
    choice: int = torch._fused_sdp_choice(*tensors, mask, enable_gqa=heads != q.shape[1])
    return choice


def grouping(attend: Any) -> Callable[..., Any] | None:
    """If this is transformers' own function for SDPA, a copy of it that repeats nothing."""
    scope = getattr(attend, "__globals__", {})
    decision = getattr(scope.get(_DECISION), "__globals__", None)
    if scope.get("__name__") != _HOME or decision is not scope:  # or it is somebody else's
        return None
    found = find_by_rewriting(attend, _always_group).result
    return None if isinstance(found, str) else found.function


def with_grouped_heads(attend: Any, q: Any, k: Any, v: Any, mask: Any) -> Callable[..., Any]:
    """`attend`, or a copy that repeats nothing, if PyTorch's kernel stays the same fused one."""
    if (
        not (torch.compiler.is_compiling() or is_transformed())
        and (copy := grouping(attend))
        and q.shape[1] != k.shape[1]
        and (q.is_cuda or q.is_cpu)
        and torch.backends.cuda.math_sdp_enabled()  # or asking for a kernel may raise
        and SDPBackend.MATH.value
        != _kernel(q, k, v, mask, k.shape[1])
        == _kernel(q, k, v, mask, q.shape[1])
    ):
        return copy
    return attend  # type: ignore[no-any-return]
