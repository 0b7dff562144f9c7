"""The gate's activations in plain PyTorch, under the numbers that the ops take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xops._ops.tensors import widen

SILU, GELU, GELU_TANH = range(3)  # as in csrc/common/activation.h
_APPROXIMATE = {GELU: "none", GELU_TANH: "tanh"}


def gelu_activation(approximate: str) -> int:
    if approximate == "none":
        return GELU
    if approximate == "tanh":
        return GELU_TANH
    raise ValueError(f'approximate is {approximate!r}, expected "none" or "tanh"')


def activate(gate: Tensor, activation: int) -> Tensor:
    if activation == SILU:
        return F.silu(gate)
    return F.gelu(gate, approximate=_APPROXIMATE[activation])


def _through_activation(grad: Tensor, gate: Tensor, activation: int) -> Any:
    if activation == SILU:
        return torch.ops.aten.silu_backward(grad, gate)
    return torch.ops.aten.gelu_backward(grad, gate, approximate=_APPROXIMATE[activation])


def gated(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    """act(gate) * up, rounded once."""
    return (activate(widen(gate), activation) * up).to(gate.dtype)


def gated_grads(dhidden: Tensor, gate: Tensor, up: Tensor, activation: int) -> list[Tensor]:
    """The gradients of gate and up, each rounded once."""
    dhidden, wide_gate = widen(dhidden), widen(gate)
    dgate = _through_activation(dhidden * up, wide_gate, activation)
    dup = dhidden * activate(wide_gate, activation)
    return [dgate.to(gate.dtype), dup.to(gate.dtype)]
