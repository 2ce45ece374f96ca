"""A section of the audit's report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kernels_bench.markdown import markdown


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: list[Sequence[object]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def require(self, holds: bool, failure: str) -> None:
        if not holds:
            self.failures.append(failure)

    @property
    def markdown(self) -> str:
        return markdown(self.header, [[str(cell) for cell in row] for row in self.rows])

    def __str__(self) -> str:
        return f"{self.title}\n\n{self.markdown}\n"
