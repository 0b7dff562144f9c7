"""Runs a language model's own forward, with an output projection that returns lazy logits."""

import threading
from collections import defaultdict
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.overrides import TorchFunctionMode

from xops.nn.bypass import call_obstacle, loss_obstacle
from xops.patching.config import PatchConfig
from xops.patching.fusion import (
    SWITCHED_OFF,
    Fusion,
    Module,
    find_by_rewriting,
    installed,
    tracing_obstacle,
)
from xops.patching.layers import is_linear
from xops.patching.logits.lazy import lazy_linear
from xops.patching.logits.source import ModelCall, linear_call_obstacle
from xops.patching.padding.batch import with_batch
from xops.patching.reading.rewriting import Body
from xops.patching.reading.sandbox import Finding
from xops.patching.trainers import trl_head


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None  # of the outermost model that was given labels


_thread = _Thread()


def head_name(model: Module) -> str | None:
    """The child that is the output projection, or holds it."""
    getter = getattr(type(model), "get_output_embeddings", None)
    head = getter(model) if getter else model._modules.get("lm_head")
    children = model.named_children()
    return next((name for name, child in children if head in list(child.modules())), None)


class _HeadCalls(NamedTuple):
    positional: tuple[str, ...]  # the forward's parameters after `self`
    calls_head: bool


def _hand_over_head(body: Body, name: str | None) -> _HeadCalls:
    calls = [call for call in body.calls() if name and body.child_called(call) == name]
    for call in calls:
        body.replace(call, body.fusion_call("project", name, call.args[0]))
    return _HeadCalls(tuple(argument.arg for argument in body.tree.args.args[1:]), bool(calls))


class _Deferring(TorchFunctionMode):
    """Makes each product with a whole vocabulary lazy, whatever code is around it."""

    def __init__(self, call: ModelCall, head: nn.Module) -> None:
        super().__init__()
        layers: list[Any] = [layer for layer in head.modules() if is_linear(layer)]
        self.call = call
        self.vocabulary = max((layer.out_features for layer in layers), default=None)
        # FSDP frees a gathered weight when it likes, and any hook may do the same.
        self.copies_now = any(
            hasattr(layer, "_is_fsdp_managed_module") or call_obstacle(layer)
            for layer in (head, *layers)
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._C._nn.linear:
            given: Any = [*args, *map(kwargs.get, ("input", "weight", "bias")[len(args) :])]
            x, weight, bias = given
            if weight.shape[:1] == (self.vocabulary,):
                reason = linear_call_obstacle(x, weight, bias)
                if reason is None:
                    return lazy_linear(self.call, x, weight, bias, self.copies_now)
                self.call.note(reason)
        return func(*args, **kwargs)


class Head(Fusion):
    """A model that leaves the projection to a model inside it gets this fusion too."""

    def __init__(self, config: PatchConfig, patch_id: str = "") -> None:
        super().__init__(config, patch_id)
        self.trl_head = trl_head.Answers(config, self.calls)

    def find(self, module: Module, forward: FunctionType) -> Finding:
        return find_by_rewriting(forward, _hand_over_head, head_name(module))

    def follow_forward(self, module: Module) -> None:
        trl_head.adopt(module)

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        return self._own_obstacles(module, forward) | self.trl_head.obstacles(module)

    def _own_obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        form = self.form(module, forward) if self.config.loss else SWITCHED_OFF
        if isinstance(form, str):
            return {"loss": form}
        name = head_name(module)
        if name is None or isinstance(installed(module._modules[name]), Head):
            return {}
        if not form.found.calls_head:
            return {"loss": f"does not call {name} with one tensor"}
        layers = [layer for layer in module._modules[name].modules() if is_linear(layer)]
        return {"loss": None if layers else f"{name} has no linear layer"}

    def _obstacle(self, form: Any, inputs: dict[str, Any]) -> str | None:
        if not self.config.loss:
            return SWITCHED_OFF
        if isinstance(form, str):
            return form
        if inputs.get("labels") is None and _thread.call is None:
            return "was called without labels"
        # A graph has to compute every output that it returns, so the projection ends the graph.
        return tracing_obstacle() or loss_obstacle()

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        form, inputs = self.form(module, forward), kwargs
        if args and not isinstance(form, str):
            inputs = {**dict(zip(form.found.positional, args, strict=False)), **kwargs}
        if obstacle := self._obstacle(form, inputs):
            self.count("loss", obstacle)
            return with_batch(self.config, inputs, forward, (module, *args), kwargs)
        call = self, form.function, (module, *args), kwargs
        return with_batch(self.config, inputs, with_lazy_logits, call, {})

    def project(self, model: Module, name: str, x: Any) -> Any:
        """The rewritten forward calls this."""
        return _project(self, getattr(model, name), x)


@_disable_dynamo
def _project(fusion: Head, head: Any, x: Any) -> Any:
    call = _thread.call
    assert call is not None
    call.counts = fusion.calls
    with _Deferring(call, head):
        return head(x)


@_disable_dynamo
def _begin(fusion: Head | None) -> ModelCall | None:
    if _thread.call is not None:
        return None
    _thread.call = ModelCall(fusion.calls if fusion else defaultdict(int))
    return _thread.call


@_disable_dynamo
def _end(call: ModelCall | None) -> None:
    if call is not None:
        _thread.call = None
        call.end()


def with_lazy_logits(
    fusion: Head | None, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """While the function runs, a patched model needs no labels to return lazy logits."""
    call = _begin(fusion)
    try:
        return function(*args, **kwargs)
    finally:
        _end(call)
