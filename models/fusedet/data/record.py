"""What a run keeps of its data, so that evaluation and prediction read files as training did."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusedet.data.alignment import homography_of
from fusedet.data.catalog import Catalog, Entry
from fusedet.data.dataset import PairedDataset
from fusedet.data.files import read_text
from fusedet.data.find.found import UNSPLIT, split_called
from fusedet.data.opening import hold_out, open_split, open_whole, training_split, validation_split
from fusedet.data.options import CAMERA_OPTIONS, DataOptions
from fusedet.data.overlap import overlap
from fusedet.data.problems import announce, log, some_of
from fusedet.files import run_folder, write_atomically
from fusedet.header import opened, weights_file

RECORD_NAME = "data.json"
_FORMAT_VERSION = 1
_SET_OPTIONS = ("classes", "labels", "fold", "holdout", "sensor", "stretch")


def save_data_record(run: Path, train: PairedDataset, val: PairedDataset) -> None:
    """Write `data.json` into a run's folder: the data options and the stems of both splits. Training calls this."""
    record = {
        "format_version": _FORMAT_VERSION,
        "path": str(train.path.resolve()),
        "layout": train.layout,
        "classes": train.classes,
        "frame_size": Counter(frame.size for frame in train.frames).most_common(1)[0][0],
        "options": asdict(train.options),
        "held_out": val.held_out,
        "train": train.stems,
        "val": val.stems,
    }
    write_atomically(run / RECORD_NAME, json.dumps(record, indent=1).encode())


def load_data_record(run: Path) -> dict[str, Any]:
    """The record in a run's folder or beside a weights file; empty if there is none."""
    path = run_folder(run) / RECORD_NAME
    if not path.is_file():
        return {}
    try:
        record = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: malformed JSON: {error}") from None
    if not isinstance(record, dict) or "held_out" not in record:
        return {}  # some other program's data.json
    if record.get("format_version") != _FORMAT_VERSION:
        raise ValueError(f"{path}: format version {record.get('format_version')} needs another version of fusedet")
    return record


def inherit_options(
    record: dict[str, Any], given: dict[str, Any], names: tuple[str, ...] = CAMERA_OPTIONS
) -> DataOptions:
    """The options given, over those of `names` that training set."""
    defaults = asdict(DataOptions())
    trained = {name: value for name, value in record.get("options", {}).items() if name in names}
    inherited = {name: value for name, value in trained.items() if name not in given and value != defaults[name]}
    if inherited:
        log.warning("reading files as in training: %s", ", ".join(f"{k}={v}" for k, v in inherited.items()))
    return DataOptions(**inherited, **given)


def _catalog_as_trained(record: dict[str, Any], path: Path, given: dict[str, Any], need_labels: bool) -> Catalog:
    catalog = partial(Catalog, path, need_labels=need_labels)
    if record.get("path") == str(path.resolve()):
        return catalog(inherit_options(record, given, tuple(asdict(DataOptions()))))
    # The same layout elsewhere may well be the same set on another machine, where another fold would leak.
    alike = record and catalog(DataOptions(**given)).layout.name == record["layout"]
    names = (*CAMERA_OPTIONS, "boxes", *(_SET_OPTIONS if alike else ()))
    return catalog(inherit_options(record, given, names))


def _training_entries(record: dict[str, Any], dataset: PairedDataset) -> list[Entry]:
    """The files that a run trained on. Where those can't be found, the training split of the set that is scored."""
    with suppress(ValueError, OSError, KeyError, TypeError):
        catalog, stems = Catalog(record["path"], DataOptions(**record["options"])), set(record["train"])
        return [entry for entry in catalog.entries(training_split(catalog))[0] if entry.stem in stems]
    with suppress(ValueError, OSError, KeyError):
        if dataset.split not in ("train", UNSPLIT):
            return Catalog(dataset.path, dataset.options).entries("train")[0]
    return []


def warn_if_trained_on(run: Path, dataset: PairedDataset) -> None:
    """Overlapping splits, or a copy of the set that is split another way, would flatter the model."""
    record = load_data_record(run)
    entries = [e for e in _training_entries(record, dataset) if Path(e.rgb).exists() and Path(e.thermal).exists()]
    announce(overlap(entries, dataset.frames, "the scored split"), skip_bad=False)
    trained = set(record.get("train", ()))
    # Where train and val share stems, as in sets that number each split from 1, stems tell nothing.
    if trained.isdisjoint(record.get("val", ())) and (seen := sorted(trained.intersection(dataset.stems))):
        log.warning("%d of these frames have the stems of frames the run trained on: %s", len(seen), some_of(seen))


def warn_if_resized(run: Path, options: DataOptions, size: tuple[int, int]) -> None:
    """A run's homography is in pixels, so it misplaces thermal on an RGB frame of another width and height."""
    record = load_data_record(run) if options.align else {}
    if record and homography_of(record["options"].get("align")) == options.align and list(size) != record["frame_size"]:
        remedy = "give these frames' own with --align, or --align none"
        log.warning("the run's homography is for %dx%d frames, not %dx%d: %s", *record["frame_size"], *size, remedy)


def _is_converted(run: Path) -> bool:
    """Only `fusedet convert` makes a model with the authors' fusion and their scaling."""
    # Whoever loads the weights reports their faults.
    with suppress(ValueError, OSError), opened(weights_file(run), "weights") as (_, header):
        config = header.get("config", {})
        return config.get("fusion") == "cmx" and bool(config.get("short_side"))
    return False


def open_as_trained(
    run: Path, path: Path, split: str, given: dict[str, Any], *, need_labels: bool = True
) -> PairedDataset:
    """Open a split with a run's data options. Where training held frames out, "val" is exactly those."""
    record, side = load_data_record(run), split_called(split)
    catalog = _catalog_as_trained(record, path, given, need_labels)
    if side == "val" and len(catalog.splits) == 1 and not catalog.found.label_places:
        return open_whole(catalog, *catalog.splits)  # new frames: none of them was trained on
    chosen = given.keys() & {"holdout", "authors_split"}
    if catalog.has_authors_split and not chosen and not record.get("held_out") and _is_converted(run):
        log.warning("this is a model of the tri-modal authors, so the set is split as they split it")
        catalog.options = replace(catalog.options, authors_split=True)
    if validation_split(catalog) or side not in ("train", "val"):
        return open_split(catalog, split)
    if record.get("held_out") and not chosen:
        whole = replace(open_whole(catalog, training_split(catalog)), held_out=True)
        if recorded := whole.subset(record[side]):
            if gone := sorted(set(record[side]) - set(recorded.stems)):
                log.warning("the run's %s frames that are gone (%d): %s", side, len(gone), some_of(gone))
            return recorded
    log.warning(
        "%s ships no val or test split, so this is one side of a hold-out; --split %s is everything",
        path,
        training_split(catalog),
    )
    return hold_out(catalog)[side == "val"]
