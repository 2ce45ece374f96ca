"""Scores as tables and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from fusedet.console import Console
from fusedet.data.classes import class_key
from fusedet.evaluation.kaist import FALSE_POSITIVES
from fusedet.evaluation.scores import Averages, Figures, Scores
from fusedet.files import write_atomically

_SHOWN_SETTINGS = ("split", "stems", "conf", "nms_iou", "size", "blank", "shift", "tile_overlap")


def _known(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in values.items()}


def _figures(row: Averages) -> dict[str, float | None]:
    rates = {"precision": row.precision, "recall": row.recall, "F1": row.f1} if isinstance(row, Figures) else {}
    return _known({"mAP": row.map, "mAP50": row.map50, "mAP75": row.map75, **rates})


def _miss_rates(scores: Scores) -> dict[str, float | None]:
    return _known({time: rate.log_average for time, rate in scores.miss_rate.items()})


def _cells(row: Averages) -> list[str]:
    return ["-" if value is None else f"{value:.3f}" for value in _figures(row).values()]


def print_table(scores: Scores, model_classes: Sequence[str], settings: Mapping[str, Any]) -> None:
    shown = (f"{name} {settings[name]}" for name in _SHOWN_SETTINGS if settings.get(name) is not None)
    kind = "oriented" if scores.oriented else "horizontal"
    print(", ".join([f"{scores.images} images", f"{kind} boxes", f"rules {scores.rules}", *shown]))
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("boxes", *_figures(scores)))
    table = Table(Column("class", overflow="fold"), *numbers, collapse_padding=True)
    table.add_row("all", str(sum(row.boxes for row in scores.per_class.values())), *_cells(scores), end_section=True)
    for name, row in scores.per_class.items():
        table.add_row(Text(name), str(row.boxes), *_cells(row))
    table.add_section()
    for size, averages in scores.by_size.items():
        table.add_row(f"{size} objects", "", *_cells(averages))
    Console().print(table)
    print(f"precision, recall and F1 are at IoU 0.5 and conf {scores.threshold:.4g}, which gives the best F1")
    if scores.rules == "dota":
        print(f"DOTA's score is mAP50: {scores.map50:.4f}")
    if rates := [f"{time} {rate:.2%}" for time, rate in _miss_rates(scores).items() if rate is not None]:
        print(f"log-average miss rate: {', '.join(rates)}")
    elif scores.miss_rate:
        print("no miss rate: no person is 55 pixels tall or more, and clear of the edges of a 640x512 frame")
    known, present = set(map(class_key, model_classes)), set(map(class_key, scores.per_class))
    if unknown := [name for name, row in scores.per_class.items() if row.boxes and class_key(name) not in known]:
        print(f"not among the model's classes, so counted as 0 (--classes leaves them out): {', '.join(unknown)}")
    if absent := [name for name in model_classes if class_key(name) not in present]:
        print(f"not among the data's classes, so not scored: {', '.join(absent)}")


def save_json(path: Path, scores: Scores, settings: Mapping[str, Any]) -> None:
    content: dict[str, Any] = {**_figures(scores), "threshold": scores.threshold}
    if scores.miss_rate:
        content["miss_rate"] = _miss_rates(scores)
    content |= {"images": scores.images, "rules": scores.rules, "oriented": scores.oriented, **settings}
    content |= {
        "version": version("fusedops"),
        "per_class": {name: {"boxes": row.boxes, **_figures(row)} for name, row in scores.per_class.items()},
        "by_size": {size: _figures(row) for size, row in scores.by_size.items()},
        "confusion": scores.confusion,
        "precision50": {name: row.precision50 for name, row in scores.per_class.items() if row.boxes},
    }
    if scores.miss_rate:
        curves = {time: rate.curve for time, rate in scores.miss_rate.items() if rate.curve}
        content["miss_rate_curves"] = {"false_positives": FALSE_POSITIVES.tolist(), **curves}
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False).encode())
