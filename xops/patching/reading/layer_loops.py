"""Finds where a model makes its masks, and where it calls its layers."""

import ast
from typing import Any

from xops.patching.reading.rewriting import Body, expression


def _names(node: ast.AST) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name)]


def _list_in(body: Body, node: ast.AST, lists: tuple[str, ...]) -> str | None:
    """The first of these children that it mentions."""
    for part in ast.walk(node):
        match part:
            case ast.Attribute(ast.Name(owner), name) if owner == body.self_name and name in lists:
                return name
    return None


def _carried_variable(loop: ast.For, call: ast.Call) -> str | None:
    """The x in `x = layer(x, ...)`, if nothing else in the loop can see it."""
    if loop.orelse or any(isinstance(node, ast.Return) for node in ast.walk(loop)):
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    for statement in loop.body:
        match statement:
            case ast.Assign([ast.Name(variable)], value) if value is call:
                uses = [name for name in _names(loop) if name.id == variable]
                if len(uses) == 2 and any(use in arguments for use in uses):
                    return variable
    return None


def _hand_over_loop(body: Body, block: list[ast.stmt], loop: ast.For, layers: str) -> bool:
    variables = {name.id for name in _names(loop) if isinstance(name.ctx, ast.Store)}
    is_found, nodes = False, set(ast.walk(loop))
    for call in (call for call in body.calls() if call in nodes):
        is_layer = getattr(call.func, "id", None) in variables or (
            isinstance(call.func, ast.Subscript) and _list_in(body, call.func, (layers,))
        )
        if not is_layer or "mask" not in ast.unparse(call):
            continue
        is_found, carried = True, _carried_variable(loop, call)
        call.args[:0] = [ast.Constant(layers), ast.Constant(carried is not None), call.func]
        handed: Any = body.fusion_call("call_layer")
        call.func, call.args[:0] = handed.func, handed.args
        if carried:
            value = body.fusion_call("leave_layers", expression(carried))
            assignment = ast.Assign([ast.Name(carried, ast.Store())], value)
            block.insert(block.index(loop) + 1, ast.copy_location(assignment, loop))
    return is_found


def hand_over_layers(body: Body, lists: tuple[str, ...], creators: tuple[str, ...]) -> bool:
    """`lists` name the children that hold layers. Returns whether any layer takes a mask."""
    is_found = False
    for block in reversed(list(body.blocks())):  # inner loops come first
        for loop in [statement for statement in block if isinstance(statement, ast.For)]:
            if layers := _list_in(body, loop, lists):
                is_found |= _hand_over_loop(body, block, loop, layers)
    for call in body.calls():
        variable = getattr(call.func, "id", None)
        is_chosen = variable and variable not in body.globals and "mask" in variable
        if (variable in creators or is_chosen) and not call.args:
            handed = body.fusion_call("create_mask", call.func)
            call.func, call.args = handed.func, handed.args
    return is_found
