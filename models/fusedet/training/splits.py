"""The data that a run trains and validates on: a path, or data sets from Python."""

import hashlib
from os import PathLike
from pathlib import Path
from typing import Any

from fusedet.data import PairedDataset, open_splits
from fusedet.data.opening import reopened
from fusedet.data.options import CAMERA_OPTIONS, DataOptions
from fusedet.evaluation import require_boxes
from fusedet.training.own_dataset import OwnDataset
from fusedet.training.settings import Settings

Split = PairedDataset | OwnDataset


def is_path(data: Any) -> bool:
    return isinstance(data, str | PathLike)


def splits_of(data: Any, classes: Any, options: dict[str, Any], settings: Settings) -> tuple[Split, Split | None]:
    """`options` are those of `open_splits`."""
    train: Split
    val: Split | None
    if classes is not None and (is_path(data) or type(data) is PairedDataset):
        raise ValueError('the classes come from the data; choose among them with data_options={"classes": [...]}')
    if is_path(settings.val) or (is_path(data) and settings.val is not None):
        raise ValueError("give both data and val as data sets, such as those of open_dataset, or one path with no val")
    if is_path(data):
        train, val = open_splits(Path(data), **options)
    elif settings.data_options:
        raise ValueError("data_options say how to read a path, and this is a Dataset; give them to open_dataset")
    elif settings.evaluate and settings.val is None:
        raise ValueError("give the Dataset to validate on as val=..., or evaluate=False")
    else:
        train = _as_split(data, classes, options, "the training Dataset")
        val_classes = getattr(settings.val, "classes", train.classes)
        val = None if settings.val is None else _as_split(settings.val, val_classes, options, "the val Dataset")
        if isinstance(val, PairedDataset):  # It is read as the weights will be, unless it was told otherwise.
            shared = (name for name in (*CAMERA_OPTIONS, "boxes") if name not in val.chosen)
            val = reopened(val, **{name: getattr(train.options, name) for name in shared})
        if val is not None and train.modalities != val.modalities:
            raise ValueError(f"train has {', '.join(train.modalities)} but val {', '.join(val.modalities)}")
    if settings.evaluate and isinstance(val, PairedDataset):
        require_boxes(val, "; give --no-eval to train without it")
    return train, val


def _as_split(items: Any, classes: Any, options: dict[str, Any], name: str) -> Split:
    if type(items) is PairedDataset and len(items):  # a subclass may give other items
        return items
    return OwnDataset(
        items, classes, items.options if isinstance(items, PairedDataset) else DataOptions(**options), name
    )


def fingerprint(data: Split) -> str:
    """Tells a resumed run that its data has changed. Of a user's own data set, only the length is known."""
    if isinstance(data, OwnDataset):
        return f"{len(data)} items"
    digest = hashlib.sha256(b"".join(ascii(frame.stem).encode() + frame.objects.tobytes() for frame in data.frames))
    return digest.hexdigest()[:16]
