"""Gated MLPs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from xops._ops.activation import GELU, GELU_TANH, SILU
from xops.functional.gated_mlp import gated_mlp
from xops.nn.bypass import call_obstacle, linear_obstacle
from xops.patching.fusion import SWITCHED_OFF, Fusion, Module, first_obstacle, original

_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": SILU,
    "transformers.activations.SiLUActivation": SILU,
    "transformers.activations.GELUActivation": GELU,
    "transformers.activations.GELUTanh": GELU_TANH,
    "transformers.activations.NewGELUActivation": GELU_TANH,
}


def _activation(layer: Module) -> int | None:
    if type(layer) is nn.GELU:
        return GELU if layer.approximate == "none" else GELU_TANH
    return _ACTIVATIONS.get(f"{type(layer).__module__}.{type(layer).__name__}")


def _activation_obstacle(layer: Module) -> str | None:
    return f"is a {type(layer).__name__}" if _activation(layer) is None else call_obstacle(layer)


def _idle_obstacle(layer: Module) -> str | None:
    idle = type(layer) is nn.Identity or (
        type(layer) is nn.Dropout and not (layer.training and layer.p)
    )
    return call_obstacle(layer) if idle else f"is an active {type(layer).__name__}"


@dataclass(frozen=True)
class GatedMlp(Fusion):
    """The fields name the module's children and attributes."""

    projections: tuple[str, ...]  # gate, up and down; or gate and up packed, and down
    activation: str | None = None  # SiLU if there is none
    between: tuple[str, ...] = ()  # must do nothing
    after: tuple[str, ...] = ()
    gate_last: str | None = None  # whether the packed gate is the second half

    def _obstacle(self, module: Module) -> str | None:
        if not self.config.mlp:
            return SWITCHED_OFF
        return (
            first_obstacle(module, self.projections, linear_obstacle)
            or (self.activation and first_obstacle(module, [self.activation], _activation_obstacle))
            or first_obstacle(module, self.between, _idle_obstacle)
        )

    def obstacles(self, module: Module) -> dict[str, str | None]:
        return {"mlp": self._obstacle(module)}

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or self._obstacle(module):
            return original(module, *args, **kwargs)
        children = module._modules
        *inner, down = [children[name] for name in self.projections]
        weights: list[Tensor | None] = [layer.weight for layer in inner]
        biases: list[Tensor | None] = [layer.bias for layer in inner]
        if self.gate_last and getattr(module, self.gate_last):
            weights, biases = _swapped_halves(weights[0]), _swapped_halves(biases[0])
        elif len(inner) == 1:
            weights, biases = [*weights, None], [*biases, None]
        activation = _activation(children[self.activation]) if self.activation else SILU
        settings = activation, self.config.recompute_mlp
        y = gated_mlp(args[0], *weights, down.weight, *biases, down.bias, *settings)
        for name in self.after:
            y = children[name](y)
        return y


def _swapped_halves(packed: Tensor | None) -> list[Tensor | None]:
    return [None, None] if packed is None else [*reversed(packed.chunk(2))]
