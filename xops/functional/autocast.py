"""What autocast does to an op's inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from xops._ops.cast import cast

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)  # autocast leaves float64 alone


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast that is on for the tensor's device, if one is."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(tensor, Tensor):
        return None
    device = "cuda" if tensor.is_cuda else tensor.device.type  # the second takes a microsecond
    if (device == "cuda" or is_autocast_available(device)) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def autocast_inputs(inputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs as autocast would hand them to a matrix product."""
    dtype = autocast_dtype(inputs[0])
    if dtype is None:
        return inputs
    results = list(inputs)
    indices = [
        index
        for index, value in enumerate(inputs)
        if isinstance(value, Tensor) and value.dtype != dtype and value.dtype in _CASTABLE
    ]
    if indices:
        for index, copy in zip(indices, cast([inputs[i] for i in indices], dtype), strict=True):
            results[index] = copy
    return results


def promote_under_autocast(first: Tensor, second: Any) -> tuple[Tensor, Any]:
    """Autocast mixes dtypes by design, and leaves an elementwise op to promote them."""
    if isinstance(second, Tensor) and autocast_dtype(first) and second.dtype != first.dtype:
        dtype = torch.promote_types(first.dtype, second.dtype)
        return first.to(dtype), second.to(dtype)
    return first, second
