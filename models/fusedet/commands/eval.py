from collections.abc import Callable, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from fusedet.commands._data_options import with_data_options
from fusedet.commands._model_options import Device, Images, NmsIou, Overwrite, Size, Workers, load_for_inference
from fusedet.commands._tile_options import Tile, TileOverlap
from fusedet.data.catalog import Catalog
from fusedet.data.dataset import PairedDataset
from fusedet.data.opening import open_split
from fusedet.data.options import DataOptions
from fusedet.data.record import open_as_trained, warn_if_resized, warn_if_trained_on
from fusedet.evaluation import SCORE_THRESHOLD, Scorer, plots, report, require_boxes
from fusedet.evaluation.labels import as_labelled, labels_of_file, labels_of_set
from fusedet.evaluation.matching import kind_of
from fusedet.evaluation.results import RESULT_ENDINGS, read_results
from fusedet.evaluation.rivals import score_results
from fusedet.evaluation.scores import Scores
from fusedet.files import chosen_or_unused, claim, run_folder
from fusedet.prediction.inference import MAX_DETECTIONS, device_of
from fusedet.prediction.tiles import OVERLAP
from fusedet.stopwatch import phase

_of_model = partial(typer.Option, rich_help_panel="A model")
_of_file = partial(typer.Option, rich_help_panel="A file of detections")


class _Job(NamedTuple):
    run: Callable[[], tuple[Scores, Sequence[str]]]
    """Gives the scores, and the classes that the detector knows."""
    settings: dict[str, Any]
    out: Path


def _fitting(stems: Sequence[str], pattern: str | None) -> list[str]:
    if not (chosen := [stem for stem in stems if pattern is None or fnmatchcase(stem, pattern)]):
        raise ValueError(
            f"no stem fits {pattern!r}; they look like {stems[0]!r}" if stems else "the labels are of no image"
        )
    return chosen


def _settings_of(dataset: PairedDataset, split: str) -> dict[str, Any]:
    split = split if dataset.held_out else dataset.split
    return {"split": split, "held_out": dataset.held_out, "data_options": asdict(dataset.options)}


def _refuse_given(flags: dict[str, Any], names: Sequence[str], reason: str) -> None:
    if given := [name for name in names if flags[name] is not None and flags[name] is not False]:
        raise ValueError(f"--{given[0].replace('_', '-')} {reason}")


def _model_job(run: Path, data: Path, flags: dict[str, Any]) -> _Job:
    _refuse_given(flags, ("image_ids", "first_category"), "is for a file of detections")
    if data.suffix.lower() == ".json":
        raise ValueError(f"{data} has labels only, and a model needs the images: give the data set's folder")
    conf, most = SCORE_THRESHOLD if flags["conf"] is None else flags["conf"], flags["max_detections"] or MAX_DETECTIONS
    model = load_for_inference(run, flags["device"], flags["size"], conf, flags["nms_iou"], most)
    given = model.config.camera | {"boxes": model.config.boxes} | flags["data_options"]
    dataset = open_as_trained(run, data, flags["split"], given)
    dataset = dataset if "boxes" in flags["data_options"] else as_labelled(dataset)
    dataset = dataset.subset(_fitting(dataset.stems, flags["stems"]))
    warn_if_trained_on(run, dataset)
    for size in {frame.size for frame in dataset.frames if not frame.sensor}:
        warn_if_resized(run, dataset.options, size)
    require_boxes(dataset)
    options = {name: flags[name] for name in ("rules", "blank", "tile", "tile_overlap")}
    options["shift"] = flags["shift"] or 0
    settings = {"run": str(run.resolve()), "model": model.config.name, **_settings_of(dataset, flags["split"])}
    settings |= {"conf": conf, "nms_iou": model.nms_iou, "max_detections": most, "size": model.size}
    settings |= {"blank": flags["blank"], "shift": flags["shift"]}
    settings |= {"tile_overlap": flags["tile_overlap"] if flags["tile"] else None}

    def scored() -> tuple[Scores, Sequence[str]]:
        scorer = Scorer(dataset, device_of(model), flags["batch"], flags["workers"])
        return scorer(model, score_threshold=conf, max_detections=most, progress=True, **options), model.classes

    return _Job(scored, settings, run_folder(run) / f"eval-{settings['split']}")


