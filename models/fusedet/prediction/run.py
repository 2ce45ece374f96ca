"""Running a detector over a source, and writing what it finds."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import torch.nn.functional as F
from PIL import Image
from rich.progress import Progress
from torch import Tensor

from fusedet.boxes import Boxes
from fusedet.console import Console
from fusedet.devices import usable_cores
from fusedet.files import claim
from fusedet.nets.detector import Detector
from fusedet.prediction.drawing import heat_map_sheet, save_picture, side_by_side
from fusedet.prediction.heat_maps import fusion_heat_maps
from fusedet.prediction.inference import detect, detecting, device_of
from fusedet.prediction.signals import stopping_in_order
from fusedet.prediction.sources import Shot, Source
from fusedet.prediction.video import VideoWriter
from fusedet.prediction.writers import label_writer
from fusedet.stopwatch import phase


def _without_border(shot: Shot) -> Tensor:
    return F.pad(shot.image, [-shot.border] * 4) if shot.border else shot.image


def _detect(model: Detector, shots: Sequence[Shot]) -> list[Boxes]:
    """Detections in the pixels of the files, border and all."""
    results = detect(model, [_without_border(shot) for shot in shots])
    return [found | {"boxes": found["boxes"] + shot.border} for shot, found in zip(shots, results)]


def predict(
    model: Detector,
    source: Source,
    out: Path,
    *,
    label_format: str = "coco",
    pictures: bool = True,
    heat_maps: bool = False,
    overwrite: bool = False,
    batch: int = 8,
    workers: int | None = None,
) -> tuple[int, int]:
    """Write the detections, and return how many frames and detections there were.

    If a video breaks off or the process is told to stop, what was found until then is still written.
    """
    writer = label_writer(label_format, out, model.classes)
    folders = [out / name for name, wanted in (("pictures", pictures), ("heat_maps", heat_maps)) if wanted]
    videos = [out / "side_by_side.mp4"] if pictures and source.rate else []

    def draw(shot: Shot, found: Boxes) -> Image.Image:
        picture = side_by_side(shot.image, found, model.classes)
        save_picture(picture, out / "pictures" / f"{shot.stem}.jpg")
        return picture

    console, frames, detections = Console(stderr=True), 0, 0
    with claim([*writer.paths, *folders, *videos], overwrite), stopping_in_order() as shield, ExitStack() as stack:
        for folder in folders:
            folder.mkdir(exist_ok=True)
        stack.enter_context(detecting(model))
        stack.enter_context(closing(writer))
        video = stack.enter_context(closing(VideoWriter(videos[0], source.rate))) if videos and source.rate else None
        painters = stack.enter_context(ThreadPoolExecutor(min(batch, usable_cores())))
        progress = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        task = progress.add_task("predicting", total=source.length)
        stack.callback(shield)
        for shots in source.shots(device_of(model), batch, workers):
            results = _detect(model, shots)
            with phase("saving"):
                for shot, found in zip(shots, results):
                    writer.add(shot, found)
                    frames, detections = frames + 1, detections + len(found["labels"])
                for picture in painters.map(draw, shots, results) if pictures else ():
                    if video:
                        video.add(picture)
                for shot in shots if heat_maps else ():
                    image = _without_border(shot)
                    sheet = heat_map_sheet(image, fusion_heat_maps(model, image))
                    save_picture(sheet, out / "heat_maps" / f"{shot.stem}.jpg")
            progress.update(task, completed=frames)
    return frames, detections
