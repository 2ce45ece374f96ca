"""The labelled boxes that detections are scored against, from a data set or from a COCO file alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusedet.boxes import Boxes, as_kind, enclosing, is_turned, rows_of
from fusedet.data.catalog import Catalog
from fusedet.data.classes import ClassMap, select
from fusedet.data.coco import CocoFile
from fusedet.data.dataset import Frame, PairedDataset
from fusedet.data.find.layouts import KAIST
from fusedet.data.labels import Box
from fusedet.data.opening import lacks_angles
from fusedet.data.problems import log
from fusedet.evaluation.matching import Truth, kind_of


class LabelledImage(NamedTuple):
    truth: Truth
    size: tuple[float, float] | None
    """Width and height, if known."""
    border: int = 0
    """What was cropped from each side of the file."""


class Labels(NamedTuple):
    path: Path
    classes: list[str]
    images: dict[str, LabelledImage]
    """By stem."""
    image_ids: dict[Any, str]
    category_ids: dict[Any, str]
    """The stems and the names that a COCO file gives ids to. Other labels have none."""


def _enclosed(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([enclosing(rows[:, :-1]), rows[:, -1]])


def as_labelled(dataset: PairedDataset) -> PairedDataset:
    """For a set opened as oriented only to suit the detections: a horizontal label encloses a turned object."""
    if not lacks_angles(dataset):
        return dataset
    log.warning("%s has horizontal boxes only, so the boxes that enclose the detections are scored", dataset.path)
    frames = [replace(f, objects=_enclosed(f.objects), crowds=_enclosed(f.crowds)) for f in dataset.frames]
    return replace(dataset, frames=frames, options=replace(dataset.options, boxes="horizontal"))


def truth_of(target: Boxes, frame: Frame | None = None) -> Truth:
    """A target, with what its frame knows besides."""
    boxes, labels = rows_of(target).numpy(), target["labels"].numpy()
    if frame is None:
        return Truth.of(boxes, labels)
    count, crowds = len(labels), frame.crowds
    # A subclass of the data set may give other targets.
    flags = {"difficult": frame.difficult, "occlusion": frame.occlusion} if count == len(frame.difficult) else {}
    return Truth.of(
        np.concatenate([boxes, as_kind(crowds[:, :-1], kind_of(boxes))]),
        np.concatenate([labels, crowds[:, -1]]),
        crowd=np.arange(count + len(crowds)) >= count,
        **{name: np.pad(values, (0, len(crowds))) for name, values in flags.items()},
    )


def rows_from(boxes: Sequence[Box], kind: str) -> np.ndarray:
    rows = as_kind(np.array([box.bounds for box in boxes], float).reshape(-1, 4), kind)
    for row, box in zip(rows, boxes if kind == "oriented" else ()):
        row[:] = box.corners or row
    return rows


def _truth_of_boxes(boxes: Sequence[Box], class_map: ClassMap, kind: str) -> Truth:
    kept, labels = [], []
    for box in boxes:
        if (label := class_map.index_of(box.name)) is None:
            label, box = class_map.region_of(box.name), box._replace(crowd=True)
        if label is not None:
            kept.append(box)
            labels.append(label)
    types = {"crowd": bool, "difficult": bool, "occlusion": int}
    flags: dict[str, np.ndarray] = {
        name: np.array([getattr(box, name) for box in kept], dtype) for name, dtype in types.items()
    }
    return Truth.of(rows_from(kept, kind), np.array(labels), **flags)


def labels_of_set(dataset: PairedDataset) -> Labels:
    images = {
        frame.stem: LabelledImage(truth_of(dataset.target(index), frame), frame.size, frame.borders[0])
        for index, frame in enumerate(dataset.frames)
    }
    catalog = Catalog(dataset.path, dataset.options)
    entries, places = catalog.entries(dataset.split)[0], catalog.label_places(catalog.splits[dataset.split])[1]
    if len(places) > 1 or not places[0].is_file():
        return Labels(dataset.path, dataset.classes, images, {}, {})
    file, stems = CocoFile(places[0]), {entry.label_stem: entry.stem for entry in entries}
    ids = {number: stems.get(stem, stem) for number, stem in file.stems.items()}
    return Labels(dataset.path, dataset.classes, images, ids, file.names)


def labels_of_file(path: Path, chosen: Sequence[str] | None, kind: str) -> Labels:
    """Oriented only if `kind` says so and the file has a turned box."""
    file = CocoFile(path)
    classes = list(chosen or KAIST.classes) if file.kaist else select(chosen, list(file.names.values()), path)
    class_map = ClassMap(classes, {}, str(path), regions=KAIST.regions if file.kaist else {})
    boxes = {stem: file.read(stem) for stem in file.annotations}
    if kind == "oriented" and not any(is_turned(rows_from(own, kind)).any() for own in boxes.values()):
        kind = "horizontal"
    images = {
        stem: LabelledImage(_truth_of_boxes(own, class_map, kind), file.size(stem)) for stem, own in boxes.items()
    }
    return Labels(path, classes, images, file.stems, file.names)
