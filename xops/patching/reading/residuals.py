"""Finds where a layer's forward takes a residual, normalises it, and adds to it."""

import ast
import itertools

from xops.patching.reading.rewriting import Body


def _assignment(statement: ast.stmt) -> tuple[str | None, ast.expr | None]:
    match statement:
        case ast.Assign([ast.Name(name)], value):
            return name, value
    return None, None


def _is_name(node: ast.AST | None, name: str | None) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_only_an_operand(body: Body, name: str) -> bool:
    """If so, nothing writes to it in place."""
    return all(
        isinstance(node, ast.BinOp | ast.Assign)
        and not (isinstance(node, ast.Assign) and node.value is child)
        for node in body.nodes()
        for child in ast.iter_child_nodes(node)
        if _is_name(child, name)
    )


def _join_mlps(body: Body, mlps: tuple[str, ...]) -> None:
    """Hands `residual + self.mlp(x)` to the fusion, also where it is two statements."""
    for block in list(body.blocks()):
        for first, second in itertools.pairwise(list(block)):
            (name, call), (total, add) = _assignment(first), _assignment(second)
            if not (call and body.child_called(call) in mlps and total == name):
                continue
            match add:
                case ast.BinOp(ast.Name(residual), ast.Add(), ast.Name(right)) if (
                    right == name != residual
                ):
                    add.right = call
                    body.replace(first, ast.Pass())
    for node in body.nodes():
        match node:
            case ast.BinOp(ast.Name() as left, ast.Add(), ast.Call() as call):
                if (mlp := body.child_called(call)) in mlps:
                    body.replace(node, body.fusion_call("add_mlp", mlp, left, *call.args))


def join_residuals(body: Body, norms: tuple[str, ...], mlps: tuple[str, ...]) -> list[str]:
    """Hands these statements to the fusion, and returns the norms that take an add in.

    x = a + b           # if it is there
    residual = x
    x = self.norm(x)

    An add after an MLP that is left then goes to the fusion too.
    """
    after_adds, edits = [], []
    for block in body.blocks():
        for index in range(1, len(block)):
            (residual, x), (normal, call) = map(_assignment, block[index - 1 : index + 1])
            norm = body.child_called(call) if call else None
            if not (isinstance(x, ast.Name) and isinstance(call, ast.Call) and norm in norms):
                continue
            if not (residual and normal and residual != normal and _is_name(call.args[0], x.id)):
                continue
            total, add = _assignment(block[index - 2]) if index > 1 else (None, None)
            if total == normal == x.id and isinstance(add, ast.BinOp) and type(add.op) is ast.Add:
                old = block[index - 2 : index + 1]
                value = body.fusion_call("add_and_normalise", norm, add.left, add.right)
                after_adds.append(norm)
            elif _is_only_an_operand(body, residual):
                old, value = block[index - 1 : index + 1], body.fusion_call("fork", norm, x)
            else:
                continue
            names: list[ast.expr] = [ast.Name(name, ast.Store()) for name in (normal, residual)]
            edits.append((old, ast.Assign([ast.Tuple(names, ast.Store())], value)))
    for (*dropped, last), new in edits:
        body.replace(last, new)
        for statement in dropped:
            body.replace(statement, ast.Pass())
    _join_mlps(body, mlps)
    return after_adds
