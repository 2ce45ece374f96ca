"""Scoring a detector on a data set."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.progress import Progress
from torch import nn
from torch.utils.data import DataLoader

from fusedet.boxes import Boxes, rows_of
from fusedet.console import Console
from fusedet.data.classes import class_key, index_by_key
from fusedet.data.dataset import PairedDataset
from fusedet.data.feeding import Feed, feed_in_groups, in_groups
from fusedet.data.images import probe_stack, probe_thermal
from fusedet.data.opening import reopened
from fusedet.data.options import DataOptions
from fusedet.evaluation.labels import as_labelled, truth_of
from fusedet.evaluation.matching import Comparison, Found
from fusedet.evaluation.scores import Scores, check_rules, score
from fusedet.modalities import MODALITIES
from fusedet.nets.detector import Detector
from fusedet.nets.folding import folded
from fusedet.prediction.inference import MAX_DETECTIONS, detect_in, detecting, device_of
from fusedet.prediction.scenes import Scene, require_sensors
from fusedet.prediction.tiles import OVERLAP, Tiling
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


def _found(detections: Boxes, data_labels: np.ndarray) -> Found:
    labels = data_labels[detections["labels"].numpy()]
    return Found.of(rows_of(detections).numpy(), labels, detections["scores"].numpy())


class Scorer:
    """Scores models on one data set, with workers that it keeps from call to call. See `evaluate`."""

    def __init__(self, dataset: Any, device: torch.device, batch_size: int = 8, workers: int | None = None) -> None:
        if not len(dataset):
            raise ValueError("the data set is empty")
        shared = dist.is_available() and dist.is_initialized()
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
        self.dataset, self.batch_size, share = dataset, batch_size, range(self.rank, len(dataset), self.world)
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

    def _samples(self, tiled: bool) -> Iterator[list[tuple[int, Scene, Boxes]]]:
        dataset = self.dataset
        if not isinstance(self.feed, Feed):
            for items, group in zip(self.feed, self.groups):
                yield [(index, Scene.of_image(image), target) for index, (image, target) in zip(group, items)]
        elif tiled:
            for index in itertools.chain(*self.groups):
                yield [(index, Scene.of_planes(dataset.planes(index)), dataset.target(index))]
        else:
            for frames, group in zip(self.feed, self.groups):
                with phase("stepping"):
                    images = frames.images()
                yield [(index, Scene.of_image(image), dataset.target(index)) for index, image in zip(group, images)]

    def __call__(
        self,
        model: nn.Module,
        *,
        score_threshold: float = SCORE_THRESHOLD,
        nms_iou: float | None = None,
        max_detections: int = MAX_DETECTIONS,
        rules: str = "coco",
        blank: str | None = None,
        shift: int = 0,
        tile: bool = False,
        tile_overlap: float = OVERLAP,
        progress: bool = False,
    ) -> Scores:
        dataset, console = self.dataset, Console(stderr=True)
        data_labels = match_classes(getattr(model, "classes", dataset.classes), dataset.classes)
        check_rules(rules, dataset.classes)
        present = getattr(dataset, "modalities", MODALITIES)
        require_sensors(getattr(model, "modalities", ()), present, "the data")
        for verb, sensor in (("blank", blank), ("shift", "rgb" if shift else None)):
            if sensor is not None and sensor not in present:
                raise ValueError(f"can't {verb} {sensor!r}; the data has {', '.join(present)}")
        if shift != int(shift):
            raise ValueError(f"shift must be a whole number of pixels, got {shift}")
        tiling = Tiling.of(model, tile_overlap, self.batch_size) if tile else None
        model = folded(model) if isinstance(model, Detector) else model
        results: dict[int, Comparison] = {}
        bar = Progress(
            console=console, transient=True, disable=not (progress and not self.rank and console.is_terminal)
        )
        with bar, detecting(model, score_threshold=score_threshold, nms_iou=nms_iou, max_detections=max_detections):
            task = bar.add_task("evaluating", total=sum(map(len, self.groups)))
            for samples in self._samples(tile):
                scenes = [scene.shifted(int(shift)).feeding((), present, blank) for _, scene, _ in samples]
                for (index, _, target), found in zip(samples, detect_in(model, scenes, tiling)):
                    with phase("scoring"):
                        truth = truth_of(target, dataset.frames[index] if isinstance(dataset, PairedDataset) else None)
                        results[index] = Comparison.of(truth, _found(found, data_labels))
                bar.advance(task, len(samples))
                del samples, scenes  # or a large frame would stay while the next is decoded
        with phase("scoring"):
            if self.world > 1:
                shares: list[Any] = [None] * self.world
                dist.all_gather_object(shares, results)
                results = {index: image for share in shares for index, image in share.items()}
            images = [results[index] for index in range(len(dataset))]
            return score(images, dataset.classes, rules, getattr(dataset, "stems", ()))


def _read_for(model: Detector, dataset: PairedDataset) -> PairedDataset:
    defaults, own = DataOptions(), dataset.options
    trained: dict[str, Any] = model.config.camera | {"boxes": model.config.boxes}
    unset = [name for name in trained if name not in dataset.chosen and getattr(own, name) == getattr(defaults, name)]
    changes = {name: trained[name] for name in unset}
    options = replace(own, **changes)
    if (options.align, options.boxes) != (own.align, own.boxes):  # these move the boxes
        dataset = reopened(dataset, **changes)
        return as_labelled(dataset) if "boxes" in changes else dataset
    for frame in dataset.frames if options != own else ():  # they were checked against other options
        if "thermal" in frame.modalities:
            (probe_stack if frame.thermal.lower().endswith(".npy") else probe_thermal)(frame.thermal, options)
    return replace(dataset, options=options)


def evaluate(
    model: nn.Module, dataset: Any, *, batch_size: int = 8, workers: int | None = None, **options: Any
) -> Scores:
    """mAP of `model` (not its DDP wrapper) on `dataset`, whose classes are matched to the model's by name.

    `options` are `score_threshold`, `nms_iou`, `max_detections`, `progress`, and those that `fusedet eval` has
    as flags: `rules`, `blank`, `shift`, `tile` and `tile_overlap`.
    Files are read with the model's camera options and kind of boxes, where the data set has none of its own.
    The model's mode and thresholds and the random state are left as they were. Under torch.distributed every process
    must call this: each takes its share of the images, and all get the same scores.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model comes first, such as fusedet.load_model(RUN); got {type(model).__name__}")
    if not hasattr(dataset, "classes"):
        raise TypeError(
            "the data set must have its class names as `classes`, like fusedet.open_dataset(PATH, 'val') and its "
            f"subset(stems); got {type(dataset).__name__}"
        )
    if isinstance(model, Detector) and type(dataset) is PairedDataset:
        dataset = _read_for(model, dataset)
    return Scorer(dataset, device_of(model), batch_size, workers)(model, **options)
