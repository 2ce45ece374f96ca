"""Scores as a table, JSON and precision-recall curves."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from rich.table import Column, Table
from rich.text import Text

from fusedet.console import Console
from fusedet.data.classes import class_key
from fusedet.evaluation.coco import RECALLS, ClassScores, Scores
from fusedet.files import write_atomically

_LEGEND_LIMIT = 20


def _figures(scores: Scores | ClassScores) -> dict[str, float | None]:
    values = {"mAP": scores.map, "mAP50": scores.map50, "mAP75": scores.map75}
    return {name: None if math.isnan(value) else value for name, value in values.items()}


def print_table(scores: Scores, model_classes: Sequence[str], settings: Mapping[str, Any]) -> None:
    shown = ("split", "stems", "conf", "nms_iou", "size", "blank")
    print(", ".join([f"{scores.images} images", *(f"{k} {settings[k]}" for k in shown if settings[k] is not None)]))
    table = Table(Column("class", overflow="fold"), *(Column(n, justify="right") for n in ("boxes", *_figures(scores))))
    rows: list[tuple[str, int, Scores | ClassScores]] = [(n, s.boxes, s) for n, s in scores.per_class.items()]
    for position, (name, boxes, row) in enumerate([("all", sum(row[1] for row in rows), scores), *rows]):
        cells = ("-" if value is None else f"{value:.3f}" for value in _figures(row).values())
        table.add_row(Text(name), str(boxes), *cells, end_section=position == 0)
    Console().print(table)
    known, present = set(map(class_key, model_classes)), set(map(class_key, scores.per_class))
    if unknown := [name for name, row in scores.per_class.items() if row.boxes and class_key(name) not in known]:
        print(f"not among the model's classes, so counted as 0 (--classes leaves them out): {', '.join(unknown)}")
    if absent := [name for name in model_classes if class_key(name) not in present]:
        print(f"not among the data's classes, so not scored: {', '.join(absent)}")


def save_json(path: Path, scores: Scores, settings: Mapping[str, Any]) -> None:
    per_class = {name: {"boxes": row.boxes, **_figures(row)} for name, row in scores.per_class.items()}
    curves = {name: row.precision50 for name, row in scores.per_class.items() if row.boxes}
    content = {**_figures(scores), "images": scores.images, **settings, "version": version("fusedops")}
    content |= {"per_class": per_class, "precision50": curves}
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False).encode())


def save_pr_curves(path: Path, scores: Scores) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    if scored := {name: row for name, row in scores.per_class.items() if row.boxes}:
        lines = [axes.plot(RECALLS, row.precision50, linewidth=1)[0] for row in scored.values()]
        lines += axes.plot(RECALLS, np.mean([row.precision50 for row in scored.values()], axis=0), "k", linewidth=2.5)
        names = [*(f"{name[:40]} {row.map50:.3f}" for name, row in scored.items()), f"all {scores.map50:.3f}"]
        first = 0 if len(scored) <= _LEGEND_LIMIT else -1
        legend = figure.legend(lines[first:], [" " + name for name in names[first:]], loc="outside right upper")
        for text in legend.get_texts():
            text.set_parse_math(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    write_atomically(path, picture.getvalue())
