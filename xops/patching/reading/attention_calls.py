"""Finds an attention module's projections, rotary embedding and call of attention itself."""

import ast
import itertools
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from xops.patching.reading.rewriting import Body, expression
from xops.patching.reading.rotations import find_rope

_MOST_TOGETHER = 3  # that the projections' op takes
_METADATA = ("shape", "size", "dtype", "device", "ndim")
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.Compare, ast.GeneratorExp)
_CONDITIONAL += (ast.ListComp, ast.SetComp, ast.DictComp)  # type: ignore[assignment]


@dataclass
class AttentionCalls:
    inputs: list[tuple[str, ...]] = field(default_factory=list)  # each group has one input
    output: tuple[str, ...] = ()
    rotations: list[str | None] = field(default_factory=list)  # the obstacle of each


def _certain_nodes(node: ast.AST) -> list[ast.AST]:
    """Those that are evaluated once whenever the statement is."""
    if isinstance(node, _CONDITIONAL):
        return []
    return [node, *(n for child in ast.iter_child_nodes(node) for n in _certain_nodes(child))]


def _may_change(statement: ast.stmt, variable: str, calls: list[Any]) -> bool:
    """Whether it does anything with the variable but pass it to these calls or read its sizes."""
    harmless = [call.args[0] for call in calls]
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute) and node.attr in _METADATA:
            harmless.append(node.value)
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return any(name.id == variable and name not in harmless for name in names)


def _groups(body: Body, linears: tuple[str, ...]) -> list[tuple[list[Any], ast.stmt, list[Any]]]:
    """Calls of linear layers on one variable, with their block and their first statement."""
    groups: list[Any] = []
    for block in body.blocks():
        open_groups: dict[str, list[Any]] = {}
        for statement in block:
            if not isinstance(statement, ast.Assign):
                open_groups = {}
                continue
            nodes: list[Any] = _certain_nodes(statement)
            calls = [node for node in nodes if body.child_called(node) in linears]
            for call in calls:
                variable = getattr(call.args[0], "id", None)
                if variable is None or _may_change(ast.Expr(statement.value), variable, calls):
                    continue
                if len(open_groups.get(variable, ())) % _MOST_TOGETHER == 0:
                    open_groups[variable] = []
                    groups.append((block, statement, open_groups[variable]))
                open_groups[variable].append(call)
            open_groups = {
                variable: group
                for variable, group in open_groups.items()
                if not _may_change(statement, variable, calls)
            }
    return [group for group in groups if len(group[2]) > 1]


def _rope_obstacle(function: Any, call: ast.Call) -> str | None:
    """On the usual shapes. Each real call is checked on its own."""
    literals = {k.arg: k.value.value for k in call.keywords if isinstance(k.value, ast.Constant)}
    heads, reasons = (4, 16, torch.float32), []
    for count, width in itertools.product((2, 1), (16, 8)):
        for tables in ([(3, width, torch.float32)] * 2, [(3, width, torch.complex64)]):
            if count + len(tables) <= len(call.args):
                result = find_rope(function, [*[heads] * count, *tables], (), literals).result
                if not isinstance(result, str):
                    return None
                reasons.append(result)
    return reasons[0] if reasons else "takes other arguments than rope does"


def _hand_over_rotations(body: Body, found: AttentionCalls) -> None:
    for call in body.calls():
        name = getattr(call.func, "id", "")
        function = body.globals.get(name)
        if len(call.args) < 3 or not isinstance(function, FunctionType | nn.Module):
            continue
        if (obstacle := _rope_obstacle(function, call)) is None:
            place = body.globals["__name__"], name
            new = body.fusion_call("rotate", place, call.func, *call.args)
            new.keywords = call.keywords
            body.replace(call, new)
        if obstacle is None or "rot" in name or "rope" in name:
            found.rotations.append(obstacle and f"{name} {obstacle}")


def _hand_over_attention(body: Body) -> None:
    """transformers calls `attend(self, q, k, v, mask, ...)`."""
    for call in body.calls():
        masks = [keyword.value for keyword in call.keywords if keyword.arg == "attention_mask"]
        names = [getattr(node, "id", None) for node in (call.func, *call.args, *masks)[:6]]
        if len(names) == 6 and all(names) and names[1] == body.self_name:
            arguments = [expression(str(name)) for name in (names[0], *names[2:])]
            call.func = body.fusion_call("attention", *arguments)


def hand_over_calls(body: Body, linears: tuple[str, ...]) -> AttentionCalls:
    found = AttentionCalls()
    singles: list[Any] = [call for call in body.calls() if body.child_called(call) in linears]
    for index, (block, statement, calls) in enumerate(_groups(body, linears)):
        # results = fusion.project(...), and then: results.pop(0) if results else self.q_proj(x)
        names, results = tuple(call.func.attr for call in calls), f"_xops_results_{index}"
        value = body.fusion_call("project", names, expression(calls[0].args[0].id))
        assignment = ast.Assign([ast.Name(results, ast.Store())], value)
        block.insert(block.index(statement), ast.copy_location(assignment, statement))
        for position, call in enumerate(calls):
            taken = expression(f"{results}.pop({position})")
            body.replace(call, ast.IfExp(expression(results), taken, call))
            singles.remove(call)
        found.inputs.append(names)
    # The last projection is the output's, if no group came after it.
    last = [call for call in body.calls() if body.child_called(call) in linears][-1:]
    for call in singles:
        name, is_output = call.func.attr, call in last
        if is_output:
            found.output = (name,)
        else:
            found.inputs.append((name,))
        body.replace(call, body.fusion_call("project_one", is_output, name, call.args[0]))
    _hand_over_attention(body)
    _hand_over_rotations(body, found)
    return found
