"""Gated MLPs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from xops._ops.activation import GELU, GELU_TANH, SILU
from xops.functional import adapted
from xops.functional.gated_mlp import gated_mlp
from xops.nn.bypass import call_obstacle
from xops.patching.fusion import SWITCHED_OFF, Fusion, Module, first_obstacle, original
from xops.patching.layers import Group, outcome, read_group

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

    switches = ("mlp",)

    projections: tuple[str, ...]  # gate, up and down; or gate and up packed, and down
    activation: str | None = None  # SiLU if there is none
    between: tuple[str, ...] = ()  # must do nothing
    after: tuple[str, ...] = ()
    gate_last: str | None = None  # whether the packed gate is the second half

    def _is_swapped(self, module: Module) -> bool:
        return bool(self.gate_last and getattr(module, self.gate_last))

    def _read(self, module: Module) -> Group | str:
        if not self.config.mlp:
            return SWITCHED_OFF
        group = read_group(module, self.projections, self.config.lora_mlp)
        if isinstance(group, str):
            return group
        if not group.plain and self._is_swapped(module):
            return "has adapters, and its gate last"
        return (
            (self.activation and first_obstacle(module, [self.activation], _activation_obstacle))
            or first_obstacle(module, self.between, _idle_obstacle)
            or group
        )

    def obstacles(self, module: Module) -> dict[str, str | None]:
        return outcome(module, "mlp", self.projections, self._read(module))

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        group = self._read(module)
        if kwargs or len(args) != 1 or isinstance(group, str) or not group.takes(args[0]):
            return original(module, *args, **kwargs)
        children = module._modules
        activation = _activation(children[self.activation]) if self.activation else SILU
        settings = activation, self.config.recompute_mlp
        if group.plain:
            y = gated_mlp(args[0], *self._parameters(module, group), *settings)
        else:
            y = group.run(adapted.mlp, args[0], *settings)
        for name in self.after:
            y = children[name](y)
        return y

    def _parameters(self, module: Module, group: Group) -> list[Tensor | None]:
        *inner, down = group.layers
        weights, biases = [layer.weight for layer in inner], [layer.bias for layer in inner]
        if self._is_swapped(module):
            weights, biases = _swapped_halves(weights[0]), _swapped_halves(biases[0])
        elif len(inner) == 1:
            weights, biases = [*weights, None], [*biases, None]
        return [*weights, down.weight, *biases, down.bias]


def _swapped_halves(packed: Tensor | None) -> list[Tensor | None]:
    return [None, None] if packed is None else [*reversed(packed.chunk(2))]
