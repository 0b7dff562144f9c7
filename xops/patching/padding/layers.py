"""Whether a model's layers can run on packed tokens, and nobody would notice."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from xops.nn.bypass import has_global_hooks, is_bare, only_moves_inputs
from xops.patching.fusion import Module, own_forward
from xops.patching.padding.packing import KeepsPadding
from xops.patching.padding.shadow import mixing_obstacle

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CAPTURING = "transformers.utils.output_capturing"
_MOST_VERDICTS = 4096


class Survey:
    """Looks at each module of the layers, as they are in this call."""

    def __init__(self, layers: Iterable[Module]) -> None:
        if has_global_hooks():
            raise KeepsPadding("has layers with hooks")
        self.captured: dict[str, Any] = {}  # the outputs that transformers is collecting
        self.is_sharded = False
        self.structures = {layer: self._structure(layer) for layer in layers}

    def _structure(self, layer: Module) -> tuple[Any, ...]:
        modules, modes = [layer], []
        for module in modules:
            state = module.__dict__
            if not is_bare(state):
                self._check_additions(module)
            if state.get("_compiled_call_impl") or "_orig_mod" in state["_modules"]:
                raise KeepsPadding("has layers that are compiled one by one")
            modes.append(state["training"])
            if children := state["_modules"]:
                modules += [child for child in children.values() if child is not None]
        classes = tuple(map(type, modules))
        forwards = map(own_forward, dict(zip(classes, modules, strict=True)).values())
        return *classes, *modes, *forwards

    def _check_additions(self, module: Module) -> None:
        if "forward" in vars(module) and not only_moves_inputs(module):
            raise KeepsPadding(f"has a {type(module).__name__} with a forward of its own")
        for hook in (hook for kind in _HOOKS for hook in vars(module)[kind].values()):
            home = getattr(hook, "__module__", None) or ""
            if home == _CAPTURING and (collector := hook.__globals__.get("_active_collector")):
                self.captured = collector.get() or {}
            elif home.startswith("torch.distributed.fsdp."):
                self.is_sharded = True
            else:
                raise KeepsPadding(f"has a {type(module).__name__} with hooks")


class Verdicts:
    """Each layer's, for each structure and kind of arguments that it has had."""

    def __init__(self) -> None:
        self._known: dict[Any, str | None] = {}

    def require(self, survey: Survey, layer: nn.Module, arguments: Any) -> None:
        """`arguments` are the sketches of args, and of the items of kwargs."""
        key = id(layer), survey.structures[layer], arguments
        obstacle = self._known.get(key, "")
        if obstacle == "":
            if len(self._known) >= _MOST_VERDICTS:
                raise KeepsPadding("has layers whose arguments keep changing")
            args, items = arguments
            obstacle = self._known[key] = mixing_obstacle(layer, (args, dict(items)))
        if obstacle:
            raise KeepsPadding(f"has a {type(layer).__name__} that {obstacle}")
