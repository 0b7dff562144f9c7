"""A matrix product together with the sums of its left operand's rows."""

from typing import Any

import torch
from torch import Tensor

from xops._ops import operand_sum as ops
from xops.functional.autocast import autocast_inputs, cast_all, is_saved_elsewhere
from xops.functional.entry import applying, differentiable, refuse_double_backward


class _OperandSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        copies = autocast_inputs((a, b))
        results = tuple(ops.forward(*copies))
        pairs = zip((a, b), copies, strict=True)
        a, b = [given if is_saved_elsewhere(given, copy) else copy for given, copy in pairs]
        wants_a, wants_b = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        return results

    @staticmethod
    def backward(ctx: Any, dproduct: Tensor, dsums: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        a, b = cast_all(ctx.saved_tensors, dproduct.dtype)
        return (
            None if b is None else torch.addmm(dsums[:, None], dproduct, b.T),
            None if a is None else a.T @ dproduct,
        )


_operand_sum = differentiable(
    "gemm_fused_operand_sum(Tensor a, Tensor b) -> (Tensor, Tensor)",
    training=applying(_OperandSum),
    inference=lambda a, b: tuple(ops.forward(*autocast_inputs((a, b)))),
    plain=lambda a, b: tuple(ops.plain(a, b)),
)


def gemm_fused_operand_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """(a @ b, a.sum(1)) in one pass over a, for a [M, K] and b [K, N], each in either layout.

    With a = dy.T and b = x, these are a linear layer's weight and bias gradients.
    """
    product, sums = _operand_sum(a, b)
    return product, sums
