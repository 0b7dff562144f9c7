"""Checks that code treats each token by itself, whatever its place and whatever is beside it.

The code runs on tensors without data. Their number of tokens is a prime that no other size equals,
so each op shows which of its axes counts tokens. An op that is not listed here is refused.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xops.patching.reading.probes import Unsupported


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLS = _names("empty zeros ones full new_empty new_zeros new_ones new_full empty_strided")
_RESHAPES = _names("view _unsafe_view reshape _reshape_alias")
# If one of these mixed tokens, its result would have no axis of tokens, or two.
_KEEP_TOKENS_APART = _names(
    "_to_copy alias clone copy detach expand permute repeat squeeze t transpose unsqueeze "
    "view_as_complex view_as_real mm addmm bmm baddbmm fill zero masked_fill where "
    "empty_like zeros_like ones_like full_like bernoulli uniform native_dropout floor_divide"
)
_ALONG_AN_AXIS = _names(
    "_softmax _log_softmax amax amin argmax cat stack cumsum flip gather glu index_select "
    "linalg_vector_norm logsumexp max mean min roll scatter scatter_add select slice sort split "
    "split_with_sizes sum topk unbind var"
)
_OVER_THE_LAST_AXES = _names("native_layer_norm _fused_rms_norm")
_READ_MEMORY = _names("data_ptr untyped_storage storage __dlpack__")


def _arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return {p.name: given.get(p.name, p.default_value) for p in parameters}


class NoKernels(TorchFunctionMode):
    """Somebody's own kernel would be launched on memory that does not exist."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READ_MEMORY:
            raise Unsupported("runs a kernel of its own")
        return func(*args, **kwargs or {})


class Tokenwise(TorchDispatchMode):
    """Raises Unsupported at the first op that may mix tokens or depend on their places."""

    def __init__(self, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tokens = tokens
        self.trace: list[Any] = []  # which must not depend on the number of tokens

    def axes(self, x: Any) -> list[int]:
        sizes = x.shape if isinstance(x, Tensor) else ()
        return [axis for axis, size in enumerate(sizes) if size and size % self.tokens == 0]

    def _has_each_token_once(self, x: Tensor) -> bool:
        return [x.shape[axis] for axis in self.axes(x)] == [self.tokens]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, leaves = func.overloadpacket.__name__.removesuffix("_"), tree_leaves((args, kwargs))
        is_pointwise = torch.Tag.pointwise in func.tags
        numbers = (int, float) if is_pointwise else (float,)
        self.trace.append((func, [leaf for leaf in leaves if type(leaf) in numbers]))
        inputs = [leaf for leaf in leaves if self.axes(leaf)]
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if name in _FILLS or not (inputs or any(map(self.axes, outputs))):
            return result
        is_apart = func.namespace == "aten" and all(
            map(self._has_each_token_once, inputs + outputs)
        )
        if not (is_apart and (is_pointwise or self._allows(name, func, args, kwargs, outputs))):
            raise Unsupported(f"may mix tokens in {name}")
        return result

    def _allows(self, name: str, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> bool:
        given = _arguments(func, args, kwargs)
        first = next((x for x in tree_leaves(args) if self.axes(x)), None)
        if first is None:
            return bool(name == "expand")
        (axis,), (new_axis,) = self.axes(first), self.axes(outputs[0])
        if name in _RESHAPES:
            return bool(first.shape[:axis].numel() == outputs[0].shape[:new_axis].numel())
        if name in _OVER_THE_LAST_AXES:
            return self.tokens not in given["normalized_shape"]
        if name == "constant_pad_nd":
            return bool(len(given["pad"]) // 2 < first.dim() - axis)
        if name in ("index", "embedding"):  # a table that tokens look their rows up in
            return not self.axes(args[0])
        if name in _ALONG_AN_AXIS:
            along = tree_leaves(given.get("dim", given.get("dims"))) or [None]
            # No token is missing from the result, so a slice along them is whole.
            return name in ("slice", "stack") or all(
                other is not None and other % first.dim() != axis for other in along
            )
        return name in _KEEP_TOKENS_APART
