"""Contiguous copies of several tensors in another dtype, from one launch."""

import torch

from xops._ops.library import define, no_flops

cast = define(
    "cast(Tensor[] tensors, ScalarType dtype) -> Tensor[]",
    reference=lambda tensors, dtype: [
        tensor.to(dtype, memory_format=torch.contiguous_format, copy=True) for tensor in tensors
    ],
    fake=lambda tensors, dtype: [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors],
    flops=no_flops,
)
