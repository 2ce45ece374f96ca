"""A section of the audit's report."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: list[Sequence[object]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def require(self, holds: bool, failure: str) -> None:
        if not holds:
            self.failures.append(failure)

    def __str__(self) -> str:
        """Markdown, aligned so that it also reads in a terminal."""
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(len(row[column]) for row in cells) for column in range(len(self.header))]
        cells.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |" for row in cells]
        return "\n".join([f"{self.title}\n", *lines, ""])
