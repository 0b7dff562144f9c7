"""SwiGLU as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from xops.functional.gated_mlp import swiglu, swiglu_packed
from xops.functional.gated_mul import silu_mul
from xops.nn.bypass import linear_obstacle


class SwiGLU(nn.Module):
    """w3(silu(w1(x)) * w2(x)), fused.

    The layers are `w12` and `w3` if `packed`, and else `w1`, `w2` and `w3`, as in xFormers'
    module. A `state_dict` of either form loads into either.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        packed: bool = True,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.hidden_features = hidden_features
        self.out_features = in_features if out_features is None else out_features
        self.packed = packed
        self.recompute = recompute
        if packed:
            self.w12 = nn.Linear(in_features, 2 * hidden_features, bias, device, dtype)
        else:
            self.w1 = nn.Linear(in_features, hidden_features, bias, device, dtype)
            self.w2 = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.w3 = nn.Linear(hidden_features, self.out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        w3 = self.w3
        if self.packed:
            w12 = self.w12
            if not (linear_obstacle(w12) or linear_obstacle(w3)):
                return swiglu_packed(
                    x, w12.weight, w3.weight, w12.bias, w3.bias, recompute=self.recompute
                )
            hidden = silu_mul(w12(x))
        else:
            w1, w2 = self.w1, self.w2
            if not (linear_obstacle(w1) or linear_obstacle(w2) or linear_obstacle(w3)):
                weights = w1.weight, w2.weight, w3.weight
                return swiglu(x, *weights, w1.bias, w2.bias, w3.bias, recompute=self.recompute)
            hidden = silu_mul(w1(x), w2(x))
        y: Tensor = w3(hidden)
        return y

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # `state_dict` is load_state_dict's own copy, and the layers read it after this.
        for name in ("weight", "bias"):
            both, gate, up = (f"{prefix}{layer}.{name}" for layer in ("w12", "w1", "w2"))
            present = [key in state_dict for key in (both, gate, up)]
            if self.packed and present == [False, True, True]:
                if state_dict[gate].shape == state_dict[up].shape:
                    state_dict[both] = torch.cat([state_dict.pop(gate), state_dict.pop(up)])
            elif not self.packed and present == [True, False, False]:
                halves = state_dict.pop(both).tensor_split(2)
                state_dict[gate], state_dict[up] = (half.clone() for half in halves)
        super()._load_from_state_dict(state_dict, prefix, *args)
