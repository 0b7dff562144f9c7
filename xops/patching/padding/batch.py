"""Tells a model's layers, which never see the labels, what the loss of this call reads."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch._compile import _disable_dynamo

from xops.patching.config import PatchConfig
from xops.patching.fusion import tracing_obstacle


@dataclass(eq=False)
class Batch:
    """Arguments of a call with labels, under transformers' names."""

    labels: Any
    shift_labels: Any
    attention_mask: Any


class _Thread(threading.local):
    def __init__(self) -> None:
        self.batch: Batch | None = None  # torch.compile would read a default on the class


_thread = _Thread()


def current_batch() -> Batch | None:
    return _thread.batch


@_disable_dynamo
def _exchange(batch: Batch | None) -> Batch | None:
    before, _thread.batch = _thread.batch, batch
    return before


def with_batch(
    config: PatchConfig,
    inputs: Mapping[str, Any],
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """Calls the function, with the labels and the mask of `inputs` as the current batch."""
    labels, shift_labels = inputs.get("labels"), inputs.get("shift_labels")
    mask = inputs.get("attention_mask")
    if (
        (labels is None and shift_labels is None)
        or (mask is None and inputs.get("position_ids") is None)
        or not config.skip_padding
        or tracing_obstacle()
    ):
        return function(*args, **kwargs)
    return _call(Batch(labels, shift_labels, mask), function, args, kwargs)


def _call(batch: Batch, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer = _exchange(batch)
    try:
        return function(*args, **kwargs)
    finally:
        _exchange(outer)
