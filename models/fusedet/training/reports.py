"""What a run shows: a progress bar, a line an epoch, a CSV log and its curves."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from fusedet.console import Console

Row = dict[str, float]
SCORES = ("mAP50", "mAP75", "mAP")
_NOT_LOSSES = ("epoch", "step", "lr", "seconds", *SCORES)


def plain_console(quiet: bool = False) -> Console:
    """Paths and class names are printed as they are, never read as markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)


@contextmanager
def progress_bar(console: Console, first_step: int, total_steps: int) -> Iterator[Callable[[int, Row], None]]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("training", total=total_steps, completed=first_step, loss="")
        yield lambda step, losses: progress.update(task, completed=step, loss=f"loss {losses['loss']:.3f}")


def epoch_line(row: Row, epochs: int) -> str:
    figures = "  ".join(f"{name} {value:.3f}" for name, value in row.items() if name not in _NOT_LOSSES[:4])
    return f"epoch {row['epoch']}/{epochs}  {figures}  ({row['seconds']:.0f} s)"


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