def _file_job(path: Path, data: Path, flags: dict[str, Any]) -> _Job:
    _refuse_given(flags, ("nms_iou", "size", "blank", "shift", "tile"), f"needs a model, and {path} has detections")
    results = read_results(path)
    given = {"boxes": kind_of(results.boxes)} | flags["data_options"]
    options = {name: flags[name] for name in ("conf", "max_detections", "image_ids", "first_category")}
    settings = {"detections": str(path.resolve()), **options}
    if data.suffix.lower() == ".json":
        _refuse_given(
            given, sorted(given.keys() - {"boxes", "classes"}), f"needs a data set, and {data} has labels only"
        )
        labels = labels_of_file(data, given.get("classes"), DataOptions(**given).boxes)
    else:
        dataset = open_split(Catalog(data, DataOptions(**given)), flags["split"])
        dataset = dataset if "boxes" in flags["data_options"] else as_labelled(dataset)
        labels, settings = labels_of_set(dataset), settings | _settings_of(dataset, flags["split"])
    stems = _fitting(list(labels.images), flags["stems"])
    scored = partial(score_results, results, labels, stems, rules=flags["rules"], **options)
    return _Job(scored, settings, Path(f"eval-{path.stem.replace('.', '-')}"))


@with_data_options
def command(
    run: Annotated[Path, typer.Argument(help="A run's folder, a weights file, or any tool's detections.")],
    data: Annotated[Path, typer.Argument(help="The data set's folder or YAML file; for detections, or its JSON.")],
    split: Annotated[str, typer.Option(help="Where there is no val: test, else the frames the run held out.")] = "val",
    rules: Annotated[str, typer.Option(help="Whose rules: coco, dota or kaist.")] = "coco",
    conf: Annotated[
        float | None,
        typer.Option(min=0, max=1, help=f"Detections must score above this: for a model {SCORE_THRESHOLD}."),
    ] = None,
    max_detections: Annotated[
        int | None, typer.Option(min=1, help=f"The most in one image or tile: for a model {MAX_DETECTIONS}.")
    ] = None,
    stems: Annotated[str | None, typer.Option(help="Score only the stems that fit a pattern, such as '*N'.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder or a .json file. By default RUN/eval-SPLIT.")] = None,
    overwrite: Overwrite = False,
    nms_iou: NmsIou = None,
    size: Size = None,
    tile: Tile = False,
    tile_overlap: TileOverlap = OVERLAP,
    batch: Images = 8,
    workers: Workers = None,
    device: Device = None,
    blank: Annotated[str | None, _of_model(help="Set one sensor to zero: rgb, thermal or event.")] = None,
    shift: Annotated[int | None, _of_model(help="Move RGB this many pixels right and down.")] = None,
    image_ids: Annotated[str | None, _of_file(help="What an image_id is, if both fit: id or stem.")] = None,
    first_category: Annotated[int | None, _of_file(help="Category ids count the classes from this: 0 or 1.")] = None,
    *,
    data_options: dict[str, Any],
) -> None:
    """Score a model, or any tool's detections: mAP by class and by size, F1 and a confusion matrix."""
    flags = dict(locals())
    is_file = run.suffix.lower() in RESULT_ENDINGS and not run.is_dir()
    job = (_file_job if is_file else _model_job)(run, data, flags)
    with chosen_or_unused(out, job.out) as out:
        json_path, pictures = plots.output_paths(out, rules)
        if any(path.exists() and path.samefile(json_path) for path in (run, data) if json_path.exists()):
            raise ValueError(f"{json_path} is an input; choose another --out")
        with claim([json_path, *pictures], overwrite):
            scores, known = job.run()
            settings = {"data": str(data.resolve()), "stems": stems, **job.settings}
            report.print_table(scores, known, settings)
            with phase("saving"):
                report.save_json(json_path, scores, settings)
                for path, save in pictures.items():
                    save(path, scores)
    print(f"saved {', '.join(map(str, [json_path, *pictures]))}")
