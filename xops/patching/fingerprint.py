"""Recognises the code of the adapted and quantised layers that a fusion reads and never calls.

Such a layer is fused only if its very forward is listed in known_code.txt. So a subclass, a monkey
patch or a later release that computes something else runs its own code.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from pathlib import Path
from types import FunctionType
from typing import Any

from xops.patching.fusion import constant_when_compiled

KNOWN_CODE = Path(__file__).with_name("known_code.txt")

_WITHOUT_EFFECT = ("annotation", "returns", "ctx", "kind", "type_comment", "type_params")


def _spell(node: object, variables: tuple[str, ...]) -> str:
    """The syntax tree, in a form that is the same in every Python and for any variables' names."""
    if isinstance(node, list):
        return f"[{','.join(filter(None, (_spell(part, variables) for part in node)))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""  # a docstring
    name = getattr(node, "id", None) or (isinstance(node, ast.arg) and node.arg)
    if name in variables:
        return f"variable{variables.index(name)}"
    fields = [value for field, value in ast.iter_fields(node) if field not in _WITHOUT_EFFECT]
    return f"{type(node).__name__}({','.join(_spell(value, variables) for value in fields)})"


def source_fingerprint(source: str) -> str:
    (tree,) = ast.parse(textwrap.dedent(source)).body
    nodes = list(ast.walk(tree))
    names = [node.arg for node in nodes if isinstance(node, ast.arg)]
    names += [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return hashlib.sha256(_spell(tree, tuple(dict.fromkeys(names))).encode()).hexdigest()[:16]


def fingerprint(function: Any) -> str | None:
    """None if the function's source cannot be read. A decorated one has its wrapper's."""
    try:
        return source_fingerprint(inspect.getsource(function.__code__))
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None


@functools.cache
def _known() -> dict[str | None, str]:
    rows = (line.split() for line in KNOWN_CODE.read_text().splitlines() if line[:1] != "#")
    return {code: name for code, name, *_ in rows}


@functools.lru_cache(maxsize=64)
def _remembered(function: FunctionType) -> str | None:
    return _known().get(fingerprint(function))


@constant_when_compiled
def recognise(function: Any) -> str | None:
    """The name under which this code is known."""
    return _remembered(function) if isinstance(function, FunctionType) else None
