"""Recognises code by what it says, whatever its class is called and wherever it lives.

A fusion stands in for a forward only if that very code is listed in known_code.txt. So a subclass,
a monkey patch or a later release that computes something else is left alone.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from pathlib import Path
from types import FunctionType
from typing import Any

KNOWN_CODE = Path(__file__).with_name("known_code.txt")

# Functions and methods that a fusion replaces together with their caller.
_HELPERS = (
    "_norm",
    "apply_rotary_pos_emb",
    "fixed_cross_entropy",
    "rotate_half",
    "slice_logits_to_keep",
)
_WITHOUT_EFFECT = ("annotation", "returns", "ctx", "kind", "type_comment", "type_params")


def _spell(node: object) -> str:
    """The syntax tree, in a form that is the same in every Python version."""
    if isinstance(node, list):
        return f"[{','.join(filter(None, map(_spell, node)))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""  # a docstring
    parts = [_spell(value) for name, value in ast.iter_fields(node) if name not in _WITHOUT_EFFECT]
    return f"{type(node).__name__}({','.join(parts)})"


def _package(function: object) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _text(function: Any, owner: type | None) -> str:
    # The `kernels` package, which transformers uses, turns functions into modules that call them.
    if type(function).__qualname__ == "_create_func_module.<locals>.Func":
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        raise TypeError(function)
    # The source shows the decorators that were written on it. One from another package came later.
    while function is not inner:
        if _package(function) not in (_package(inner), "kernels"):
            raise TypeError(function)
        function = function.__wrapped__
    text = _spell(ast.parse(textwrap.dedent(inspect.getsource(inner.__code__))).body)
    for name in _HELPERS:
        if name in inner.__code__.co_names:
            text += _text(inner.__globals__.get(name) or getattr(owner, name, None), owner)
    return text


def fingerprint(function: Any, owner: type | None = None) -> str | None:
    """Of a function, or of a method of `owner`. None if its source cannot be read."""
    try:
        return hashlib.sha256(_text(function, owner).encode()).hexdigest()[:16]
    except (OSError, SyntaxError, TypeError):
        return None


@functools.cache
def _known() -> dict[str | None, str]:
    rows = (line.split() for line in KNOWN_CODE.read_text().splitlines() if line[:1] != "#")
    return {code: name for code, name, *_ in rows}


def recognise(function: Any, owner: type | None = None) -> str | None:
    """The name under which this code is known."""
    return _known().get(fingerprint(function, owner))


_remembered = functools.lru_cache(maxsize=64)(recognise)


def recognise_once(function: Any) -> str | None:
    """For code that a fusion meets during a call."""
    return _remembered(function) if isinstance(function, FunctionType) else None


# What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
vars(recognise_once)["_dynamo_marked_constant"] = True
