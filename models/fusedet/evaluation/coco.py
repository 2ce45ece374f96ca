"""Scores by COCO's rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from fusedet.prediction.inference import MAX_DETECTIONS

RECALLS = np.linspace(0, 1, 101)
_IOU_50, _IOU_75 = 0, 5  # places among COCO's ten thresholds


@dataclass(frozen=True)
class ClassScores:
    """NaN for a class with no box in the data."""

    boxes: int
    map: float
    map50: float
    map75: float
    precision50: list[float] = field(repr=False)
    """Precision at IoU 0.5, at each of `RECALLS`."""


@dataclass(frozen=True)
class Scores:
    """Means over the data's classes that have a box."""

    map: float
    map50: float
    map75: float
    images: int
    per_class: dict[str, ClassScores]


def _coco(rows_by_image: Sequence[np.ndarray], classes: int, last_column: str) -> COCO:
    annotations: list[dict[str, Any]] = []
    for image, rows in enumerate(rows_by_image, start=1):
        for x1, y1, x2, y2, label, last in rows.tolist():
            ids = {"id": len(annotations) + 1, "image_id": image, "category_id": int(label) + 1}
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append({**ids, **shape, last_column: int(last) if last_column == "iscrowd" else last})
    images = [{"id": image} for image in range(1, len(rows_by_image) + 1)]
    categories = [{"id": label} for label in range(1, classes + 1)]
    return COCO({"images": images, "categories": categories, "annotations": annotations}, print_function=_quiet)


def _quiet(*_: object) -> None:
    pass


def score(truths: Sequence[np.ndarray], detections: Sequence[np.ndarray], classes: Sequence[str]) -> Scores:
    """Each image has rows of x1, y1, x2, y2, label, and then whether it is a crowd (truths) or a score (detections)."""
    truth, found = _coco(truths, len(classes), "iscrowd"), _coco(detections, len(classes), "score")
    scorer = COCOeval_faster(truth, found, "bbox", print_function=_quiet)
    scorer.params.maxDets = [max(MAX_DETECTIONS, *map(len, detections))]
    scorer.params.areaRng, scorer.params.areaRngLbl = [[0, 1e10]], ["all"]
    scorer.evaluate()
    scorer.accumulate()
    precision = np.asarray(scorer.eval["precision"])[..., 0, 0]  # IoU threshold, recall, class
    rows = np.concatenate(truths)
    counts = np.bincount(rows[rows[:, 5] == 0, 4].astype(int), minlength=len(classes))
    precision = np.where(counts > 0, precision, math.nan)

    def means(values: np.ndarray) -> tuple[float, float, float]:
        if not values.size:
            return math.nan, math.nan, math.nan
        return float(values.mean()), float(values[_IOU_50].mean()), float(values[_IOU_75].mean())

    per_class = {
        name: ClassScores(int(counts[label]), *means(precision[..., label]), precision[_IOU_50, :, label].tolist())
        for label, name in enumerate(classes)
    }
    return Scores(*means(precision[..., counts > 0]), len(truths), per_class)
