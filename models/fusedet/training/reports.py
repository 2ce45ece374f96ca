"""What a run shows: a progress bar, a line an epoch, a CSV log and its curves."""

import csv
import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from matplotlib.figure import Figure
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fusedet.console import Console
from fusedet.training.state import Row

SCORES = ("mAP50", "mAP75", "mAP")
_BOOKKEEPING = ("epoch", "step", "lr", "seconds", "waiting", "images_per_second")
_NOT_LOSSES = (*_BOOKKEEPING, *SCORES)
PIPED_LINE_SECONDS = 60


def plain_console(quiet: bool = False) -> Console:
    """Paths and class names are printed as they are, never read as markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)


class Reporter:
    """A bar on a terminal. Where the output is piped, a long epoch gets a line a minute instead."""

    def __init__(self, console: Console, first_step: int, total_steps: int, images_per_step: int) -> None:
        self.console, self.total_steps, self.images_per_step = console, total_steps, images_per_step
        self.step = first_step
        self._start = self._last_read = (first_step, time.monotonic())
        self._first_read: tuple[int, float] | None = None
        self._last_line = time.monotonic()
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("", total=total_steps, completed=first_step)

    @contextmanager
    def showing(self) -> Iterator["Reporter"]:
        with self._bar:
            yield self

    def _time_left(self) -> str:
        """At the pace so far, scoring and saving included. The first step, which compiles, soon drops out of it."""
        step, when = self._first_read if self._first_read and self.step > self._first_read[0] else self._start
        pace = (time.monotonic() - when) / max(self.step - step, 1)
        return f"{timedelta(seconds=round(pace * (self.total_steps - self.step)))} left"

    def on_read(self, step: int, loss: float) -> None:
        now = time.monotonic()
        speed = (step - self._last_read[0]) * self.images_per_step / max(now - self._last_read[1], 1e-9)
        self.step, self._last_read = step, (step, now)
        self._first_read = self._first_read or self._last_read
        text = f"loss {loss:.3f}  {speed:.1f} images/s  {self._time_left()}"
        self._bar.update(self._task, completed=step, description=text)
        if not self.console.is_terminal and now - self._last_line >= PIPED_LINE_SECONDS:
            self._print(f"step {step}/{self.total_steps}  {text}")

    def on_epoch(self, row: Row, epochs: int) -> None:
        figures = "  ".join(f"{name} {value:.3f}" for name, value in row.items() if name not in _BOOKKEEPING)
        speed = f"{row['images_per_second']:.1f} images/s"
        self._print(f"epoch {row['epoch']}/{epochs}  {figures}  {speed}  {self._time_left()}")
        self._last_read = self.step, time.monotonic()

    def _print(self, line: str) -> None:
        self.console.print(line)
        self._last_line = time.monotonic()


def log_csv(history: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in history for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue().encode()


def curves_png(history: list[Row]) -> bytes:
    losses = [name for name in history[-1] if name not in _NOT_LOSSES]
    panels = {"training loss": losses, "learning rate": ["lr"]}
    if any(SCORES[0] in row for row in history):
        panels["validation"] = list(SCORES)
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels)), panels.items()):
        for name in names:
            rows = [row for row in history if name in row]
            axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], marker=".", label=name)
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
