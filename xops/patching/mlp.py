"""Gated MLPs."""

from types import FunctionType
from typing import Any

from torch import Tensor

from xops.functional import layers
from xops.functional.autocast import product_dtype
from xops.functional.gated_mlp import gated_mlp
from xops.nn.bypass import tensor_obstacle
from xops.patching.fusion import OTHER_ARGUMENTS, SWITCHED_OFF, Fusion, Module
from xops.patching.layers import Group, read_group, read_plain, role_of
from xops.patching.reading.mlps import MlpForm, find_mlp
from xops.patching.reading.sandbox import Finding


class GatedMlp(Fusion):
    def find(self, module: Module, forward: FunctionType) -> Finding:
        return find_mlp(module, forward)

    def _read(self, module: Module, form: MlpForm | str) -> Group | str:
        if not self.config.mlp:
            return SWITCHED_OFF
        if isinstance(form, str):
            return form
        group = read_group(module, form.projections, self.config.lora_mlp)
        if form.gate_last and not isinstance(group, str) and not group.plain:
            return "has adapters, and its gate last"
        return group

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        group = self._read(module, self.form(module, forward))
        return {role_of(module, "mlp", module._modules): group if isinstance(group, str) else None}

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        form = self.form(module, forward)
        y = OTHER_ARGUMENTS if kwargs or len(args) != 1 else self._fused(module, form, args[0])
        if isinstance(y, str):
            self.count("mlp", y)
            return forward(module, *args, **kwargs)
        self.count("mlp")
        for name in form.after:
            y = module._modules[name](y)
        return y

    def run_and_add(self, module: Module, forward: FunctionType, x: Any, residual: Any) -> Any:
        """residual + module(x), mostly from one op, or None if the module has to be called."""
        form = self.form(module, forward)
        if isinstance(form, str) or form.after or not _are_alike(x, residual):
            return None
        if isinstance(y := self._fused(module, form, x, residual), str):
            return None
        self.count("mlp")
        return y

    def _fused(self, module: Module, form: Any, x: Any, residual: Any = None) -> Any:
        """The result, or the obstacle."""
        is_on, recompute = self.config.mlp and not isinstance(form, str), self.config.recompute_mlp
        if not (is_on and (plain := read_plain(module, form.projections, x))):
            group = self._read(module, form)
            if isinstance(group, str) or isinstance(group := group.taking(x), str):
                return group
            if not group.plain:
                down = group.layers[-1].weight
                joins = residual is None or (not group.quantized and _keeps_width(down, x))
                y = group.run(
                    layers.mlp, x, form.activation, recompute, residual if joins else None
                )
                return y if joins else residual + y
            plain = [one.weight for one in group.layers], [one.bias for one in group.layers]
        weights, biases = plain
        joins = residual is None or _keeps_width(weights[-1], x)
        if len(weights) == 2:
            weights, biases = _unpacked(form, *weights), _unpacked(form, *biases)
        added = residual if joins else None
        y = gated_mlp(x, *weights, *biases, form.activation, recompute, None, None, None, added)
        return y if joins else residual + y


def _are_alike(x: Any, residual: Any) -> bool:
    """Whether the MLP's result would be added without a broadcast or a promotion."""
    return (
        isinstance(x, Tensor)
        and isinstance(residual, Tensor)
        and (type(residual) is Tensor or not tensor_obstacle(residual))
        and not (x.is_nested or residual.is_nested)
        and residual.shape == x.shape
        and residual.device == x.device
        and residual.dtype is product_dtype(x)
    )


def _keeps_width(down: Tensor, x: Tensor) -> bool:
    return down.shape[:1] == x.shape[-1:]


def _unpacked(form: MlpForm, packed: Tensor | None, down: Tensor | None) -> list[Tensor | None]:
    """Gate, up and down as the op takes them, for which a packed gate comes first."""
    if packed is not None and form.gate_last:
        return [*reversed(packed.chunk(2)), down]
    return [packed, None, down]
