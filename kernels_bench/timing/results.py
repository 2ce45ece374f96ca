"""Result files: JSON that is rewritten after every row, and that a later run can continue but never replace."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from kernels_bench.timing import machine
from kernels_bench.timing.errors import Refusal, Unfinished

FORMAT = 1

Row = dict[str, Any]
Document = dict[str, Any]


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, or leave it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read(path: Path) -> Document:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise Refusal(f"{path} is not a result file: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Refusal(f"{path} is not a result file of format {FORMAT}")
    return document


class Log:
    def __init__(self, path: Path, header: Document, minutes: float, invocation: str = "") -> None:
        """An existing file is continued if it has the same `header`: the command, machine and method."""
        self.path, self.minutes = path, minutes
        self.deadline = time.monotonic() + 60 * minutes
        if path.exists():
            self.document = read(path)
            if changed := [key for key, value in header.items() if self.document.get(key) != value]:
                raise Refusal(f"{path} holds results with another {' and '.join(changed)}; choose another --out")
            if invocation not in self.document["invocation"].split("; "):
                self.document["invocation"] += f"; {invocation}"
        else:
            date = datetime.now(timezone.utc).isoformat(timespec="seconds")
            origin = {"invocation": invocation, "commit": machine.commit(), "date": date}
            self.document = {"format": FORMAT, **header, **origin, "rows": []}
            self.save()

    @property
    def rows(self) -> list[Row]:
        return self.document["rows"]

    def save(self) -> None:
        write_json(self.path, self.document)

    def find(self, labels: Row) -> Row | None:
        return next((row for row in self.rows if labels.items() <= row.items()), None)

    def mind_the_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise Unfinished(f"the {self.minutes:g} minutes are up")

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.save()
        words = [row["name"], row.get("shape"), row.get("layout"), row["variant"], row["status"], row.get("reason")]
        print("  ".join(str(word) for word in words if word).partition("\n")[0], flush=True)

    def row(self, labels: Row, measure: Callable[[Row], None], recover: Callable[[], None]) -> Row:
        """The row with these labels, measured now unless the file has it."""
        if row := self.find(labels):
            return row
        self.mind_the_time()
        row = labels | {"status": "ok"}
        with noting_failure(row):
            measure(row)
        self.add(row)
        if row["status"] != "ok":
            recover()
        return row


@contextmanager
def noting_failure(*rows: Row) -> Iterator[None]:
    """A baseline or a candidate config can fail in any way at all. Its row says how, and keeps what was filled in."""
    try:
        yield
    except Exception as error:
        for row in rows:
            row |= {"status": _status_of(error), "reason": f"{type(error).__name__}: {str(error).strip()[:300]}"}


def _status_of(error: Exception) -> str:
    signs = {
        "wrong": ("WrongResult",),
        "out of memory": ("out of memory", "OutOfMemoryError", "can't allocate memory"),
        "unsupported": ("No available kernel", "No viable backend", "No execution plans", "OutOfResources"),
    }
    text = f"{type(error).__name__} {error}"
    return next((status for status, words in signs.items() if any(word in text for word in words)), "failed")
