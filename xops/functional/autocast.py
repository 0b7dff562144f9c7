"""What autocast does to an op's inputs."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from xops._ops.cast import cast
from xops.functional.saving import owns_saved

_CASTABLE = {torch.float32, torch.bfloat16, torch.float16}  # autocast leaves float64 alone
_CAST_TO = {dtype: _CASTABLE - {dtype} for dtype in (*_CASTABLE, torch.float64)}
# By the weight's id. A WeakValueDictionary would take each call several microseconds.
_saved_copies: dict[int, weakref.ref[Tensor]] = {}
_MOST_SAVED_COPIES = 1 << 14


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast that is on for the tensor's device, if one is."""
    if not isinstance(tensor, Tensor):
        return None
    # This quick test does not know of every kind of device, such as MPS.
    if not torch._C._is_any_autocast_enabled() and (tensor.is_cuda or tensor.is_cpu):
        return None
    device = "cuda" if tensor.is_cuda else tensor.device.type  # the second takes a microsecond
    if (device == "cuda" or is_autocast_available(device)) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take x now."""
    return (x.dtype != torch.float64 and autocast_dtype(x)) or x.dtype


def autocast_inputs(inputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs as autocast would hand them to a matrix product."""
    dtype = autocast_dtype(inputs[0])
    return inputs if dtype is None else cast_all(inputs, dtype)


def were_cast(given: Sequence[Any], inputs: Sequence[Any]) -> Sequence[bool]:
    """Which inputs autocast has changed, or nothing if it is off.

    Their gradients are computed in fp32, so that none is rounded to both 16-bit types in turn.
    """
    return () if inputs is given else [*map(operator.is_not, given, inputs)]


def is_saved_elsewhere(weight: Any, copy: Any) -> bool:
    """For a forward: whether an earlier call has saved its own cast of this weight.

    Calls that share a weight would hold a copy each until the backward, where autocast's cache
    holds one. So all but the first save the weight itself, and cast it again.
    """
    if copy is weight or not owns_saved(copy):
        return False
    if (earlier := _saved_copies.get(id(weight))) and earlier() is not None:
        return True
    if len(_saved_copies) == _MOST_SAVED_COPIES:
        _saved_copies.clear()
    _saved_copies[id(weight)] = weakref.ref(copy)
    return False


def cast_all(inputs: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Casts the floating-point tensors among the inputs, in one launch."""
    others = _CAST_TO[dtype]
    tensors = [value for value in inputs if isinstance(value, Tensor) and value.dtype in others]
    copies: list[Any] = cast(tensors, dtype) if tensors else []
    if len(copies) == len(inputs):
        return copies
    copy_of = dict(zip(map(id, tensors), copies, strict=True))
    return [copy_of.get(id(value), value) for value in inputs]


def promote_under_autocast(first: Tensor, second: Any) -> tuple[Tensor, Any]:
    """Autocast mixes dtypes by design, and leaves an elementwise op to promote them."""
    if isinstance(second, Tensor) and autocast_dtype(first) and second.dtype != first.dtype:
        dtype = torch.promote_types(first.dtype, second.dtype)
        return first.to(dtype), second.to(dtype)
    return first, second
