"""Runs an attention module's own forward, with its projections and rotary embedding fused."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from xops.functional.layers import project, project_plainly
from xops.nn.bypass import call_obstacle
from xops.patching import rotary
from xops.patching.fusion import SWITCHED_OFF, Fusion, Module, find_by_rewriting
from xops.patching.layers import Group, is_linear, read_group, read_plain, role_of
from xops.patching.padding.masks import LazyMask, PackedMask
from xops.patching.reading.attention_calls import hand_over_calls
from xops.patching.reading.sandbox import Finding
from xops.patching.sdpa import grouping, with_grouped_heads


class Attention(Fusion):
    def find(self, module: Module, forward: FunctionType) -> Finding:
        linears = tuple(name for name, child in module.named_children() if is_linear(child))
        return find_by_rewriting(forward, hand_over_calls, linears)

    def _read(self, module: Module, names: tuple[str, ...], is_output: bool) -> Group | str:
        config = self.config
        if not is_output:
            return read_group(module, names, config.lora_qkv) if config.qkv else SWITCHED_OFF
        group = read_group(module, names, config.lora_output)
        return (
            SWITCHED_OFF if not config.qkv and isinstance(group, Group) and group.plain else group
        )

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        form = self.form(module, forward)
        if isinstance(form, str):
            return {"qkv": form}
        calls, found = form.found, {}
        for role, groups in (("qkv", calls.inputs), ("output", [calls.output])):
            if names := sum(groups, ()):
                results = [self._read(module, group, role == "output") for group in groups]
                reasons = [result for result in results if isinstance(result, str)]
                found[role_of(module, role, names)] = reasons[0] if reasons else None
        if calls.rotations:
            reasons = [reason for reason in calls.rotations if reason]
            found["rope"] = (reasons[0] if reasons else None) if self.config.rope else SWITCHED_OFF
        return found

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        form = self.form(module, forward)
        if isinstance(form, str):
            self.count("qkv", form)
            return forward(module, *args, **kwargs)
        return form.function(module, *args, **kwargs)

    def _project(self, module: Module, names: tuple[str, ...], x: Any, is_output: bool) -> Any:
        role = "output" if is_output else "qkv"
        if self.config.qkv and (plain := read_plain(module, names, x)):
            self.count(role)
            return project_plainly(x, *plain)
        group = self._read(module, names, is_output)
        if not isinstance(group, str):
            group = group.taking(x)
        if isinstance(group, str):
            self.count(role, group)
            return ()
        self.count(role)
        return group.run(project, x)

    # The rewritten forward calls the methods below.

    def project(self, module: Module, names: tuple[str, ...], x: Any) -> dict[int, Tensor]:
        """These layers' results by their position, or none if the layers have to be called."""
        return dict(enumerate(self._project(module, names, x, False)))

    def project_one(self, module: Module, is_output: bool, name: str, x: Any) -> Any:
        results = self._project(module, (name,), x, is_output)
        return results[0] if results else getattr(module, name)(x)

    def rotate(
        self, module: Module, place: tuple[str, str], function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = None if self.config.rope else SWITCHED_OFF
        # These are where `kernelize` puts the functions that it has chosen for this module.
        for wrapper in module.__dict__.get("_kernel_funcs", {}).values():
            if call_obstacle(wrapper):
                result = result or f"{place[1]} has been given another kernel"
        result = result or rotary.rotated(place, function, args, kwargs)
        if isinstance(result, str):
            self.count("rope", result)
            return function(*args, **kwargs)
        self.count("rope")
        return result

    def attention(
        self, module: Module, attend: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any
    ) -> Callable[..., Any]:
        if isinstance(mask, PackedMask):
            return mask.adapt(attend)
        if isinstance(mask, LazyMask) and mask.sequences is not None:
            return grouping(attend) or attend
        return attend if mask is None else with_grouped_heads(attend, q, k, v, mask)
