"""Runs `rope` in place of a model's function for the rotary embedding."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from xops.functional.autocast import autocast_dtype
from xops.functional.rope import rope
from xops.patching.fusion import constant_when_compiled
from xops.patching.reading.rotations import find_rope
from xops.patching.reading.sandbox import Finding

_LITERALS = (bool, int, str, type(None))
_findings: dict[Any, Finding] = {}  # by the function's place and the kinds of its arguments
_for_compiled_code = SimpleNamespace()


def _find(function: Any, key: tuple[Any, ...]) -> Finding:
    finding = _findings.get(key)
    if finding is None or not finding.holds(None, function):
        _, kinds, args, keywords = key
        finding = _findings[key] = find_rope(function, kinds, args, dict(keywords))
    return finding


@constant_when_compiled
def _find_while_compiling(key: tuple[Any, ...]) -> str:
    """Returns the finding's name, so that the traced code reads it and checks its guards."""
    home, name = key[0]
    finding = _find(getattr(sys.modules[home], name), key)
    setattr(_for_compiled_code, f"finding_{id(finding)}", finding)
    return f"finding_{id(finding)}"


def _rope(heads: Sequence[Tensor], cos: Tensor, sin: Tensor, interleaved: bool) -> list[Tensor]:
    if len(heads) == 2:
        return list(rope(heads[0], heads[1], cos, sin, interleaved=interleaved))
    return [rope(heads[0], heads[0][:, :0].detach(), cos, sin, interleaved=interleaved)[0]]


def rotated(place: tuple[str, str], function: Any, args: Any, kwargs: Any) -> Any:
    """What the function would return, or why it has to be called. `place` names it."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    rest = args[len(tensors) :]
    for value in (*rest, *kwargs.values()):
        if type(value) not in _LITERALS:
            return f"{place[1]} takes other arguments than rope does"
    shapes = [x.shape for x in tensors]
    # As the end of a range, a traced size becomes a constant.
    kinds = [(len(s), s and range(s[-1]).stop, x.dtype) for s, x in zip(shapes, tensors)]  # noqa: B905
    key = place, tuple(kinds), rest, tuple(kwargs.items())
    if is_dynamo_compiling():
        finding = getattr(_for_compiled_code, _find_while_compiling(key))
        if not finding.holds(None, function):
            return f"{place[1]} is not what its Python module holds"
    else:
        finding = _find(function, key)
    form = finding.result
    if isinstance(form, str):
        return f"{place[1]} {form}"

    count = form.heads
    heads, tables = tensors[:count], tensors[count:]
    q, k, table = shapes[0], shapes[count - 1], shapes[count]
    axis = 1 if form.rotation.heads_last else 2
    fits = q[0] == k[0] and q[axis] == k[axis] == table[-2] and table == shapes[-1]
    if not fits or (len(table) == 3 and table[0] != 1 and table[0] != q[0]):
        return f"{place[1]} has arguments that broadcast in another way than rope's"
    # Under autocast, attention rounds q and k again.
    if not form.keeps_dtype and autocast_dtype(heads[0]) is not heads[0].dtype:
        return f"{place[1]} changes the dtype of q and k"
    if form.is_usual:
        return rope(*tensors, interleaved=form.rotation.interleaved)
    results = form.rotation.apply(_rope, heads, tables)
    return tuple(results) if form.heads == 2 else results[0]
