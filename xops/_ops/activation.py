"""The gate's activations in plain PyTorch, under the numbers that the ops take."""

import torch
import torch.nn.functional as F
from torch import Tensor

SILU = 0  # as in csrc/common/activation.h


def activate(gate: Tensor, activation: int) -> Tensor:
    return F.silu(gate)


def _through_activation(grad: Tensor, gate: Tensor, activation: int) -> Tensor:
    result: Tensor = torch.ops.aten.silu_backward(grad, gate)
    return result


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def gated(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    """act(gate) * up, rounded once."""
    return (activate(_widen(gate), activation) * up).to(gate.dtype)


def gated_grads(dhidden: Tensor, gate: Tensor, up: Tensor, activation: int) -> list[Tensor]:
    """The gradients of gate and up, each rounded once."""
    dhidden, wide_gate = _widen(dhidden), _widen(gate)
    dgate = _through_activation(dhidden * up, wide_gate, activation)
    dup = dhidden * activate(wide_gate, activation)
    return [dgate.to(gate.dtype), dup.to(gate.dtype)]
