"""RMSNorm as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from xops._ops.tensors import wide_dtype
from xops.functional.rms_norm import rms_norm


class RMSNorm(nn.RMSNorm):
    """torch.nn.RMSNorm over the last dimension, fused, with the same `state_dict`.

    Called with a residual, it returns (norm(x + residual), x + residual).
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        if len(self.normalized_shape) != 1:
            raise ValueError(f"normalized_shape is {normalized_shape}, expected one width")

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        weight, eps = self.weight, self.eps
        if weight is None and x.shape[-1:] != self.normalized_shape:
            raise ValueError(
                f"x has shape {list(x.shape)}, expected [..., {self.normalized_shape[0]}]"
            )
        if eps is None:
            eps = torch.finfo(wide_dtype(x)).eps
        return rms_norm(x, weight, eps, residual=residual)
