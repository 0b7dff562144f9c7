"""Runs a model's own forward, with its masks and the calls of its layers handed to a `Run`."""

import inspect
import threading
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from xops.patching.config import PatchConfig
from xops.patching.fusion import Fusion, Module, find_by_rewriting, tracing_obstacle
from xops.patching.logits.source import is_capturing
from xops.patching.padding.batch import Batch, current_batch
from xops.patching.padding.layers import Verdicts
from xops.patching.padding.masks import CAUSAL, SLIDING, has_cache
from xops.patching.padding.packing import KeepsPadding, Packing
from xops.patching.padding.run import PackedRowsRun, PaddedRun, Run
from xops.patching.padding.sequences import Sequences
from xops.patching.reading.layer_loops import hand_over_layers
from xops.patching.reading.sandbox import Finding

# Packed layers run eagerly. With less padding than this, a compiled model gains more by its graph.
_LEAST_PADDING_TO_LEAVE_A_GRAPH = 0.25


class _Thread(threading.local):
    run: Run


_thread = _Thread()


def _layer_lists(module: Module) -> tuple[str, ...]:
    children = module.named_children()
    return tuple(name for name, child in children if isinstance(child, nn.ModuleList))


def is_backbone(module: Module, forward: FunctionType) -> bool:
    """Whether it looks like the stack of layers in a decoder of transformers."""
    return (
        bool(_layer_lists(module))
        and {"input_ids", "attention_mask"} <= inspect.signature(forward).parameters.keys()
        and not getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    )


class Backbone(Fusion):
    def __init__(self, config: PatchConfig, patch_id: str = "") -> None:
        super().__init__(config, patch_id)
        self.verdicts = Verdicts()

    def find(self, module: Module, forward: FunctionType) -> Finding:
        return find_by_rewriting(forward, hand_over_layers, _layer_lists(module), (CAUSAL, SLIDING))

    def obstacles(self, module: Module, forward: FunctionType) -> dict[str, str | None]:
        """They depend on the batch."""
        return {}

    def run(self, module: Module, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        if self.config.skip_padding and len(args) < 2 and not has_cache(kwargs):
            batch, is_compiled = current_batch(), torch.compiler.is_compiling()
            is_masked = batch is not None and batch.attention_mask is not None
            may_be_packed = (
                kwargs.get("position_ids") is not None
                and kwargs.get("attention_mask") is None
                and (batch is not None or not is_compiled)
            )
            if (is_masked or may_be_packed) and not tracing_obstacle():
                results = self._try(is_masked, is_compiled, module, forward, args, kwargs)
                if results:
                    return results[0]
        return forward(module, *args, **kwargs)

    def _start(self, batch: Batch | None, is_compiled: bool, kwargs: Any) -> Run | None:
        if batch is None:
            positions = kwargs["position_ids"]
            if type(positions) is not Tensor or positions.is_meta or is_capturing(positions):
                return None
            sequences = Sequences.of_positions(positions) if positions.dim() == 2 else None
            return PackedRowsRun(positions, sequences) if sequences else None
        if (packing := Packing.of(batch)) is None:
            return None
        padding = 1 - packing.tokens / (packing.rows * packing.length)
        if is_compiled and padding < _LEAST_PADDING_TO_LEAVE_A_GRAPH:
            raise KeepsPadding("is compiled, and has little padding")
        if kwargs.get("output_attentions"):
            raise KeepsPadding("was asked for its attention weights")
        return PaddedRun(batch.attention_mask, packing, self.verdicts)

    @_disable_dynamo
    def _try(
        self,
        is_masked: bool,
        is_compiled: bool,
        module: Module,
        forward: FunctionType,
        args: Any,
        kwargs: Any,
    ) -> tuple[Any, ...]:
        """The result, or nothing if the model's own forward has to run."""
        batch = current_batch() if is_masked else None
        outer, role = vars(_thread).get("run"), (PaddedRun if batch else PackedRowsRun).role
        try:
            if (run := self._start(batch, is_compiled, kwargs)) is None:
                return ()
            form = self.form(module, forward)
            if isinstance(form, str) or not form.found:
                raise KeepsPadding(form if isinstance(form, str) else "has no loop over its layers")
            _thread.run = run
            result = form.function(module, *args, **kwargs)
        except KeepsPadding as reason:
            self.count(role, str(reason))
            return ()
        finally:
            vars(_thread)["run"] = outer
        if run.is_used or run.obstacle:
            self.count(role, run.obstacle)
        return (result,)

    # The rewritten forward calls the methods below.

    def create_mask(self, module: Module, create: Any, /, **kwargs: Any) -> Any:
        return _thread.run.create_mask(create, kwargs)

    def call_layer(
        self, module: Module, layers: str, may_stay: bool, layer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return _thread.run.call_layer(module._modules[layers], may_stay, layer, args, kwargs)

    def leave_layers(self, module: Module, x: Any) -> Any:
        return _thread.run.leave_layers(x)
