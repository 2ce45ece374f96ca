from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedet.commands._data_options import DataArgument, with_data_options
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
from fusedet.data.record import open_as_trained, warn_if_trained_on
from fusedet.evaluation import Scorer, plots, report, require_boxes
from fusedet.files import chosen_or_unused, claim, run_folder
from fusedet.prediction.inference import device_of
from fusedet.prediction.tiles import OVERLAP
from fusedet.stopwatch import phase
from fusedet.training.folder import SCORE_NAMES


@with_data_options
def command(
    run: RunArgument,
    data: DataArgument,
    split: Annotated[str, typer.Option(help="Where there is no val: test, else the frames the run held out.")] = "val",
    rules: Annotated[str, typer.Option(help="Whose rules: coco, dota or kaist.")] = "coco",
    conf: Conf = 0.001,
    nms_iou: NmsIou = None,
    max_detections: MaxDetections = 300,
    blank: Annotated[str | None, typer.Option(help="Set one sensor to zero: rgb, thermal or event.")] = None,
    shift: Annotated[int, typer.Option(help="Move RGB this many pixels right and down.")] = 0,
    tile: Tile = False,
    tile_overlap: TileOverlap = OVERLAP,
    stems: Annotated[str | None, typer.Option(help="Score only the stems that fit a pattern, such as '*N'.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder or a .json file. By default RUN/eval-SPLIT.")] = None,
    size: Size = None,
    batch: Images = 8,
    workers: Workers = None,
    device: Device = None,
    overwrite: Overwrite = False,
    *,
    data_options: dict[str, Any],
) -> None:
    """Score a model by COCO's rules: mAP, mAP50 and mAP75, per class too, as a table, JSON and PR curves."""

    model = load_for_inference(run, device, size, conf, nms_iou, max_detections)
    dataset = open_as_trained(run, data, split, model.config.camera | data_options)
    if stems is not None:
        example = dataset.stems[0]
        dataset = dataset.subset(stem for stem in dataset.stems if fnmatchcase(stem, stems))
        if not dataset.frames:
            raise ValueError(f"no stem fits {stems!r}; they look like {example!r}")
    warn_if_trained_on(run, dataset)
    require_boxes(dataset)
    shown_split = split if dataset.held_out else dataset.split
    settings = {
        "run": str(run.resolve()),
        "model": model.config.name,
        "data": str(data.resolve()),
        "split": shown_split,
        "held_out": dataset.held_out,
        "stems": stems,
        "conf": conf,
        "nms_iou": model.nms_iou,
        "max_detections": max_detections,
        "size": model.size,
        "blank": blank,
        "shift": shift or None,
        "tile_overlap": tile_overlap if tile else None,
        "data_options": asdict(dataset.options),
    }
    with chosen_or_unused(out, run_folder(run) / f"eval-{shown_split}") as out:
        if out.suffix.lower() == ".json":
            json_path, curves_path = out, out.with_suffix(".png")
        else:
            json_path, curves_path = (out / name for name in SCORE_NAMES)
        with claim([json_path, curves_path], overwrite):
            scorer = Scorer(dataset, device_of(model), batch, workers)
            scores = scorer(
                model,
                score_threshold=conf,
                max_detections=max_detections,
                rules=rules,
                blank=blank,
                shift=shift,
                tile=tile,
                tile_overlap=tile_overlap,
                progress=True,
            )
            report.print_table(scores, model.classes, settings)
            with phase("saving"):
                report.save_json(json_path, scores, settings)
                plots.save_pr_curves(curves_path, scores)
    print(f"saved {json_path} and {curves_path}")
