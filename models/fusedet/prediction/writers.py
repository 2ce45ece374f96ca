"""The label files that prediction writes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchvision.ops import box_convert

from fusedet.boxes import Boxes
from fusedet.files import write_atomically
from fusedet.prediction.sources import Shot

FORMATS = ("coco", "yolo", "yolo-scores")


class CocoWriter:
    """One self-contained COCO file. Its `annotations` are also a COCO results list."""

    def __init__(self, out: Path, classes: Sequence[str]) -> None:
        self.paths = [out / "predictions.json"]
        self.categories = [{"id": label + 1, "name": name} for label, name in enumerate(classes)]
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []

    def add(self, shot: Shot, found: Boxes) -> None:
        image_id, (_, height, width) = len(self.images) + 1, shot.image.shape
        boxes = box_convert(found["boxes"].double().round(decimals=2), "xyxy", "xywh").round(decimals=2).tolist()
        for box, label, score in zip(boxes, found["labels"].tolist(), found["scores"].tolist()):
            ids = {"id": len(self.annotations) + 1, "image_id": image_id, "category_id": label + 1}
            area = round(box[2] * box[3], 2)
            self.annotations.append(ids | {"bbox": box, "score": round(score, 6), "area": area, "iscrowd": 0})
        self.images.append({"id": image_id, "file_name": shot.file_name, "width": width, "height": height})

    def close(self) -> None:
        if self.images:
            whole = [row for row in self.annotations if row["image_id"] <= len(self.images)]  # if `add` was interrupted
            content = {"images": self.images, "categories": self.categories, "annotations": whole}
            write_atomically(self.paths[0], json.dumps(content).encode())


class YoloWriter:
    """A text file an image, normalised by the image's own size, and `classes.txt`."""

    def __init__(self, out: Path, classes: Sequence[str], with_scores: bool) -> None:
        self.paths = [out / "labels", out / "classes.txt"]
        self.classes, self.with_scores = classes, with_scores

    def add(self, shot: Shot, found: Boxes) -> None:
        _, height, width = shot.image.shape
        boxes = box_convert(found["boxes"], "xyxy", "cxcywh") / found["boxes"].new_tensor([width, height] * 2)
        lines = []
        for box, label, score in zip(boxes.tolist(), found["labels"].tolist(), found["scores"].tolist()):
            numbers = [*box, score] if self.with_scores else box
            lines.append(f"{label} {' '.join(f'{number:.6f}' for number in numbers)}\n")
        self.paths[0].mkdir(exist_ok=True)
        write_atomically(self.paths[0] / f"{shot.stem}.txt", "".join(lines).encode(), durably=False)

    def close(self) -> None:
        write_atomically(self.paths[1], "".join(f"{name}\n" for name in self.classes).encode())


def label_writer(label_format: str, out: Path, classes: Sequence[str]) -> CocoWriter | YoloWriter:
    if label_format not in FORMATS:
        raise ValueError(f"unknown format {label_format!r}; choose from {', '.join(FORMATS)}")
    return CocoWriter(out, classes) if label_format == "coco" else YoloWriter(out, classes, label_format != "yolo")
