"""The label files that prediction writes."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from fusedet.boxes import Boxes, Size, areas, as_kind, corners_of, cropped, enclosing, rows_of, scaled
from fusedet.files import write_atomically
from fusedet.nets.detector import Detector
from fusedet.prediction.shots import Shot

FORMATS = ("coco", "yolo", "yolo-scores", "dota")
_COLUMNS = ("labels", "scores")


class CocoWriter:
    """One self-contained COCO file. Its `annotations` are also a COCO results list."""

    def __init__(self, out: Path, model: Detector) -> None:
        self.paths, self.modalities = [out / "predictions.json"], model.modalities
        self.categories = [{"id": label + 1, "name": name} for label, name in enumerate(model.classes)]
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []

    def add(self, shot: Shot, found: Boxes) -> None:
        image_id, (height, width) = len(self.images) + 1, shot.scene.size
        rows = rows_of(found).double().round(decimals=2)
        boxes = box_convert(enclosing(rows), "xyxy", "xywh").round(decimals=2)
        columns = boxes, corners_of(rows), areas(rows).round(decimals=2), *(found[key] for key in _COLUMNS)
        for box, corners, area, label, score in zip(*(column.tolist() for column in columns)):
            ids = {"id": len(self.annotations) + 1, "image_id": image_id, "category_id": label + 1}
            shape = {"bbox": box, "corners": corners} if "corners" in found else {"bbox": box}
            self.annotations.append(ids | shape | {"score": round(score, 6), "area": area, "iscrowd": 0})
        image = {"id": image_id, "file_name": shot.file_name, "width": width, "height": height}
        self.images.append(image | {"missing": missing} if (missing := shot.lacks(self.modalities)) else image)

    def close(self) -> None:
        if self.images:
            whole = [row for row in self.annotations if row["image_id"] <= len(self.images)]  # if `add` was interrupted
            content = {"images": self.images, "categories": self.categories, "annotations": whole}
            write_atomically(self.paths[0], json.dumps(content).encode())


class TextWriter:
    """A text file an image, and `classes.txt`."""

    def __init__(self, out: Path, classes: Sequence[str], label_format: str) -> None:
        self.paths = [out / "labels", out / "classes.txt"]
        self.classes, self.label_format = classes, label_format

    def add(self, shot: Shot, found: Boxes) -> None:
        lines = self._dota(found) if self.label_format == "dota" else self._yolo(found, shot.scene.size)
        self.paths[0].mkdir(exist_ok=True)
        write_atomically(self.paths[0] / f"{shot.stem}.txt", "".join(lines).encode(), durably=False)

    def _yolo(self, found: Boxes, size: Size) -> Iterator[str]:
        """Normalised by the image's own size: a centre and two sides, or four corners."""
        if "corners" in found:  # YOLO's readers expect them about within the frame
            frame = np.tile((0, 0, *size[::-1]), (len(found["labels"]), 1))
            rows = torch.from_numpy(cropped(rows_of(found).double().numpy(), frame)[0])
        else:
            rows = box_convert(found["boxes"], "xyxy", "cxcywh")
        for box, label, score in zip(scaled(rows, size, (1, 1)).tolist(), *(found[k].tolist() for k in _COLUMNS)):
            numbers = [*box, score] if self.label_format == "yolo-scores" else box
            yield f"{label} {' '.join(f'{number:.6f}' for number in numbers)}\n"

    def _dota(self, found: Boxes) -> Iterator[str]:
        for box, label in zip(as_kind(rows_of(found), "oriented").tolist(), found["labels"].tolist()):
            name = "_".join(self.classes[label].split())  # spaces part the columns
            yield f"{' '.join(f'{number:.2f}' for number in box)} {name} 0\n"

    def close(self) -> None:
        write_atomically(self.paths[1], "".join(f"{name}\n" for name in self.classes).encode())


def label_writer(label_format: str, out: Path, model: Detector) -> CocoWriter | TextWriter:
    if label_format not in FORMATS:
        raise ValueError(f"unknown format {label_format!r}; choose from {', '.join(FORMATS)}")
    return CocoWriter(out, model) if label_format == "coco" else TextWriter(out, model.classes, label_format)
