"""Precision by COCO's rules, from faster-coco-eval."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from fusedet.boxes import areas, enclosing, is_oriented
from fusedet.evaluation.matching import Comparison

RECALLS = np.linspace(0, 1, 101)
IOUS = np.linspace(0.5, 0.95, 10)
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
"""Areas in square pixels."""


def _quiet(*_: object) -> None:
    pass


def _coco(images: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], classes: int, last_key: str) -> COCO:
    """Each image has boxes, labels, and the values for `last_key`."""
    annotations: list[dict[str, Any]] = []
    for image, (boxes, labels, values) in enumerate(images, start=1):
        columns = enclosing(boxes), areas(boxes), labels, values
        for (x1, y1, x2, y2), area, label, value in zip(*(column.tolist() for column in columns)):
            ids = {"id": len(annotations) + 1, "image_id": image, "category_id": label + 1}
            annotations.append({**ids, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": area, "iscrowd": 0, last_key: value})
    ids_of = {"images": image, "categories": classes}
    content = {key: [{"id": number + 1} for number in range(count)] for key, count in ids_of.items()}
    return COCO(content | {"annotations": annotations}, print_function=_quiet)


class _Evaluation(COCOeval_faster):
    def __init__(self, images: Sequence[Comparison], classes: int) -> None:
        truth = _coco(((t.boxes, t.labels, t.crowd.astype(int)) for t, _, _ in images), classes, "iscrowd")
        found = _coco((image.found for image in images), classes, "score")
        super().__init__(truth, found, "bbox", print_function=_quiet)
        self.images = images

    def computeIoU(self, image_id: int, category_id: int) -> Any:
        """The library's own knows horizontal boxes only."""
        truth, found, overlaps = self.images[image_id - 1]
        if not is_oriented(truth.boxes):
            return super().computeIoU(image_id, category_id)
        rows, columns = (
            {index: place for place, index in enumerate(np.flatnonzero(labels == category_id - 1).tolist())}
            for labels in (found.labels, truth.labels)
        )
        shares = np.zeros((len(rows), len(columns)))
        for detection, box, share in overlaps:
            if detection in rows and box in columns:
                shares[rows[detection], columns[box]] = share
        return shares if shares.size else []


def precisions(images: Sequence[Comparison], classes: int) -> np.ndarray:
    """By size (all, then each of `SIZES`), class, `IOUS` and `RECALLS`. NaN where there is no box."""
    evaluation = _Evaluation(images, classes)
    evaluation.params.maxDets = [max(1, *(len(image.found.labels) for image in images))]
    evaluation.params.areaRng = [[0, 1e10], *map(list, SIZES.values())]
    evaluation.params.areaRngLbl = ["all", *SIZES]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[..., 0].transpose(3, 2, 0, 1)
    return np.where(precision < 0, math.nan, precision)
