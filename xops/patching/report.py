"""What `patch` fused, what it did not, and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    module: str  # its name in the model
    fusion: str
    obstacle: str | None  # None if it is fused


@dataclass(frozen=True)
class Report:
    """What `patch` returns. It prints as a table."""

    entries: tuple[Entry, ...]

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.obstacle is None]

    @property
    def left_alone(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.obstacle is not None]

    def __str__(self) -> str:
        if not self.entries:
            return "xops found nothing that it knows how to fuse"
        rows = [
            (entry.module or "(model)", entry.fusion, entry.obstacle and f"no: {entry.obstacle}")
            for entry in self.entries
        ]
        names, fusions = (max(6, *(len(str(row[i])) for row in rows)) for i in range(2))
        lines = [
            f"{name:<{names}}  {fusion:<{fusions}}  {outcome or 'yes'}"
            for name, fusion, outcome in [("module", "fusion", "fused"), *rows]
        ]
        return "\n".join([*lines, f"{len(self.fused)} fused, {len(self.left_alone)} left alone"])
