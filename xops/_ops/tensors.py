"""Shapes and dtypes as the reference kernels need them."""

import math

import torch
from torch import Tensor

Maybe = Tensor | None


def given(tensor: Maybe) -> Tensor:
    if tensor is None:
        raise ValueError("a tensor that the wanted gradients need is None")
    return tensor


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def token_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def any_width(*tensors: Maybe) -> int:
    """The last size of the first that is given, or 0 where no wanted gradient depends on it."""
    return next((tensor.shape[-1] for tensor in tensors if tensor is not None), 0)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(token_count(tensor), tensor.shape[-1])


def new_padded(like: Tensor, *sizes: int) -> Tensor:
    """With the rows' stride that padded() in csrc/common/matrix.h gives."""
    wide = *sizes[:-1], (sizes[-1] + 63) // 64 * 64
    return like.new_empty_strided(sizes, [math.prod(wide[d + 1 :]) for d in range(len(wide))])


def own(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a new matrix without making it a view, which a caller could not modify in place."""
    result: Tensor = torch.ops.aten._unsafe_view(matrix.contiguous(), shape)
    return result
