"""RMSNorms, and the decoder layers whose residual adds they take in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xops.functional.rms_norm import forked_rms_norm, rms_norm
from xops.nn.bypass import has_hooks, parameter, weight_obstacle
from xops.patching.fusion import (
    SWITCHED_OFF,
    Fusion,
    Module,
    first_obstacle,
    has_fused_forward,
    installed,
    original,
)


@dataclass(frozen=True)
class Norm(Fusion):
    switches = ("norm",)

    eps: str  # the attribute's name
    offset: float = 0.0
    promotes: bool = True  # the result takes the weight's dtype if that is wider

    def obstacle(self, module: Module) -> str | None:
        if not self.config.norm:
            return SWITCHED_OFF
        if isinstance(getattr(module, self.eps), Tensor):
            return "has a tensor as its eps"
        if parameter(module, "weight").dim() != 1:
            return "has a weight of several dimensions"
        return weight_obstacle(module)

    def obstacles(self, module: Module) -> dict[str, str | None]:
        return {"norm": self.obstacle(module)}

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or self.obstacle(module):
            return original(module, *args, **kwargs)
        x, weight = args[0], parameter(module, "weight")
        if self.promotes and weight.dtype != x.dtype:
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
        return rms_norm(x, weight, getattr(module, self.eps), offset=self.offset)

    def forked(self, module: Module, x: Tensor) -> Any:
        """The norm, and x."""
        weight = parameter(module, "weight")
        if weight.dtype != x.dtype:
            return self(module, x), x
        return forked_rms_norm(x, weight, getattr(module, self.eps), self.offset)

    def after_add(self, module: Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        weight = parameter(module, "weight")
        if not weight.dtype == residual.dtype == torch.promote_types(x.dtype, residual.dtype):
            total = residual + x
            return self(module, total), total
        eps = getattr(module, self.eps)
        x = x if x.dtype == weight.dtype else x.to(weight.dtype)
        return rms_norm(x, weight, eps, offset=self.offset, residual=residual)


def _norm_obstacle(norm: Module) -> str | None:
    fusion = installed(norm)
    if not isinstance(fusion, Norm) or not has_fused_forward(norm):
        return "is not a fused norm"
    return "has hooks" if has_hooks(norm) else fusion.obstacle(norm)


@dataclass(frozen=True)
class DecoderLayer(Fusion):
    """input_layernorm, self_attn and mlp, with a residual around each half.

    The first add joins the norm after it. The second stays: its norm is in the next layer, which
    hooks, checkpointing and sharding treat as a unit. Both adds of the backward join the norms.
    """

    switches = ("norm",)

    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    multiplier: str | None = None  # the attribute that scales both branches

    def _obstacle(self, layer: Module) -> str | None:
        if not self.config.norm:
            return SWITCHED_OFF
        return first_obstacle(layer, [self.before_mlp], _norm_obstacle)

    def obstacles(self, module: Module) -> dict[str, str | None]:
        return {"residual add": self._obstacle(module)}

    def _finish(self, layer: Module, after: str | None, branch: Tensor) -> Tensor:
        if after:
            branch = layer._modules[after](branch)
        return branch * getattr(layer, self.multiplier) if self.multiplier else branch

    def __call__(self, layer: Module, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or "attention_mask" not in kwargs or self._obstacle(layer):
            return original(layer, *args, **kwargs)
        children = layer._modules
        first, second = children["input_layernorm"], children[self.before_mlp]
        fusions: list[Any] = [installed(first), installed(second)]
        x = args[0]
        normal, x = (first(x), x) if _norm_obstacle(first) else fusions[0].forked(first, x)
        attended, _ = children["self_attn"](hidden_states=normal, **kwargs)
        attended = self._finish(layer, self.after_attention, attended)
        normal, residual = fusions[1].after_add(second, attended, x)
        return residual + self._finish(layer, self.after_mlp, children["mlp"](normal))
