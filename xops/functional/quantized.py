"""bitsandbytes' 4-bit weights, which are dequantised for each pass and never kept that way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_4bit(weight: object) -> bool:
    """Whether it is a Params4bit that has been quantised, without importing that class."""
    return type(weight).__name__ == "Params4bit" and vars(weight)["quant_state"] is not None


class Quantized:
    """Not a tensor, so that autocast and autograd pass it by."""

    def __init__(self, weight: Any) -> None:
        self.packed, self.state = weight.data, weight.quant_state

    def dense(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed, self.state).to(dtype)


def dense(values: Sequence[Any], dtype: torch.dtype) -> Sequence[Any]:
    if Quantized not in map(type, values):
        return values
    return [value.dense(dtype) if type(value) is Quantized else value for value in values]
