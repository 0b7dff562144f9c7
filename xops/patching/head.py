"""Runs a language model's own forward, with an output projection that returns lazy logits."""

import inspect
import threading
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.overrides import TorchFunctionMode

from xops._ops.recorded import is_transformed
from xops.nn.bypass import call_obstacle, loss_obstacle
from xops.patching.fusion import (
    SWITCHED_OFF,
    Fusion,
    Module,
    constant_when_compiled,
    find_by_rewriting,
    installed,
)
from xops.patching.layers import is_linear
from xops.patching.logits.lazy import lazy_linear
from xops.patching.logits.source import ModelCall, linear_call_obstacle
from xops.patching.reading.rewriting import Body
from xops.patching.reading.sandbox import Finding


class _Thread(threading.local):
    call: ModelCall | None = None  # of the outermost model that was given labels


_thread = _Thread()


def head_name(model: Module) -> str | None:
    """The child that is the output projection, or holds it."""
    getter = getattr(type(model), "get_output_embeddings", None)
    head = getter(model) if getter else model._modules.get("lm_head")
    children = model.named_children()
    return next((name for name, child in children if head in list(child.modules())), None)


def takes_labels(forward: Any) -> bool:
    return "labels" in inspect.signature(forward).parameters


def _hand_over_head(body: Body, name: str | None) -> tuple[int, bool]:
    """Returns the position of `labels` after `self`, and whether the head is called."""
    calls = [call for call in body.calls() if name and body.child_called(call) == name]
    for call in calls:
        body.replace(call, body.fusion_call("project", name, call.args[0]))
    positional = [argument.arg for argument in body.tree.args.args[1:]]
    return positional.index("labels") if "labels" in positional else 1 << 30, bool(calls)


@constant_when_compiled
def _needs_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.export or tracer.error_on_graph_break)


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

    def find(self, module: Module, forward: FunctionType) -> Finding:
        return find_by_rewriting(forward, _hand_over_head, head_name(module))

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        form = self.form(module, forward) if self.config.loss else SWITCHED_OFF
        if isinstance(form, str):
            return {"loss": form}
        name = head_name(module)
        if name is None or isinstance(installed(module._modules[name]), Head):
            return {}
        if not form[1][1]:
            return {"loss": f"does not call {name} with one tensor"}
        layers = [layer for layer in module._modules[name].modules() if is_linear(layer)]
        return {"loss": None if layers else f"{name} has no linear layer"}

    def _obstacle(self, form: Any, args: Any, kwargs: Any) -> str | None:
        if isinstance(form, str):
            return form
        position = form[1][0]
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if labels is None and _thread.call is None:
            return "was called without labels"
        if is_transformed():
            return "ran under torch.func or a tracer"
        # A graph has to compute every output that it returns, so the projection ends the graph.
        if torch.compiler.is_compiling() and (
            not torch.compiler.is_dynamo_compiling() or _needs_one_graph()
        ):
            return "was compiled or exported as one graph, which must return the logits"
        return loss_obstacle()

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        form = self.form(module, forward) if self.config.loss else SWITCHED_OFF
        if obstacle := self._obstacle(form, args, kwargs):
            self.count("loss", obstacle)
            return forward(module, *args, **kwargs)
        return _run_deferring(self, form[0], module, args, kwargs)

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
def _begin(fusion: Head) -> ModelCall | None:
    if _thread.call is not None:
        return None
    _thread.call = ModelCall(fusion.calls)
    return _thread.call


@_disable_dynamo
def _end(call: ModelCall | None) -> None:
    if call is not None:
        _thread.call = None
        call.end()


def _run_deferring(fusion: Head, forward: Any, model: Module, args: Any, kwargs: Any) -> Any:
    call = _begin(fusion)
    try:
        return forward(model, *args, **kwargs)
    finally:
        _end(call)
