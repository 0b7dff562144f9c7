"""Patches what a Trainer holds beside its models: its label smoothing and its `model_init`."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from xops.patching.config import PatchConfig
from xops.patching.fingerprint import recognise
from xops.patching.head import with_lazy_logits
from xops.patching.logits.lazy import LazyLogits
from xops.patching.padding.batch import with_batch

SMOOTHER = "LabelSmoother"  # its name in known_code.txt


def is_trainer(value: object) -> bool:
    """Whoever has one has imported its module."""
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def models_of(trainer: Any) -> nn.Module:
    models = {name: getattr(trainer, name, None) for name in ("model", "ref_model")}
    return nn.ModuleDict({name: m for name, m in models.items() if isinstance(m, nn.Module)})


def _smooth(
    smoother: Any,
    model_output: Any,
    labels: Any,
    shift_labels: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    """transformers' smoothed loss is PyTorch's, and in that form it meets the lazy logits."""
    logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
    if not isinstance(logits, LazyLogits) or labels.shape != logits.shape[:-1]:
        extra = () if num_items_in_batch is None else (num_items_in_batch,)
        return smoother.own_class.__call__(smoother, model_output, labels, shift_labels, *extra)
    if shift_labels:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    counts = labels != smoother.ignore_index
    total = F.cross_entropy(
        logits.float().reshape(-1, logits.shape[-1]),
        labels.clamp(min=0).where(counts, -100).flatten(),
        reduction="sum",
        label_smoothing=smoother.epsilon,
    )
    items = counts.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    return total / items.to(total.device)


@functools.cache
def _fused_smoother(own: type) -> type:
    return type(own.__name__, (own,), {"__call__": _smooth, "own_class": own})


def smoothing_obstacle(trainer: Any) -> str | None:
    smoother = trainer.label_smoother
    if smoother is None or hasattr(smoother, "own_class"):
        return None
    if recognise(type(smoother).__call__) != SMOOTHER:
        return "has code that xops does not know"
    return "is not patched"


def _compute_loss(
    trainer: Any, config: PatchConfig, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """The trainer keeps the labels from the model, so the fusions learn of them here."""
    own, args = type(trainer()).compute_loss, (trainer(), model, inputs, *args)
    if trainer().compute_loss_func is not None or inputs.get("labels") is None:
        return own(*args, **kwargs)
    return with_batch(config, inputs, with_lazy_logits, (None, own, args, kwargs), {})


def _call_model_init(trainer: Any, patch: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    model = type(trainer()).call_model_init(trainer(), *args, **kwargs)
    patch(model)
    return model


_METHODS = {"compute_loss": _compute_loss, "call_model_init": _call_model_init}


def install(trainer: Any, config: PatchConfig, patch: Callable[..., Any]) -> None:
    """A method that someone else has put on the instance stays."""
    uninstall(trainer)
    settings: dict[str, Any] = {}
    if trainer.model_init is not None:
        settings["call_model_init"] = functools.partial(patch, config=config)
    smoother = trainer.label_smoother
    if recognise(type(smoother).__call__) == SMOOTHER:
        smoother.__class__ = _fused_smoother(smoother.__class__)
        settings["compute_loss"] = config
    for name, setting in settings.items():
        method: Any = _METHODS[name]
        vars(trainer).setdefault(name, functools.partial(method, weakref.ref(trainer), setting))


def uninstall(trainer: Any) -> None:
    if own := getattr(trainer.label_smoother, "own_class", None):
        trainer.label_smoother.__class__ = own
    for name, method in _METHODS.items():
        if getattr(vars(trainer).get(name), "func", None) is method:
            del vars(trainer)[name]
