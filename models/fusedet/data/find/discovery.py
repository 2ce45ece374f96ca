"""Finding which layout a folder has, and where each split's files lie."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from fusedet.data.files import IMAGE_EXTENSIONS, entries, holds
from fusedet.data.find.layouts import LAYOUTS, SPLIT_ALIASES, Layout
from fusedet.data.labels import LABEL_EXTENSIONS, NAMES_FILES
from fusedet.data.options import DataOptions

UNSPLIT = "all"
SENSORS = ("thermal", "rgb")  # in order of whose labels count by default: RGB boxes miss much at night
_WRAPPER_DEPTH = 3


@dataclass(frozen=True)
class SplitFiles:
    """Where one split lies."""

    images: dict[str, tuple[Path, ...]]
    """By sensor: folders, or files that list image paths."""
    labels: dict[str, tuple[Path, ...]]
    """By sensor, or under "shared": folders, or a COCO file."""
    members: Path | None = None
    """The file that names the split's stems, where the folders hold other splits too."""


@dataclass(frozen=True)
class Found:
    root: Path
    layout: Layout
    splits: dict[str, SplitFiles]


def image_extensions(layout: Layout) -> frozenset[str]:
    return frozenset({".npy"}) if layout.stacked else IMAGE_EXTENSIONS


def holds_labels(folder: Path, reader: str) -> bool:
    names = (entry.name.lower() for entry in entries(folder))
    return any(name.endswith(LABEL_EXTENSIONS[reader]) and name not in NAMES_FILES for name in names)


def split_called(name: str) -> str:
    """The usual name of a split: `Validation` and `val2017` are `val`."""
    name = re.sub(r"^(train|val|test)20\d\d$", r"\1", name.lower())
    return SPLIT_ALIASES.get(name, name or "train")  # VEDAI's training list has no name


class _Matcher:
    """Matches templates below one folder, listing each subfolder once."""

    def __init__(self, root: Path, fold: int) -> None:
        self.root, self.fold = root, fold
        self.listings: dict[tuple[Path, bool], list[str]] = {}

    def children(self, folder: Path, *, files: bool = False) -> list[str]:
        if (folder, files) not in self.listings:
            readable = entries(folder) if folder == self.root or os.access(folder, os.R_OK) else ()
            self.listings[folder, files] = sorted(entry.name for entry in readable if entry.is_dir() != files)
        return self.listings[folder, files]

    def match(self, template: str, sensor: str = "") -> list[tuple[str, Path]]:
        """Each (split, path) that fits the template."""
        paths: list[tuple[str | None, Path]] = [(None, self.root)]
        for part in template.replace("{sensor}", f"(?:{sensor})").replace("{fold}", f"{self.fold:02d}").split("/"):
            parents, paths = paths, []
            for split, folder in parents:
                name = "(?P<split>.*?)" if split is None else re.escape(split)
                pattern = re.compile(part.replace("{split}", name), re.IGNORECASE)
                children = self.children(folder, files=part.endswith((".txt", ".json")))
                matches = filter(None, map(pattern.fullmatch, children))
                paths += [(match.groupdict().get("split", split), folder / match.string) for match in matches]
        return [(UNSPLIT if split is None else split_called(split), path) for split, path in paths]

    def images(self, layout: Layout) -> dict[str, dict[str, tuple[Path, ...]]]:
        """By split and sensor, the image folders of the first template that has both sensors."""
        for template in layout.images:
            found: dict[str, dict[str, tuple[Path, ...]]] = {}
            for sensor in SENSORS:
                for split, folder in self.match(template, layout.sensors[sensor]):
                    if holds(folder, image_extensions(layout), layout.endings.get(sensor, "")):
                        found.setdefault(split, {}).setdefault(sensor, (folder,))
            if any(len(folders) == len(SENSORS) for folders in found.values()):
                return found
        return {}

    def labels(self, layout: Layout, splits: set[str]) -> dict[str, dict[str, tuple[Path, ...]]]:
        """By split and sensor, the label folders or COCO files of the first template that has any labels."""
        for template in layout.labels:
            found: dict[str, dict[str, tuple[Path, ...]]] = {}
            for sensor in SENSORS if "{sensor}" in template else ("shared",):
                for split, path in self.match(template, layout.sensors.get(sensor, "")):
                    # Where all images share a folder, the names of the COCO files give the splits.
                    gives_split = layout.reader == "coco" and splits == {UNSPLIT}
                    if split in splits | {UNSPLIT} or (gives_split and split.startswith(("train", "val", "test"))):
                        found.setdefault(split, {})[sensor] = (path,)
            places = (paths[0] for by_sensor in found.values() for paths in by_sensor.values())
            if any(path.is_file() or holds_labels(path, layout.reader) for path in places):
                return found
        return {}

    def splits(self, layout: Layout) -> dict[str, SplitFiles]:
        images = self.images(layout)
        labels = self.labels(layout, set(images)) if images else {}
        if not labels:
            return {}
        if UNSPLIT not in images:
            return {name: SplitFiles(images[name], labels.get(name, labels.get(UNSPLIT, {}))) for name in images}
        if UNSPLIT not in labels:
            return {name: SplitFiles(images[UNSPLIT], own, next(iter(own.values()))[0]) for name, own in labels.items()}
        whole = SplitFiles(images[UNSPLIT], labels[UNSPLIT])
        for template in layout.lists:
            lists = dict(self.match(template))
            if "trainval" in lists:
                lists.setdefault("train", lists["trainval"])
            if lists.keys() & {"train", "val", "test"}:
                return {name: replace(whole, members=path) for name, path in lists.items()}
        if self.fold != 1:
            raise ValueError(f"{self.root} has no lists for fold {self.fold}")
        return {UNSPLIT: whole}


def find_layout(root: Path, options: DataOptions) -> Found:
    """The layout of `root`, or of the one folder inside it that an archive was unpacked to."""
    layouts = [layout for layout in LAYOUTS if options.layout in (None, layout.name)]
    if not layouts:
        names = ", ".join(dict.fromkeys(layout.name for layout in LAYOUTS))
        raise ValueError(f"unknown layout {options.layout!r}; choose from {names}")
    level, unlabelled = [_Matcher(root, options.fold)], None
    for _ in range(_WRAPPER_DEPTH):
        found = []
        for matcher in level:
            fitting = (Found(matcher.root, layout, s) for layout in layouts if (s := matcher.splits(layout)))
            if first := next(fitting, None):
                found.append(first)
            elif unlabelled is None and any(matcher.images(layout) for layout in layouts):
                unlabelled = matcher.root
        if len(found) > 1:
            raise ValueError(f"{root} holds several data sets; name one: {', '.join(str(f.root) for f in found)}")
        if found:
            return found[0]
        if unlabelled:
            raise ValueError(
                f"{unlabelled}: found the images but no labels. Looked for YOLO text in labels/, VOC XML in "
                "Annotations/, either beside the images, and COCO JSON in annotations/<split>.json"
            )
        folders = (matcher.root / name for matcher in level for name in matcher.children(matcher.root))
        level = [_Matcher(folder, options.fold) for folder in folders if os.access(folder, os.R_OK)]
    raise ValueError(
        f"{root}: no known layout. Expected an RGB and a thermal folder with images, such as visible/train, "
        "infrared/train and labels/train, or five-channel frames in images/*.npy"
    )
