"""`patch` and `unpatch`."""

import re
from collections.abc import Mapping

from torch import nn

from xops.patching.config import PatchConfig
from xops.patching.families import BY_NAME
from xops.patching.fingerprint import recognise
from xops.patching.fusion import Fusion, can_install, install, installed
from xops.patching.report import Entry, Report

# What a class of such a name probably is, for the report alone.
_LOOKS = {
    "mlp": "MLP$|SwiGLU|GluMlp",
    "norm": "RMSNorm$",
    "rope": "Attention$",
    "residual add": "DecoderLayer$",
    "loss": "(?<!PeftModel)ForCausalLM$",  # which only wraps one
}


def _looks_like(module: nn.Module) -> list[str]:
    names = [cls.__name__ for cls in type(module).__mro__]
    return [role for role, look in _LOOKS.items() if any(re.search(look, name) for name in names)]


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")


def patch(model: nn.Module, config: PatchConfig | Mapping[str, bool] | None = None) -> Report:
    """Fuses the modules of `model` that xops knows, in place, and reports on each.

    Only this instance changes, and its parameters and `state_dict` do not. Patching again replaces
    the configuration.
    """
    _require_module(model)
    settings = config if isinstance(config, PatchConfig) else PatchConfig(**config or {})

    modules = dict(model.named_modules())
    classes = {type(module) for module in modules.values()}
    by_class = {cls: BY_NAME.get(recognise(cls.forward, cls) or "") for cls in classes}
    known = {name: by_class[type(module)] for name, module in modules.items()}
    bound = {name: f.bound(modules[name], settings) for name, f in known.items() if f is not None}
    before = [(module, installed(module)) for module in modules.values()]
    entries: list[Entry] = []
    try:
        # Children come first, since a layer's fusion depends on its norm's.
        for name, module in reversed(modules.items()):
            outcomes = _fuse(module, bound.get(name))
            entries[:0] = [Entry(name, *outcome) for outcome in outcomes.items()]
    except BaseException:
        for module, fusion in before:
            install(module, fusion)
        raise
    return Report(tuple(entries))


def _fuse(module: nn.Module, fusion: Fusion | None) -> dict[str, str | None]:
    if fusion is None:
        install(module, None)
        reason = f"xops does not know the code of this {type(module).__name__}"
        return dict.fromkeys(_looks_like(module), reason)
    obstacles = fusion.obstacles(module)
    if not can_install(module):
        return dict.fromkeys(obstacles, "has a forward of its own")
    # Any other obstacle may go away, as a hook does, so the fusion looks again in each call.
    install(
        module, fusion if any(getattr(fusion.config, name) for name in fusion.switches) else None
    )
    return obstacles


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    _require_module(model)
    for module in model.modules():
        install(module, None)
