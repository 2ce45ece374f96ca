"""Opening a data set's splits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fusedet.data.catalog import Catalog
from fusedet.data.dataset import PairedDataset
from fusedet.data.files import read_bytes
from fusedet.data.find.found import UNSPLIT, split_called
from fusedet.data.holdout import authors_test_stems, held_out_stems
from fusedet.data.index import index_split
from fusedet.data.options import DataOptions
from fusedet.data.overlap import overlap
from fusedet.data.problems import announce, log


def validation_split(catalog: Catalog) -> str | None:
    """The shipped split that serves as val, if there is one."""
    return next((name for name in ("val", "test") if name in catalog.splits), None)


def training_split(catalog: Catalog) -> str:
    return UNSPLIT if UNSPLIT in catalog.splits else "train"


def open_whole(catalog: Catalog, split: str) -> PairedDataset:
    if split not in catalog.splits:
        raise ValueError(f"{catalog.path} has no split {split!r}; it has {', '.join(sorted(catalog.splits))}")
    dataset = index_split(catalog, split)
    announce(dataset.problems, skip_bad=catalog.options.skip_bad)
    if not dataset.frames:
        raise ValueError(f"{catalog.path}: the split {split!r} has no usable pair")
    return dataset


def lacks_angles(dataset: PairedDataset) -> bool:
    """Whether it is opened as oriented, and has boxes of which none is turned."""
    boxes, turned = any(len(frame.objects) for frame in dataset.frames), any(frame.turned for frame in dataset.frames)
    return dataset.options.boxes == "oriented" and boxes and not turned


def _as_asked(dataset: PairedDataset, options: dict[str, Any]) -> PairedDataset:
    if lacks_angles(dataset):
        log.warning(
            "%s: %r has horizontal boxes only, which are read as oriented ones at angle 0", dataset.path, dataset.split
        )
    return replace(dataset, chosen=frozenset(name for name, value in options.items() if value is not None))


def sides(catalog: Catalog, whole: PairedDataset) -> tuple[PairedDataset, PairedDataset]:
    """The frames to train on and those held out, of a set that ships no split to validate on."""
    if catalog.options.authors_split:
        entries = catalog.entries(whole.split)[0]  # not the frames: leaving a bad one out would reshuffle the rest
        stems = {entry.stem for entry in entries if entry.label and read_bytes(entry.label).strip()}
        held = authors_test_stems(stems)
    else:
        stems, held = set(whole.stems), held_out_stems(whole.stems, catalog.options.holdout)
    whole = replace(whole, held_out=True)
    return whole.subset(stems - held), whole.subset(held)


def hold_out(catalog: Catalog) -> tuple[PairedDataset, PairedDataset]:
    return sides(catalog, open_whole(catalog, training_split(catalog)))


def open_split(catalog: Catalog, split: str) -> PairedDataset:
    name = split_called(split)
    if catalog.options.authors_split and name == "test":
        name = "val"
    if UNSPLIT in catalog.splits and name in ("train", "val"):
        return hold_out(catalog)[name == "val"]
    if UNSPLIT in catalog.splits and name == catalog.found.root.name.lower():
        name = UNSPLIT
    if name == "val":
        name = validation_split(catalog) or name
    return open_whole(catalog, name)


def reopened(dataset: PairedDataset, **changes: Any) -> PairedDataset:
    """The same frames under other options, some of which move or reshape the boxes."""
    options = replace(dataset.options, **changes)
    if options == dataset.options:
        return dataset
    whole = open_whole(Catalog(dataset.path, options), dataset.split)
    return replace(whole, held_out=dataset.held_out).subset(dataset.stems)


def open_dataset(path: str | Path, split: str = "train", **options: Any) -> PairedDataset:
    """Open one split of the folder or YAML file at `path`, after checking all its files. See `DataOptions`.

    A split that the set ships opens whole, and test serves as val where there is no val. Of a set that ships none,
    "train" and "val" are the two sides of the hold-out that `open_splits` makes, and "all" is everything.
    """
    return _as_asked(open_split(Catalog(path, DataOptions(**options)), split), options)


def open_splits(path: str | Path, **options: Any) -> tuple[PairedDataset, PairedDataset]:
    """The frames to train on and to validate on: val, else test, else contiguous runs held out of train."""
    catalog = Catalog(path, DataOptions(**options))
    if name := validation_split(catalog):
        train, val = open_whole(catalog, "train"), open_whole(catalog, name)
    else:
        train, val = hold_out(catalog)
        if not val.frames:
            raise ValueError(f"{path}: one pair is too few to hold any out")
        how = "as its authors did" if catalog.options.authors_split else "in contiguous runs"
        log.warning("%s ships no val or test split: holding out %d frames %s", path, len(val), how)
    val.problems = val.problems + (shared := overlap(train.frames, val.frames, name or "val"))
    announce(shared, skip_bad=False)
    if not any(len(frame.objects) for frame in train.frames):
        raise ValueError(f"{path}: the training frames have no box of the classes {', '.join(train.classes)}")
    if train.modalities != val.modalities:
        raise ValueError(f"{path}: train has {', '.join(train.modalities)} but val {', '.join(val.modalities)}")
    return _as_asked(train, options), _as_asked(val, options)
