"""Scoring a detector on a data set."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.progress import track
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fusedet.boxes import COORDINATES, Boxes
from fusedet.console import Console
from fusedet.data.classes import class_key, index_by_key
from fusedet.data.dataset import PairedDataset
from fusedet.data.feeding import Feed, feed_in_groups, in_groups
from fusedet.data.images import probe_stack, probe_thermal
from fusedet.data.options import DataOptions
from fusedet.evaluation.coco import Scores, score
from fusedet.modalities import CHANNELS, MODALITIES
from fusedet.nets.detector import Detector
from fusedet.prediction.inference import MAX_DETECTIONS, detect, detecting, device_of
from fusedet.stopwatch import phase

SCORE_THRESHOLD = 0.001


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


def require_boxes(dataset: PairedDataset, remedy: str = "") -> None:
    if not any(len(frame.objects) for frame in dataset.frames):
        classes = ", ".join(dataset.classes)
        raise ValueError(f"{dataset.path}: the frames to score have no box of the classes {classes}{remedy}")


def _truth_rows(target: Boxes, crowds: np.ndarray) -> np.ndarray:
    rows = np.column_stack([target["boxes"].reshape(-1, COORDINATES), target["labels"]])
    return np.column_stack([np.concatenate([rows, crowds]), np.arange(len(rows) + len(crowds)) >= len(rows)])


def _detection_rows(detections: Boxes, data_labels: np.ndarray) -> np.ndarray:
    labels = data_labels[detections["labels"].numpy()]
    return np.column_stack([detections["boxes"], labels, detections["scores"]])[labels >= 0]


class Scorer:
    """Scores models on one data set, with workers that it keeps from call to call. See `evaluate`."""

    def __init__(self, dataset: Any, device: torch.device, batch_size: int = 8, workers: int | None = None) -> None:
        if not len(dataset):
            raise ValueError("the data set is empty")
        shared = dist.is_available() and dist.is_initialized()
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
        self.dataset, share = dataset, range(self.rank, len(dataset), self.world)
        self.feed: Any
        if type(dataset) is PairedDataset:  # a subclass may give other items
            require_boxes(dataset)
            by_size = sorted(share, key=lambda index: dataset.frames[index].size)
            sizes = {index: dataset.frames[index].size for index in by_size}
            self.feed, self.groups = feed_in_groups(dataset.planes, sizes, batch_size, device, workers)
        else:
            self.groups = in_groups(share, lambda _: 1, batch_size)
            # A loader without a generator of its own draws from the global one, and would change the training.
            self.feed = DataLoader(
                dataset,
                batch_sampler=self.groups,
                num_workers=workers or 0,
                collate_fn=list,
                generator=torch.Generator(),
            )

    def _samples(self) -> Iterator[tuple[list[int], Sequence[Tensor], Sequence[Boxes]]]:
        for item, group in zip(self.feed, self.groups):
            if isinstance(self.feed, Feed):
                with phase("stepping"):
                    images = item.images()
                yield group, images, [self.dataset.target(index) for index in group]
            else:
                yield group, [image for image, _ in item], [target for _, target in item]

    def _crowds(self, index: int) -> np.ndarray:
        return (
            self.dataset.frames[index].crowds
            if isinstance(self.dataset, PairedDataset)
            else np.zeros((0, COORDINATES + 1))
        )

    def __call__(
        self,
        model: nn.Module,
        *,
        score_threshold: float = SCORE_THRESHOLD,
        nms_iou: float | None = None,
        max_detections: int = MAX_DETECTIONS,
        blank: str | None = None,
        progress: bool = False,
    ) -> Scores:
        dataset, console = self.dataset, Console(stderr=True)
        data_labels = match_classes(getattr(model, "classes", dataset.classes), dataset.classes)
        present = getattr(dataset, "modalities", MODALITIES)
        if missing := [name for name in getattr(model, "modalities", ()) if name not in present]:
            raise ValueError(f"this model reads {missing[0]}, and the data has only {', '.join(present)}")
        if blank is not None and blank not in present:
            raise ValueError(f"can't blank {blank!r}; the data has {', '.join(present)}")
        hidden = not (progress and self.rank == 0 and console.is_terminal)
        samples = track(
            self._samples(), "evaluating", len(self.groups), console=console, transient=True, disable=hidden
        )
        results: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        with detecting(model, score_threshold=score_threshold, nms_iou=nms_iou, max_detections=max_detections):
            for group, images, targets in samples:
                if blank:
                    images = [image.clone() for image in images]
                    for image in images:
                        image[CHANNELS[blank] if len(image) > 1 else 0] = 0
                for index, target, found in zip(group, targets, detect(model, images)):
                    results[index] = _truth_rows(target, self._crowds(index)), _detection_rows(found, data_labels)
        with phase("scoring"):
            if self.world > 1:
                shares: list[Any] = [None] * self.world
                dist.all_gather_object(shares, results)
                results = {index: rows for share in shares for index, rows in share.items()}
            truths, detections_by_image = zip(*(results[index] for index in range(len(dataset))))
            return score(truths, detections_by_image, dataset.classes)


def _read_for(model: Detector, dataset: PairedDataset) -> PairedDataset:
    defaults, own = DataOptions(), dataset.options
    options = replace(own, **{k: v for k, v in model.config.camera.items() if getattr(own, k) == getattr(defaults, k)})
    for frame in dataset.frames if options != own else ():  # they were checked against other options
        if "thermal" in frame.modalities:
            (probe_stack if frame.thermal.lower().endswith(".npy") else probe_thermal)(frame.thermal, options)
    return replace(dataset, options=options)


def evaluate(
    model: nn.Module, dataset: Any, *, batch_size: int = 8, workers: int | None = None, **options: Any
) -> Scores:
    """mAP of `model` (not its DDP wrapper) on `dataset`, whose classes are matched to the model's by name.

    `options` are `score_threshold`, `nms_iou`, `max_detections`, `progress`, and `blank`, which zeroes one modality.
    Files are read with the model's camera options, where the data set has none of its own.
    The model's mode and thresholds and the random state are left as they were. Under torch.distributed every process
    must call this: each takes its share of the images, and all get the same scores.
    """
    if isinstance(model, Detector) and type(dataset) is PairedDataset:
        dataset = _read_for(model, dataset)
    return Scorer(dataset, device_of(model), batch_size, workers)(model, **options)
