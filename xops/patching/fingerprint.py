"""Recognises other libraries' code that xops stands in for and never calls.

That is the adapted and quantised layers, TRL's head and Trainer's label smoothing. Each is fused
only if its very code is listed in known_code.txt. So a subclass, a monkey patch or a later release
that computes something else runs its own code.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from xops.patching.fusion import constant_when_compiled

KNOWN_CODE = Path(__file__).with_name("known_code.txt")

_WITHOUT_EFFECT = ("annotation", "returns", "ctx", "kind", "type_comment", "type_params", "is_lazy")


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


def fingerprint(code: CodeType) -> str | None:
    """None if the source cannot be read. A decorated function has its wrapper's code."""
    try:
        return source_fingerprint(inspect.getsource(code))
    except (OSError, SyntaxError, ValueError):
        return None


@functools.cache
def _known() -> dict[str | None, str]:
    rows = (line.split() for line in KNOWN_CODE.read_text().splitlines() if line[:1] != "#")
    return {code: name for code, name, *_ in rows}


@functools.lru_cache(maxsize=64)
def _remembered(identity: int, code: CodeType) -> str | None:
    """Equal code can come from different sources, so its identity is a part of the key."""
    return _known().get(fingerprint(code))


@constant_when_compiled
def recognise(function: Any) -> str | None:
    """The name under which this code is known."""
    if not isinstance(function, FunctionType):
        return None
    return _remembered(id(function.__code__), function.__code__)
