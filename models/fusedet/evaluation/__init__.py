"""Scoring a detector by COCO's rules."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from faster_coco_eval import COCO, COCOeval_faster
from rich.progress import track
from torch import nn
from torch.utils.data import DataLoader

from fusedet.console import Console
from fusedet.data.classes import class_key, index_by_key
from fusedet.data.dataset import PairedDataset
from fusedet.modalities import CHANNELS
from fusedet.prediction.inference import MAX_DETECTIONS, detect, detecting

SCORE_THRESHOLD = 0.001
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


def match_classes(model_classes: Sequence[str], data_classes: Sequence[str]) -> np.ndarray:
    """For each of the model's classes, the data's label of the same name, or -1."""
    labels = index_by_key(data_classes, "the data set")
    matched = np.array([labels.get(class_key(name), -1) for name in model_classes])
    if (matched < 0).all():
        raise ValueError(
            f"the model's classes ({', '.join(model_classes)}) and the data's ({', '.join(data_classes)}) "
            "have no name in common"
        )
    return matched


def _truth_rows(dataset: Any, index: int, target: dict[str, torch.Tensor]) -> np.ndarray:
    rows = np.column_stack([target["boxes"].reshape(-1, 4), target["labels"], np.zeros(len(target["labels"]))])
    if not isinstance(dataset, PairedDataset):
        return rows
    crowds = dataset.frames[index].crowds
    return np.concatenate([rows, np.column_stack([crowds, np.ones(len(crowds))])])


def _detection_rows(detections: dict[str, torch.Tensor], data_labels: np.ndarray) -> np.ndarray:
    labels = data_labels[detections["labels"].numpy()]
    return np.column_stack([detections["boxes"], labels, detections["scores"]])[labels >= 0]


def evaluate(
    model: nn.Module,
    dataset: Any,
    *,
    batch_size: int = 8,
    workers: int = 0,
    score_threshold: float = SCORE_THRESHOLD,
    nms_iou: float | None = None,
    max_detections: int = MAX_DETECTIONS,
    blank: str | None = None,
    progress: bool = False,
) -> Scores:
    """mAP of `model` (not its DDP wrapper) on `dataset`, whose classes are matched to the model's by name.

    `blank` zeroes one modality. The model's mode and thresholds and the random state are left as they were. Under
    torch.distributed every process must call this: each takes its share of the images, and all get the same scores.
    """
    data_labels = match_classes(getattr(model, "classes", dataset.classes), dataset.classes)
    if blank is not None and blank not in dataset.modalities:
        raise ValueError(f"can't blank {blank!r}; the data has {', '.join(dataset.modalities)}")
    if not len(dataset):
        raise ValueError("the data set is empty")
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    indices = range(rank, len(dataset), world)
    # A loader without a generator of its own draws from the global one, and would change the course of training.
    loader = DataLoader(
        dataset, batch_size, sampler=indices, num_workers=workers, collate_fn=list, generator=torch.Generator()
    )
    console = Console(stderr=True)
    shown = progress and rank == 0 and console.is_terminal
    batches: Iterable[Any] = track(loader, "evaluating", console=console, transient=True) if shown else loader
    results: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    with detecting(model, score_threshold=score_threshold, nms_iou=nms_iou, max_detections=max_detections):
        for batch in batches:
            images = [image for image, _ in batch]
            if blank:
                images = [image.clone() for image in images]
                for image in images:
                    image[CHANNELS[blank]] = 0
            for (_, target), detections in zip(batch, detect(model, images)):
                index = indices[len(results)]
                results[index] = _truth_rows(dataset, index, target), _detection_rows(detections, data_labels)
    if world > 1:
        shares: list[Any] = [None] * world
        dist.all_gather_object(shares, results)
        results = {index: rows for share in shares for index, rows in share.items()}
    truths, detections_by_image = zip(*(results[index] for index in range(len(dataset))))
    return score(truths, detections_by_image, dataset.classes)
