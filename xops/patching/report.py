"""What is fused, what is not, and why."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    module: str  # its name in the model
    fusion: str
    obstacle: str | None  # None if it is fused
    calls: int | None = None  # that ended so; None before any call, and in compiled code
    parameters: int = 0  # that this part of the model multiplies by, as a measure of its cost


@dataclass(frozen=True)
class Report:
    """What `patch` and `report` return. It prints as a table, with one row for like layers."""

    entries: tuple[Entry, ...]

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.obstacle is None]

    @property
    def left_alone(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.obstacle is not None]

    def __str__(self) -> str:
        if not self.entries:
            return "xops has fused nothing in this model"
        groups: dict[tuple[str, ...], list[Entry]] = {}
        for entry in self.entries:
            # Fused siblings share a row too, such as a layer's norms.
            parent = entry.module.rpartition(".")[0]
            place = _without_numbers(entry.module if entry.obstacle else parent)
            groups.setdefault((place, entry.fusion, entry.obstacle or ""), []).append(entry)
        ordered = sorted(
            groups.values(),
            key=lambda group: (not group[0].obstacle, -sum(entry.parameters for entry in group)),
        )
        rows = [("module", "count", "fusion", "calls", "fused"), *map(_row, ordered)]
        has_calls = any(entry.calls is not None for entry in self.entries)
        columns = [
            column for column in zip(*rows, strict=True) if has_calls or column[0] != "calls"
        ]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        return "\n".join([*lines, f"{len(self.fused)} fused, {len(self.left_alone)} left alone"])


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _row(group: list[Entry]) -> tuple[str, ...]:
    names = {_without_numbers(entry.module) for entry in group}
    first = group[0]
    name = first.module if len(group) == 1 else min(names)
    if len(names) > 1:
        name = ".".join([*name.split(".")[:-1], "*"])
    calls = [entry.calls for entry in group if entry.calls is not None]
    outcome = f"no: {first.obstacle}" if first.obstacle else "yes"
    return (
        name or "(model)",
        str(len(group)),
        first.fusion,
        str(sum(calls)) if calls else "-",
        outcome,
    )
