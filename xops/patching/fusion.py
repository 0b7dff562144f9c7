"""What stands in for a module's forward, and how it is put there.

A patched module gets a subclass of its class, with the same name. A forward on the instance would
form a reference cycle, and keep the weights alive until Python collects garbage.
"""

import functools
import inspect
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from xops._ops.recorded import is_transformed
from xops.patching.config import PatchConfig
from xops.patching.reading.probes import Unsupported
from xops.patching.reading.rewriting import FUSION, Body, rewritten
from xops.patching.reading.sandbox import Finding

SWITCHED_OFF = "switched off"
OTHER_ARGUMENTS = "was called with other arguments than one tensor"
_UNREAD = Finding("", lambda module, forward: False)
# A module whose code or settings change this often is left alone, since each reading takes time.
_MOST_READINGS = 100

Module = Any  # nn.Module types every attribute as a tensor or a module
Outcome = tuple[str, str | None]  # a fusion's name in the report, and its obstacle if it has one

# What compiled graphs hold, by the call of `patch` and the kind of fusion. They count no calls.
COMPILED: dict[tuple[str, str], set[Outcome]] = {}


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def _note_compiled(patch_id: str, kind: str, role: str, obstacle: str | None) -> None:
    COMPILED.setdefault((patch_id, kind), set()).add((role, obstacle))


@constant_when_compiled
def _needs_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.export or tracer.error_on_graph_break)


def tracing_obstacle() -> str | None:
    """Why this call cannot leave the graph that is being traced, if it cannot."""
    if is_transformed():
        return "ran under torch.func or a tracer"
    if is_compiling() and (not is_dynamo_compiling() or _needs_one_graph()):
        return "was compiled or exported as one graph, which must return the logits"
    return None


class Fusion(ABC):
    """It holds no tensor and no module, so a copy of a model runs on the copy's own weights.

    It looks at the module in every call. Code, hooks and adapters that came after `patch` run.
    """

    def __init__(self, config: PatchConfig, patch_id: str = "") -> None:
        self.config, self.patch_id = config, patch_id or uuid.uuid4().hex
        self.finding = _UNREAD
        self.earlier: set[Finding] = set()
        self.calls: dict[Outcome, int] = defaultdict(int)

    def __getstate__(self) -> dict[str, Any]:
        return {"config": self.config}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["config"])

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Fusion":
        copy = type(self)(self.config, memo.setdefault(self.patch_id, uuid.uuid4().hex))
        copy.finding = self.finding
        return copy

    @abstractmethod
    def find(self, module: Module, forward: FunctionType) -> Finding:
        """Reads the module's own forward."""

    @abstractmethod
    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        """For each thing that it fuses, why a call would not fuse that now, or None."""

    @abstractmethod
    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any: ...

    def follow_forward(self, module: Module) -> None:  # noqa: B027
        """Is called when the module's class, or the forward on the instance, has changed."""

    def form(self, module: Module, forward: FunctionType) -> Any:
        """What the forward computes now, or why that is not known."""
        if not self.finding.holds(module, forward):
            if is_compiling():
                return "has changed since its last call outside torch.compile"
            if len(self.earlier) == _MOST_READINGS:
                return "keeps changing"
            self.finding = self.find(module, forward)
            self.earlier.add(self.finding)
        return self.finding.result

    def count(self, role: str, obstacle: str | None = None) -> None:
        if is_compiling():
            _note_compiled(self.patch_id, type(self).__name__, role, obstacle)
        else:
            self.calls[role, obstacle] += 1


@functools.lru_cache(maxsize=256)
def find_by_rewriting(forward: FunctionType, edit: Callable[..., Any], *options: Any) -> Finding:
    """Its result is what `rewritten` gives for `edit(body, *options)`."""

    def apply(body: Body) -> Any:
        return edit(body, *options)

    try:
        result: Any = rewritten(forward, apply)
    except Unsupported as reason:
        result = str(reason)
    return Finding(result, lambda module, current: current is forward)


def takes_labels(forward: Any) -> bool:
    return "labels" in inspect.signature(forward).parameters


@functools.cache
def _patched_class(own: Any) -> type[nn.Module]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fusion = self.__dict__.get(FUSION)
        if fusion is None:
            return own.forward(self, *args, **kwargs)
        return fusion.run(self, own.forward, args, kwargs)

    def reduce(self: nn.Module, protocol: Any) -> Any:
        parts = own.__reduce_ex__(self, protocol)
        return (_new_patched, (own,), *parts[2:]) if type(self) is patched else parts

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        if _FORMAT_1_KEY in state:
            state = {key: state[key] for key in state if key not in (_FORMAT_1_KEY, "forward")}
        own.__setstate__(self, state)
        if fusion := installed(self):
            fusion.form(self, own.forward)  # in case the first call is a compiled one

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        own.__setattr__(self, name, value)
        if name == "forward" and (fusion := installed(self)):
            fusion.follow_forward(self)

    # torch.compile counts recompilations for each code object.
    forward.__code__ = forward.__code__.replace()
    # Trainers and generate() read the signature. With __wrapped__, accelerate would unwrap it.
    vars(forward).update(__signature__=inspect.signature(own.forward), own_class=own)
    members = {"forward": forward, "__reduce_ex__": reduce, "__setstate__": set_state}
    members["_xops_forward"] = forward
    if takes_labels(own.forward):
        members["__setattr__"] = set_attribute
    names = {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Any = type(own)
    patched: type[nn.Module] = metaclass(own.__name__, (own,), members | names)
    return patched


def _new_patched(own: Any) -> Any:
    return own.__new__(_patched_class(own))


_FORMAT_1_KEY = "_replicate_for_data_parallel"


def _Rebinder(module: Module) -> None:
    """Pickles of format 1 call this for each patched module, before they restore its state."""
    module.__class__ = _patched_class(module.__class__)


def own_forward(module: nn.Module) -> Any:
    """The forward that the module's class has without xops."""
    forward = type(module).forward
    return getattr(forward, "own_class", type(module)).forward


def has_fused_forward(module: Module) -> bool:
    """Whether the class's forward is ours, with nobody's wrapper around it."""
    return type(module).forward is getattr(type(module), "_xops_forward", None)


def is_reached(module: nn.Module) -> bool:
    """Whether a call gets to the class's forward, as far as an instance's own lets that be seen."""
    state = vars(module)
    forward = state.get("_old_forward" if "_hf_hook" in state else "forward")
    return forward is None or hasattr(inspect.unwrap(forward), "own_class")


def installed(module: nn.Module) -> Any:
    return module.__dict__.get(FUSION)


def install(module: Module, fusion: Fusion | None) -> None:
    """With None, restores the module. Under a later subclass, ours stays and is idle."""
    state, before = module.__dict__, module.__class__
    own, changed = getattr(before.forward, "own_class", None), fusion or installed(module)
    if fusion is None:
        state.pop(FUSION, None)
        if own is not None and before is _patched_class(own):
            module.__class__ = own
    else:
        state[FUSION] = fusion
        if own is None:
            module.__class__ = _patched_class(before)
    # accelerate keeps the class's forward on the instance, under its hook and after it.
    for name in ("forward", "_old_forward"):
        if state.get(name) == MethodType(before.forward, module):
            state[name] = MethodType(type(module).forward, module)
    if changed is not None:
        changed.follow_forward(module)
