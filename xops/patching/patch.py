"""`patch`, `unpatch` and `report`."""

import re
import uuid
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from xops.patching.attention import Attention
from xops.patching.config import PatchConfig
from xops.patching.experts import AdaptedExperts, Experts, wraps_experts
from xops.patching.fusion import (
    COMPILED,
    Fusion,
    Module,
    install,
    installed,
    is_reached,
    own_forward,
    takes_labels,
)
from xops.patching.head import Head, head_name
from xops.patching.layers import is_linear
from xops.patching.mlp import GatedMlp
from xops.patching.norm import DecoderLayer, Norm
from xops.patching.padding.backbone import Backbone, is_backbone
from xops.patching.reading.experts import OTHER_FORM, has_stacked_experts
from xops.patching.report import Entry, Report
from xops.patching.trainers import trainer

_ONLY_IN_SOME_CALLS = ("logits", "padding", "packed rows")


def _modules_of(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if trainer.is_trainer(model):
        return trainer.models_of(model)
    raise TypeError(f"model must be an nn.Module or a Trainer, but got {type(model).__name__}")


def _is_named(module: nn.Module, pattern: str) -> bool:
    return any(re.search(pattern, cls.__name__) for cls in type(module).__mro__)


def _choose(module: Module, config: PatchConfig, patch_id: str) -> Fusion | None:
    """By what the module's code does.

    A module that only has the name of an MLP or a norm gets that fusion too. So the report says why
    it is not fused, and it is fused once that obstacle is gone.
    """
    forward = own_forward(module)
    if not isinstance(forward, FunctionType) or is_parametrized(module) or is_linear(module):
        return None
    if has_stacked_experts(module, forward):
        return Experts(config, patch_id)
    if wraps_experts(module):
        return AdaptedExperts(config, patch_id)
    if forward.__module__.startswith(("xops.", "peft.")):
        return None
    children = list(module.children())
    linears = sum(map(is_linear, children))
    if children and takes_labels(forward) and head_name(module):
        return Head(config, patch_id)
    if is_backbone(module, forward):
        return Backbone(config, patch_id)
    fusion: Fusion
    if not children:
        fusion = Norm(config, patch_id)
        is_norm = not isinstance(fusion.form(module, forward), str)
        return fusion if is_norm or _is_named(module, "RMSNorm") else None
    if linears > 1:
        fusion = GatedMlp(config, patch_id)
        if not isinstance(fusion.form(module, forward), str):
            return fusion
        if _is_named(module, "MLP$|Mlp$|GLU"):
            return fusion
    if any(isinstance(installed(child), Norm) for child in children):
        fusion = DecoderLayer(config, patch_id)
        if not isinstance(form := fusion.form(module, forward), str) and form.found:
            return fusion
    if linears > 1:
        fusion = Attention(config, patch_id)
        form = fusion.form(module, forward)
        is_attention = not isinstance(form, str) and (
            form.found.rotations or any(len(group) > 2 for group in form.found.inputs)
        )
        if is_attention or _is_named(module, "Attention$"):
            return fusion
    return None


def patch(model: Any, config: PatchConfig | Mapping[str, bool] | None = None) -> Report:
    """Fuses what it can of `model`, in place, and reports what a call would fuse.

    `model` is an nn.Module, or a Trainer of transformers or TRL, whose model, reference model and
    loss are patched. Only these instances change, and their parameters and `state_dict` do not.
    Patching again replaces the configuration.
    """
    root = _modules_of(model)
    settings = config if isinstance(config, PatchConfig) else PatchConfig(**config or {})
    before, patch_id = [(m, installed(m)) for m in root.modules()], uuid.uuid4().hex
    try:
        # Children come first, since a layer's fusion depends on its norms'.
        for module, _ in reversed(before):
            install(module, _choose(module, settings, patch_id))
        if root is not model:
            trainer.install(model, settings, patch)
        return _survey(model, counts_calls=False)
    except BaseException:
        for module, fusion in before:
            install(module, fusion)
        raise


def unpatch(model: Any) -> None:
    """Undoes `patch`."""
    for module in _modules_of(model).modules():
        install(module, None)
    if trainer.is_trainer(model):
        trainer.uninstall(model)


def report(model: Any) -> Report:
    """What the calls since `patch` really fused, and why any fell back."""
    return _survey(model, counts_calls=True)


def _survey(model: Any, counts_calls: bool) -> Report:
    entries = []
    wrapped = set()  # which their outermost wrapper speaks for
    for name, module in _modules_of(model).named_modules():
        if isinstance(installed(module), AdaptedExperts):
            wrapped.add(module.base_layer)
        for role, obstacle, calls in [] if module in wrapped else _outcomes(module, counts_calls):
            entries.append(Entry(name, role, obstacle, calls, _cost(module, role)))
    if trainer.is_trainer(model) and (obstacle := trainer.smoothing_obstacle(model)):
        entries.append(Entry("label_smoother", "loss", obstacle))
    return Report(tuple(entries))


def _cost(module: Module, role: str) -> int:
    if role in ("loss", "logits", "trl_head"):
        module = module._modules.get(head_name(module) or "", module)
    has_products = role not in ("residual add", "rope")
    return sum(parameter.numel() for parameter in module.parameters()) if has_products else 0


def _outcomes(module: Module, counts_calls: bool) -> list[tuple[str, str | None, int | None]]:
    fusion = installed(module)
    if fusion is None:
        if _is_named(module, "Experts$") and any(p.dim() > 1 for p in module.parameters(False)):
            return [("experts", OTHER_FORM, None)]
        return []
    expected = fusion.obstacles(module, own_forward(module))
    if not is_reached(module):
        expected = dict.fromkeys(expected, "has a forward of its own")
    if not counts_calls:
        return [(role, obstacle, None) for role, obstacle in expected.items()]
    outcomes: list[tuple[str, str | None, int | None]] = []
    compiled = COMPILED.get((fusion.patch_id, type(fusion).__name__), set())
    for role, obstacle in (expected | dict.fromkeys(_ONLY_IN_SOME_CALLS)).items():
        plain = role.removeprefix("lora_")
        ran = [(role, why, n) for (name, why), n in fusion.calls.items() if name == plain]
        ran = ran or [(role, why, None) for name, why in sorted(compiled, key=str) if name == plain]
        # A module that ran may have had no use for one of its parts, as for RoPE in some layers.
        if not ran and role in expected and (obstacle or not (fusion.calls or compiled)):
            ran = [(role, obstacle or "was never called", 0)]
        outcomes += ran
    return outcomes
