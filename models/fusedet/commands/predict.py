from pathlib import Path
from typing import Annotated, Any

import typer

from fusedet.commands._data_options import with_data_options
from fusedet.commands._model_options import (
    Conf,
    Device,
    Images,
    MaxDetections,
    NmsIou,
    Overwrite,
    RunArgument,
    Size,
    Workers,
    load_for_inference,
)
from fusedet.commands._tile_options import Tile, TileOverlap
from fusedet.files import chosen_or_unused
from fusedet.prediction.run import predict
from fusedet.prediction.sources import open_source
from fusedet.prediction.tiles import OVERLAP, Tiling


@with_data_options
def command(
    run: RunArgument,
    source: Annotated[Path, typer.Argument(help="An RGB image, folder or video; .npy frames; or a data set.")],
    thermal: Annotated[Path | None, typer.Argument(help="The thermal image, folder or video.")] = None,
    out: Annotated[Path | None, typer.Option(help="The folder to write to. By default ./predictions.")] = None,
    label_format: Annotated[str, typer.Option("--format", help="coco, yolo, yolo-scores or dota.")] = "coco",
    conf: Conf = 0.25,
    nms_iou: NmsIou = None,
    max_detections: MaxDetections = 300,
    pictures: Annotated[bool, typer.Option(help="Draw the boxes on the sensors' frames, side by side.")] = True,
    heat_maps: Annotated[bool, typer.Option("--heat-maps", help="Also show what the detections rest on.")] = False,
    blank: Annotated[str | None, typer.Option(help="Do without a sensor: rgb, thermal or event.")] = None,
    unpaired: Annotated[bool, typer.Option("--unpaired", help="Predict on the images that have no twin too.")] = False,
    tile: Tile = False,
    tile_overlap: TileOverlap = OVERLAP,
    split: Annotated[str, typer.Option(help="The split, where the source is a data set.")] = "val",
    size: Size = None,
    batch: Images = 8,
    workers: Workers = None,
    device: Device = None,
    overwrite: Overwrite = False,
    *,
    data_options: dict[str, Any],
) -> None:
    """Detect objects in a pair of images, two folders, .npy frames, two videos or a data set's split."""

    model = load_for_inference(run, device, size, conf, nms_iou, max_detections)
    tiling, given = Tiling.of(model, tile_overlap, batch) if tile else None, model.config.camera | data_options
    frames = open_source(run, source, thermal, model.modalities, split, given, blank=blank, unpaired=unpaired)
    options: dict[str, Any] = {"label_format": label_format, "pictures": pictures, "heat_maps": heat_maps}
    options |= {"blank": blank, "tiling": tiling}
    with chosen_or_unused(out, Path("predictions")) as out:
        count, detections = predict(model, frames, out, overwrite=overwrite, batch=batch, workers=workers, **options)
    print(f"{detections} detections scoring over {conf:g} in {count} frames; saved in {out}")
