"""Answers the calls of TRL's head with `linear_log_probs`.

TRL puts a forward on the model that calls the backbone and then a projection of its own. That
function belongs to this one model, and accelerate may have wrapped it since. So its code is
exchanged where it is, for a copy that asks the model's fusion, if there is one.
"""

import ast
import functools
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from xops.functional.log_probs import Guess, guessed_log_probs
from xops.patching.config import PatchConfig
from xops.patching.fingerprint import recognise
from xops.patching.fusion import SWITCHED_OFF, Module, Outcome, own_forward, tracing_obstacle
from xops.patching.logits.source import linear_call_obstacle
from xops.patching.padding.batch import with_batch
from xops.patching.reading.probes import Unsupported
from xops.patching.reading.rewriting import FUSION, Body, edited_code, expression

FORWARD, LOG_PROBS = "TrlForward", "TrlLogProbs"  # their names in known_code.txt
PROJECTION = "_ChunkedLogProbFunction"
_ROLE = "trl_head"
_UNKNOWN = "is from a release of TRL that xops does not know, and runs as it is"
_IGNORED = -100
_edited: dict[CodeType, CodeType] = {}


def head_of(model: Module) -> Any:
    """The function that TRL has put on the model, under any wrappers, or None."""
    for name in ("forward", "_old_forward"):
        function = vars(model).get(name)
        while function is not None:
            function = getattr(function, "__func__", function)
            is_python = isinstance(function, FunctionType)
            if is_python and function.__globals__.get("__name__", "").startswith("trl."):
                return function
            function = getattr(function, "__wrapped__", None)
    return None


def _hand_over(body: Body) -> None:
    model = body.self_name
    for call in body.calls():
        called = ast.unparse(call.func)
        if called == f"{PROJECTION}.apply":
            ours = f"projection({PROJECTION})"
        elif called == "_use_triton":
            ours = f"compaction({called})"
        elif called.startswith(f"getattr({model},"):
            ours = f"backbone({called}, labels, shift_labels)"
        else:
            continue
        is_patched = f"{FUSION!r} in {model}.__dict__"
        call.func = expression(f"{model}.{FUSION}.trl_head.{ours} if {is_patched} else {called}")


def adopt(model: Module) -> None:
    """Makes the model's head from TRL, if it has one, follow `patch` and `unpatch`."""
    if (head := head_of(model)) is None:
        return
    # The head passes ordinary calls on, to the forward that the model's class had at the time.
    for cell in head.__closure__ or ():
        inner = cell.cell_contents
        if type(inner) is MethodType and id(inner.__self__) == id(model):
            own = getattr(inner, "own_class", None)
            if (own.forward if own else inner.__func__) is own_forward(model):
                cell.cell_contents = MethodType(type(model).forward, model)
                head.__wrapped__ = type(model).forward
    code = head.__code__
    if code not in _edited.values() and recognise(head) == FORWARD:
        try:
            head.__code__ = _edited[code] = _edited.get(code) or edited_code(head, _hand_over)[0]
        except Unsupported:  # the report says so
            return


class Answers:
    """A part of the model's fusion. The edited code calls its methods."""

    def __init__(self, config: PatchConfig, calls: dict[Outcome, int]) -> None:
        self.config, self.calls, self.guess = config, calls, Guess()

    def _obstacle(self, projection: Any) -> str | None:
        if not self.config.loss:
            return SWITCHED_OFF
        return None if recognise(getattr(projection, "forward", None)) == LOG_PROBS else _UNKNOWN

    def obstacles(self, model: Module) -> dict[str, str | None]:
        if (head := head_of(model)) is None:
            return {}
        if head.__code__ not in _edited.values():
            return {_ROLE: _UNKNOWN}
        return {_ROLE: self._obstacle(head.__globals__[PROJECTION])}

    def backbone(self, backbone: Module, labels: Any, shift_labels: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = {"labels": labels} if shift_labels is None else {"shift_labels": shift_labels}
            return with_batch(self.config, kwargs | given, backbone, args, kwargs)

        return call

    def compaction(self, own: Callable[[torch.device], bool]) -> Callable[[torch.device], bool]:
        """Whether the projection gets only the tokens that have a label."""
        return lambda device: own(device) or (self.config.loss and device.type in ("cpu", "cuda"))

    def projection(self, own: Any) -> Any:
        return own.apply if tracing_obstacle() else functools.partial(self._project, own)

    @_disable_dynamo
    def _project(self, own: Any, *args: Any) -> Any:
        result = self._obstacle(own) or self._log_probs(*args)
        self.calls[_ROLE, result if isinstance(result, str) else None] += 1
        return own.apply(*args) if isinstance(result, str) else result

    def _log_probs(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocabulary: int | None,
    ) -> tuple[Tensor | None, ...] | str:
        """What TRL's projection returns, or why that has to run."""
        if support_ids is not None or score_ids is not None or "log_sum_sq_probs" in outputs:
            return "was asked for support_ids, score_ids or log_sum_sq_probs"
        if not (scale > 0 and temperature > 0 and (softcap is None or softcap > 0)):
            return "has a scale, a temperature or a cap that is not positive"
        if not len(x):
            return "was called with no label that counts"
        if reason := linear_call_obstacle(x, weight, bias):
            return reason
        if vocabulary is not None:
            weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
        settings = _IGNORED, scale / temperature, (softcap or 0.0) / temperature
        found = guessed_log_probs(self.guess, x, weight, bias, target, *settings)
        return (
            found.log_probs,
            found.entropy if "entropy" in outputs else None,
            None,
            found.mean_logit if "mean_logits" in outputs else None,
            found.top_token == target if "is_top1" in outputs else None,
            None,
        )
