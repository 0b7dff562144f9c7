"""Makes a copy of a function in which a few calls go to a fusion.

The copy is compiled from the function's own source, and shares its globals and its decorators. So
everything else runs as it was written, and sees whatever someone replaces later.
"""

import ast
import functools
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from xops.patching.reading.probes import Unsupported

FUSION = "_xops_fusion"  # the attribute of a patched module


class Rewritten(NamedTuple):
    function: FunctionType
    found: Any  # what the edit returned


class Body:
    """A function's syntax tree, for an edit to change."""

    def __init__(self, tree: ast.FunctionDef, scope: dict[str, Any]) -> None:
        self.tree, self.globals = tree, scope
        self.self_name = [*tree.args.posonlyargs, *tree.args.args][0].arg
        calls = [node for node in self.nodes() if isinstance(node, ast.Call)]
        self._calls = sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset))

    def nodes(self) -> list[Any]:
        return [node for statement in self.tree.body for node in ast.walk(statement)]

    def calls(self) -> list[ast.Call]:
        """Those of the source, in the order in which they end there."""
        present = set(self.nodes())
        return [call for call in self._calls if call in present]

    def blocks(self) -> Iterator[list[ast.stmt]]:
        for node in [self.tree, *self.nodes()]:
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, field, None), list):
                    yield block

    def child_called(self, node: ast.AST) -> str | None:
        """The name in `self.name(x)`."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name), [argument], []):
                if owner == self.self_name and not isinstance(argument, ast.Starred):
                    return name
        return None

    def fusion_call(self, method: str, *args: Any) -> ast.Call:
        """`self._xops_fusion.method(self, *args)`. An argument is a tree or a constant."""
        call: Any = expression(f"{self.self_name}.{FUSION}.{method}({self.self_name})")
        call.args += [arg if isinstance(arg, ast.AST) else ast.Constant(arg) for arg in args]
        return call  # type: ignore[no-any-return]

    def replace(self, old: ast.AST, new: ast.AST) -> None:
        for node in [self.tree, *self.nodes()]:
            for field, value in ast.iter_fields(node):
                if value is old:
                    setattr(node, field, ast.copy_location(new, old))
                elif isinstance(value, list) and old in value:
                    value[value.index(old)] = ast.copy_location(new, old)


def expression(text: str) -> ast.expr:
    """Without positions, so that it takes those of the place where it is put."""
    tree = ast.parse(text, mode="eval").body
    for node in ast.walk(tree):
        for position in node._attributes:
            delattr(node, position)
    return tree


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    whole = compile(ast.fix_missing_locations(tree), like.co_filename, "exec", dont_inherit=True)
    key = like.co_name, like.co_firstlineno
    return next((c for c in _codes(whole) if (c.co_name, c.co_firstlineno) == key), None)


def _copy(function: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    return copy


def rewritten(function: Any, edit: Callable[[Body], Any]) -> Rewritten:
    if not isinstance(function, FunctionType):
        raise Unsupported("has a forward that is no Python function")
    code, cells = function.__code__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        holding = [cell == CellType(inner) for cell in cells]
        if not any(holding):
            raise Unsupported("has a decorator that xops cannot follow")
        copy, result = rewritten(inner, edit)
        pairs = zip(cells, holding, strict=True)
        # A code object of its own, so that torch.compile counts its recompilations apart.
        closure = tuple(CellType(copy) if holds else cell for cell, holds in pairs)
        return Rewritten(_copy(function, code.replace(), closure), result)
    edited, result = edited_code(function, edit)
    return Rewritten(_copy(function, edited, function.__closure__), result)


def edited_code(function: FunctionType, edit: Callable[[Body], Any]) -> tuple[CodeType, Any]:
    """The function's own code after the edit, and what `edit` returned."""
    code = function.__code__
    tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    functions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and (node.name, min([node.lineno, *(line.lineno for line in node.decorator_list)]))
        == (code.co_name, code.co_firstlineno)
    ]
    # Other classes and functions would only take time to compile.
    tree.body = [
        node
        for node in tree.body
        if not isinstance(node, ast.ClassDef | ast.FunctionDef)
        or (functions and node.lineno <= functions[0].lineno <= (node.end_lineno or 0))
    ]
    if not functions or _compiled(tree, code) != code:
        raise Unsupported("has a forward whose source is missing, or is not what runs")
    result = edit(Body(functions[0], function.__globals__))
    edited = _compiled(tree, code)
    assert edited is not None
    return edited, result
