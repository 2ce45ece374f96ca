"""Where a set's files lie, however that was found out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fusedet.data.files import IMAGE_EXTENSIONS, entries
from fusedet.data.find.layouts import SPLIT_ALIASES, Layout
from fusedet.data.labels import LABEL_EXTENSIONS, NAMES_FILES

UNSPLIT = "all"
USUAL_SPLITS = ("train", "val", "test")

Places = dict[str, tuple[Path, ...]]


@dataclass(frozen=True)
class SplitFiles:
    """Where one split lies."""

    images: Places
    """By sensor: folders, or files that list image paths."""
    labels: Places
    """By sensor, or under "shared": folders, or COCO files."""
    members: tuple[Path, ...] = ()
    """The files that name the split's stems, where the folders hold other splits too."""
    chosen_by: str | None = None
    """The sensor whose images were listed one by one, where the other's folders hold more."""


@dataclass(frozen=True)
class Found:
    root: Path
    layout: Layout
    splits: dict[str, SplitFiles]
    prefixes: Mapping[Path, str] = field(default_factory=dict)
    """What goes before the stems of a folder's files, where stems repeat between folders."""
    described_by: Path | None = None
    """The YAML file that gave the splits."""

    @property
    def sensors(self) -> set[str]:
        return {sensor for files in self.splits.values() for sensor in files.images}

    @property
    def image_places(self) -> set[Path]:
        return {place for files in self.splits.values() for places in files.images.values() for place in places}

    @property
    def label_places(self) -> list[Path]:
        return [place for files in self.splits.values() for places in files.labels.values() for place in places]


def image_extensions(layout: Layout) -> frozenset[str]:
    return frozenset({".npy"}) if layout.stacked else IMAGE_EXTENSIONS


def holds_labels(folder: Path, *readers: str) -> bool:
    """Whether a folder has labels for one of these readers: by default text or XML."""
    extensions = tuple(LABEL_EXTENSIONS[reader] for reader in readers or ("yolo", "voc"))
    names = (entry.name.lower() for entry in entries(folder))
    return any(name.endswith(extensions) and name not in NAMES_FILES for name in names)


def split_called(name: str) -> str:
    """The usual name of a split: `Validation` and `val2017` are `val`."""
    if not isinstance(name, str):
        raise TypeError(f"a split goes by its name, such as 'val', got {name!r}")
    name = re.sub(r"^(train|val|test)20\d\d$", r"\1", name.lower())
    return SPLIT_ALIASES.get(name, name or "train")  # VEDAI's training list has no name
