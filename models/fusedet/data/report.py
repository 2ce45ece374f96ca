"""What `fusedet inspect` shows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image
from rich.table import Column, Table
from rich.text import Text

from fusedet.console import Console
from fusedet.data.catalog import Catalog
from fusedet.data.dataset import PairedDataset
from fusedet.data.index import index_split
from fusedet.data.offset import estimate_offset
from fusedet.data.opening import sides, training_split, validation_split
from fusedet.data.overlap import overlap
from fusedet.data.problems import FAULT, Problem, by_kind, some_of
from fusedet.prediction.drawing import caption, sheet, side_by_side

_PLACES_SHOWN = 10
_ROW_LIMIT = (1280, 640)


def index_all(catalog: Catalog) -> tuple[list[PairedDataset], list[Problem]]:
    """Every split that can be read, and the problems of all."""
    datasets, problems = [], []
    _ = catalog.class_map  # a bad class list is the whole set's fault, not each split's
    for split in sorted(catalog.splits, key=lambda name: (name != "train", name != "val", name)):
        try:
            datasets.append(index_split(catalog, split))
            problems += datasets[-1].problems
        except (ValueError, OSError) as error:
            needed = split in (training_split(catalog), validation_split(catalog))
            problems.append(
                Problem(FAULT if needed else "splits that can't be read and training doesn't need", str(error))
            )
    return datasets, problems + _split_problems(catalog, datasets)


def _split_problems(catalog: Catalog, datasets: Sequence[PairedDataset]) -> list[Problem]:
    if training_split(catalog) not in catalog.splits:
        return [Problem("sets with no train split, which can be scored but not trained on", str(catalog.path))]
    scored = {dataset.split: dataset for dataset in datasets if dataset.split in ("val", "test")}
    train = next((dataset for dataset in datasets if dataset.split == training_split(catalog)), None)
    if not train:
        return []
    if not validation_split(catalog):
        train, scored["val"] = sides(catalog, train)
    return [problem for name, other in scored.items() for problem in overlap(train.frames, other.frames, name)]


def _validation(catalog: Catalog, datasets: Sequence[PairedDataset]) -> str:
    if name := validation_split(catalog):
        return f"the split {name}"
    held = sum(len(sides(catalog, dataset)[1]) for dataset in datasets if dataset.split == training_split(catalog))
    return f"no split for it, so training holds out {held} frames"


def _kind_of_boxes(datasets: Sequence[PairedDataset]) -> str:
    frames = [frame for dataset in datasets for frame in dataset.frames]
    turned, boxes = sum(frame.turned for frame in frames), sum(len(frame.objects) for frame in frames)
    kind = f"oriented ({turned:,} of {boxes:,} are turned); train with --boxes oriented" if turned else "horizontal"
    return kind + ("; in the thermal frames' pixels" if any(frame.misplaced for frame in frames) else "")


def check_offset(datasets: Sequence[PairedDataset]) -> list[Problem]:
    """Print the offset between the sensors, if there are two. A large one is a problem."""
    paired = [dataset for dataset in datasets if dataset and {"rgb", "thermal"} <= set(dataset.modalities)]
    if not paired:
        return []
    if (offset := estimate_offset(paired)) is None:
        print("sensor offset: unknown, since no one shift makes their edges agree")
        return []
    shift = f"x {round(offset.right, 1) + 0:+.1f}, y {round(offset.down, 1) + 0:+.1f} px from thermal to RGB"
    print(f"sensor offset: about {shift}")
    kind = "sets whose sensors are misaligned by a large offset; --align registers them"
    return [Problem(kind, f"{paired[0].path}: {shift}")] if offset.large else []


def print_summary(catalog: Catalog, datasets: Sequence[PairedDataset]) -> None:
    classes = catalog.class_map.classes
    sizes = Counter(frame.size for dataset in datasets for frame in dataset.frames)
    print(f"layout: {catalog.layout.name}, in {catalog.found.root}")
    if catalog.found.described_by:
        print(f"splits: from {catalog.found.described_by}")
    for dataset in datasets:
        files = catalog.splits[dataset.split]
        places = {**files.images, "labels": catalog.label_places(files)[1]}
        print(f"  {dataset.split}: " + "; ".join(f"{role} {some_of(list(map(str, p)))}" for role, p in places.items()))
    if sizes:
        print(f"modalities: {', '.join(next(filter(None, datasets)).modalities)}")
        print(f"sizes: {some_of([f'{w}x{h} ({count:,})' for (w, h), count in sizes.most_common()], 9)}")
        print(f"boxes: {_kind_of_boxes(datasets)}")
    print(f"validation: {_validation(catalog, datasets)}")

    columns = []
    for dataset in datasets:
        labels = np.concatenate([[], *(frame.objects[:, -1] for frame in dataset.frames)]).astype(int)
        empty = sum(not len(frame.objects) for frame in dataset.frames)
        columns.append([len(dataset), empty, len(labels), *np.bincount(labels, minlength=len(classes))])
    headers = (Column(Text(dataset.split), justify="right", overflow="fold") for dataset in datasets)
    table = Table(Column("", overflow="fold"), *headers)
    rows = ["pairs", "with no object", "boxes", *(f"  {label} {name}" for label, name in enumerate(classes))]
    for name, *counts in zip(rows, *columns):
        table.add_row(Text(name), *map(str, counts))
    Console().print(table)


def print_problems(problems: Sequence[Problem], every: bool) -> None:
    for kind, places in sorted(by_kind(problems).items(), key=lambda group: group[0] == FAULT):
        shown = len(places) if every or kind == FAULT else _PLACES_SHOWN
        print(f"{kind} ({len(places):,}):\n  " + some_of(places, shown, "\n  "))
    if not problems:
        print("no problems")


def sample_sheet(datasets: Sequence[PairedDataset], count: int) -> Image.Image:
    """Pairs spread evenly over the splits, those with objects if there are any."""
    places = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
    places = [(dataset, index) for dataset, index in places if len(dataset.frames[index].objects)] or places
    rows = []
    for position in np.linspace(0, len(places) - 1, min(count, len(places))).round().astype(int):
        dataset, index = places[position]
        row = side_by_side(*dataset[index], dataset.classes)
        row.thumbnail(_ROW_LIMIT)
        rows.append(caption(row, f"{dataset.split}/{dataset.frames[index].stem}"))
    return sheet(rows)
