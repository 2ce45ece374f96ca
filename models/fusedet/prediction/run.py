"""Running a detector over a source, and writing what it finds."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from rich.progress import track
from torchvision.ops import box_convert

from fusedet.boxes import Boxes
from fusedet.console import Console
from fusedet.files import claim, write_atomically
from fusedet.nets.detector import Detector
from fusedet.prediction.drawing import heat_map_sheet, side_by_side
from fusedet.prediction.heat_maps import fusion_heat_maps
from fusedet.prediction.inference import detect, detecting
from fusedet.prediction.sources import Shot, Source
from fusedet.prediction.video import VideoWriter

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
        self.images.append({"id": image_id, "file_name": shot.file_name, "width": width, "height": height})
        boxes = box_convert(found["boxes"].double().round(decimals=2), "xyxy", "xywh").round(decimals=2).tolist()
        for box, label, score in zip(boxes, found["labels"].tolist(), found["scores"].tolist()):
            ids = {"id": len(self.annotations) + 1, "image_id": image_id, "category_id": label + 1}
            area = round(box[2] * box[3], 2)
            self.annotations.append(ids | {"bbox": box, "score": round(score, 6), "area": area, "iscrowd": 0})

    def close(self) -> None:
        if self.images:
            content = {"images": self.images, "categories": self.categories, "annotations": self.annotations}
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
        (self.paths[0] / f"{shot.stem}.txt").write_text("".join(lines))

    def close(self) -> None:
        write_atomically(self.paths[1], "".join(f"{name}\n" for name in self.classes).encode())


def _detect(model: Detector, shot: Shot, heat_map_path: Path | None) -> Boxes:
    """Detections in the pixels of the file, border and all."""
    image = F.pad(shot.image, [-shot.border] * 4)
    if heat_map_path:
        heat_map_sheet(image, fusion_heat_maps(model, image)).save(heat_map_path, quality=90)
    [found] = detect(model, [image])
    return found | {"boxes": found["boxes"] + shot.border}


def predict(
    model: Detector,
    source: Source,
    out: Path,
    *,
    label_format: str = "coco",
    pictures: bool = True,
    heat_maps: bool = False,
    overwrite: bool = False,
) -> tuple[int, int]:
    """Write the detections, and return how many frames and detections there were.

    If a video breaks off or the user interrupts, what was found until then is still written.
    """
    if label_format not in FORMATS:
        raise ValueError(f"unknown format {label_format!r}; choose from {', '.join(FORMATS)}")
    coco = label_format == "coco"
    writer = CocoWriter(out, model.classes) if coco else YoloWriter(out, model.classes, label_format == "yolo-scores")
    folders = [out / name for name, wanted in (("pictures", pictures), ("heat_maps", heat_maps)) if wanted]
    videos = [out / "side_by_side.mp4"] if pictures and source.rate else []
    claim([*writer.paths, *folders, *videos], overwrite)
    for folder in folders:
        folder.mkdir(exist_ok=True)

    console, frames, detections = Console(stderr=True), 0, 0
    with ExitStack() as stack:
        stack.enter_context(detecting(model))
        stack.enter_context(closing(writer))
        video = stack.enter_context(closing(VideoWriter(videos[0], source.rate))) if videos and source.rate else None
        quiet = not console.is_terminal
        for shot in track(source.shots, "predicting", source.length, console=console, transient=True, disable=quiet):
            found = _detect(model, shot, out / "heat_maps" / f"{shot.stem}.jpg" if heat_maps else None)
            writer.add(shot, found)
            frames, detections = frames + 1, detections + len(found["labels"])
            if pictures:
                picture = side_by_side(shot.image, found, model.classes)
                picture.save(out / "pictures" / f"{shot.stem}.jpg", quality=90)
                if video:
                    video.add(picture)
    return frames, detections
