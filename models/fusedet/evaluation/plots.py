"""Scores as pictures."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from fusedet.evaluation.kaist import FALSE_POSITIVES
from fusedet.evaluation.scores import Scores
from fusedet.files import write_atomically

_MOST_NAMED = 20  # classes
_NAME_LENGTH = 40


def _save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    write_atomically(path, picture.getvalue())


def save_pr_curves(path: Path, scores: Scores) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    if scored := {name: row for name, row in scores.per_class.items() if row.boxes}:
        curves = np.array([row.precision50 for row in scored.values()])
        recalls = np.linspace(0, 1, curves.shape[1])
        lines = axes.plot(recalls, curves.T, linewidth=1) + axes.plot(recalls, curves.mean(axis=0), "k", linewidth=2.5)
        names = [*(f"{name[:_NAME_LENGTH]} {row.map50:.3f}" for name, row in scored.items()), f"all {scores.map50:.3f}"]
        first = 0 if len(scored) <= _MOST_NAMED else -1
        legend = figure.legend(lines[first:], [" " + name for name in names[first:]], loc="outside right upper")
        for text in legend.get_texts():
            text.set_parse_math(False)
    _save(figure, path)


def save_confusion(path: Path, scores: Scores) -> None:
    """Counts, shaded by their share of the row."""
    counts, names = np.array(scores.confusion), [*(name[:_NAME_LENGTH] for name in scores.per_class), "background"]
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    side = 4 + 0.35 * min(len(names), _MOST_NAMED)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="detected as", ylabel="labelled as", title=f"IoU 0.5, conf {scores.threshold:.3g}")
    if len(scores.per_class) <= _MOST_NAMED:
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        for row, column in zip(*counts.nonzero()):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), color=colour, ha="center", va="center")
    _save(figure, path)


def save_miss_rates(path: Path, scores: Scores) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="false positives an image", ylabel="miss rate", xscale="log", yscale="log")
    axes.set(xlim=FALSE_POSITIVES[[0, -1]], ylim=(0.01, 1), yticks=[0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.grid(alpha=0.3, which="both")
    for time, rate in scores.miss_rate.items():
        if rate.curve:
            axes.plot(FALSE_POSITIVES, rate.curve, label=f"{time} {rate.log_average:.2%}")
    if axes.lines:
        axes.legend()
    _save(figure, path)


_PICTURES = {"pr_curves.png": save_pr_curves, "confusion.png": save_confusion, "miss_rate.png": save_miss_rates}
SCORE_NAMES = ("scores.json", *_PICTURES)


def output_paths(out: Path, rules: str) -> tuple[Path, dict[Path, Callable[[Path, Scores], None]]]:
    """The JSON file in or at `out`, and each picture with what saves it."""
    pictures = {name: save for name, save in _PICTURES.items() if save is not save_miss_rates or rules == "kaist"}
    if out.suffix.lower() != ".json":
        return out / SCORE_NAMES[0], {out / name: save for name, save in pictures.items()}
    endings = {".png" if save is save_pr_curves else f"-{name}": save for name, save in pictures.items()}
    return out, {out.with_name(out.stem + ending): save for ending, save in endings.items()}
