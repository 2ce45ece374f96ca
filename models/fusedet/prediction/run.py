"""Running a detector over a source, and writing what it finds."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from PIL import Image
from rich.progress import Progress

from fusedet.boxes import Boxes
from fusedet.console import Console
from fusedet.devices import usable_cores
from fusedet.files import claim
from fusedet.nets.detector import Detector
from fusedet.nets.folding import folded
from fusedet.prediction.drawing import heat_map_sheet, save_picture
from fusedet.prediction.heat_maps import fusion_heat_maps
from fusedet.prediction.inference import detecting, device_of
from fusedet.prediction.shots import Reading, Shot, Source, detect_in_shots
from fusedet.prediction.signals import stopping_in_order
from fusedet.prediction.tiles import Tiling
from fusedet.prediction.video import VideoWriter
from fusedet.prediction.writers import label_writer
from fusedet.stopwatch import phase


def predict(
    model: Detector,
    source: Source,
    out: Path,
    *,
    label_format: str = "coco",
    pictures: bool = True,
    heat_maps: bool = False,
    blank: str | None = None,
    tiling: Tiling | None = None,
    overwrite: bool = False,
    batch: int = 8,
    workers: int | None = None,
) -> tuple[int, int]:
    """Write the detections, and return how many frames and detections there were.

    If a video breaks off or the process is told to stop, what was found until then is still written.
    """
    if heat_maps and tiling:
        raise ValueError("heat maps are of whole frames, so --heat-maps doesn't go with --tile")
    model, writer = folded(model), label_writer(label_format, out, model)
    folders = [out / name for name, wanted in (("pictures", pictures), ("heat_maps", heat_maps)) if wanted]
    videos = [out / "side_by_side.mp4"] if pictures and source.rate else []

    def draw(shot: Shot, found: Boxes) -> Image.Image:
        picture = shot.picture(found, model.classes, tiled=tiling is not None)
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
        for shots in source.shots(Reading(device_of(model), batch, workers, tiling is not None)):
            shots = [shot.fed_to(model.modalities, blank) for shot in shots]
            results = detect_in_shots(model, shots, tiling)
            with phase("saving"):
                for shot, found in zip(shots, results):
                    writer.add(shot, found)
                    frames, detections = frames + 1, detections + len(found["labels"])
                for picture in painters.map(draw, shots, results) if pictures else ():
                    if video:
                        video.add(picture)
                for shot in shots if heat_maps else ():
                    image = shot.scene.within(shot.border).image()
                    sheet = heat_map_sheet(image, fusion_heat_maps(model, image))
                    save_picture(sheet, out / "heat_maps" / f"{shot.stem}.jpg")
            progress.update(task, completed=frames)
            del shots, shot  # or a large frame would stay while the next is decoded
    return frames, detections
