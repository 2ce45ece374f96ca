"""What a data set holds, before any image is opened: its splits, their pairs and the class list."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fusedet.data.class_list import find_classes
from fusedet.data.classes import ClassMap
from fusedet.data.coco import CocoFile
from fusedet.data.files import read_lines
from fusedet.data.find.config import find_data
from fusedet.data.find.found import UNSPLIT, SplitFiles, holds_labels, image_extensions
from fusedet.data.find.layouts import LAYOUTS
from fusedet.data.find.pairing import Listing, files_in, paired, pairing_fault
from fusedet.data.find.sensors import SENSORS, split_ending
from fusedet.data.find.yaml_paths import listed_images
from fusedet.data.labels import (
    LABEL_EXTENSIONS,
    NAMES_FILES,
    Box,
    listed_stem,
    read_bbgt,
    read_dota,
    read_vedai,
    read_yolo,
)
from fusedet.data.options import DataOptions
from fusedet.data.problems import FAULT, Problem
from fusedet.data.voc import read_voc

FILE_READERS = {"yolo": read_yolo, "dota": read_dota, "bbgt": read_bbgt, "vedai": read_vedai, "voc": read_voc}


class Entry(NamedTuple):
    """In a set of one sensor, or of stacked frames, `rgb` and `thermal` are the same file."""

    stem: str
    rgb: str
    thermal: str
    label: str | None
    label_stem: str
    """What a COCO file calls the image."""
    drawn_on: str


def _member(line: str) -> str:
    """The stem that a line of a split's list names. KAIST's repeat, so they keep their set and video."""
    kaist = re.fullmatch(r"(set\d+)[/\\](V\d+)[/\\](I\d+)", line)
    return "_".join(kaist.groups()) if kaist else listed_stem(line)


class Catalog:
    def __init__(self, path: str | Path, options: DataOptions, *, need_labels: bool = True) -> None:
        self.path, self.options, self.need_labels = Path(path).expanduser(), options, need_labels
        self.found = find_data(self.path, options, need_labels=need_labels)
        self.layout, self.splits = self.found.layout, self.found.splits
        self.has_authors_split = self.layout.stacked and UNSPLIT in self.splits
        if options.authors_split and not self.has_authors_split:
            raise ValueError(f"{path}: --authors-split is for the tri-modal set, whose frames all lie in images/")
        self.sensor = None if self.layout.stacked or len(self.found.sensors) > 1 else min(self.found.sensors)
        """The set's sensor, if it has one only."""
        # Splits often share folders, which are then read once.
        self._image_files, self._label_files = cache(self._list_images), cache(self._list_labels)
        self._coco, self._members, self._paired = cache(CocoFile), cache(self._read_members), cache(paired)

    @cached_property
    def is_unregistered_rgb(self) -> bool:
        """Whether this is the RGB half of a set whose boxes are the thermal frames', such as DVTOD's `vis1`."""
        folder = self.found.root.resolve()
        return self.sensor == "rgb" and any(
            folder.name.lower() == layout.sensors["rgb"] and (folder.parent / layout.sensors["thermal"]).is_dir()
            for layout in LAYOUTS
            if not layout.registered
        )

    def _list_images(self, places: tuple[Path, ...]) -> Listing:
        files: list[tuple[str, str]] = []
        prefixes = self.found.prefixes
        for place in places:
            if place.is_dir():
                files += files_in(place, prefixes.get(place, ""))
            else:
                listed = listed_images(place, self.found.root)
                files += [(prefixes.get(image.parent, "") + image.name, str(image)) for image in listed]
        return Listing(files, image_extensions(self.layout))

    def _list_labels(self, places: tuple[Path, ...]) -> Listing:
        files: list[tuple[str, str]] = []
        extension = LABEL_EXTENSIONS[self.layout.reader]
        for place in places:
            if place.is_dir():
                prefix = self.found.prefixes.get(place, "")
                files += [(prefix + name, path) for name, path in files_in(place) if name.lower() not in NAMES_FILES]
            else:
                files += [(stem + extension, str(place)) for stem in self._coco(place).annotations]
        return Listing(files, frozenset({extension}))

    def _images(self, files: SplitFiles) -> tuple[Listing, Listing]:
        if self.sensor or self.layout.stacked:
            only = self._image_files(files.images.get(self.sensor or "rgb", ()))
            return only, only
        return self._paired(*(self._image_files(files.images.get(sensor, ())) for sensor in ("rgb", "thermal")))

    def label_places(self, files: SplitFiles) -> tuple[str, tuple[Path, ...]]:
        """The sensor whose pixels the boxes that count are in, and where they lie."""
        if "shared" in files.labels:
            return self.layout.drawn_on, files.labels["shared"]
        sensors = [s for s in SENSORS if s in files.labels and self.options.labels in (None, s)]
        for sensor in sensors:
            if any(place.is_file() or holds_labels(place, self.layout.reader) for place in files.labels[sensor]):
                return sensor, files.labels[sensor]
        return "rgb", ()

    def _labels(self, files: SplitFiles) -> tuple[str, Listing]:
        """Where the images pair by their endings, a label's own ending says whose it is."""
        drawn_on, places = self.label_places(files)
        labels = self._label_files(places)
        if not self._images(files)[1].written:
            return drawn_on, labels
        endings = labels.endings()
        if "thermal" in endings and (self.options.labels != "rgb" or len(endings) == 1):
            return "thermal", labels.ending_in({"thermal"})
        return "rgb" if "rgb" in endings else drawn_on, labels.ending_in({"rgb", None})

    def _read_members(self, path: Path) -> dict[str, str]:
        """The stems that a split's list names, each with the place that names it."""
        if path.suffix.lower() == ".json":
            return dict.fromkeys(self._coco(path).annotations, str(path))
        return {_member(line): f"{path}, line {number}" for number, line in read_lines(path) if line[0] != "#"}

    def _listed(self, files: SplitFiles) -> dict[str, str]:
        listed = {stem: where for path in files.members for stem, where in self._members(path).items()}
        return {split_ending(s)[0]: at for s, at in listed.items()} if self._images(files)[1].written else listed

    def entries(self, split: str) -> tuple[list[Entry], list[Problem]]:
        """A split's pairs in stem order, and what didn't pair."""
        files = self.splits[split]
        (rgb, thermal), places = self._images(files), self.label_places(files)[1]
        if not places and self.need_labels:
            whose = f"{self.options.labels} " if self.options.labels else ""
            raise ValueError(f"{next(iter(files.images.values()))[0]}: found no {whose}labels for the split {split!r}")
        drawn_on, labels = self._labels(files)
        present = rgb.paths.keys() | thermal.paths.keys()
        chosen = {"rgb": rgb, "thermal": thermal}[files.chosen_by].paths if files.chosen_by else present
        members = self._listed(files) if files.members else dict.fromkeys(chosen, "")
        entries, problems = [], []
        for stem in sorted(members):
            if stem not in present:
                problems.append(Problem(FAULT, f"{members[stem]}: no image has the stem {stem!r}"))
            elif fault := pairing_fault(stem, rgb, thermal) or labels.ambiguity(stem):
                problems.append(fault)
            else:
                label = labels.paths.get(stem), labels.written.get(stem, stem), drawn_on
                entries.append(Entry(stem, rgb.paths[stem], thermal.paths[stem], *label))
        if labels.paths and entries and not any(entry.label for entry in entries) and not self._shared_by(places)[1:]:
            raise ValueError(f"{places[0]}: no label has the stem of an image, such as {entries[0].rgb}")
        if places:
            fate = "left out" if self.layout.sparse else "kept as background"
            problems += [Problem(f"images without labels, {fate}", entry.rgb) for entry in entries if not entry.label]
            entries = [entry for entry in entries if entry.label or not self.layout.sparse]
        return entries, [*problems, *self._left_over(files, labels, places)]

    def _shared_by(self, places: tuple[Path, ...]) -> list[SplitFiles]:
        return [files for files in self.splits.values() if places in files.labels.values()]

    def _left_over(self, files: SplitFiles, labels: Listing, places: tuple[Path, ...]) -> Iterator[Problem]:
        """The files beside this split's that no split uses."""
        pictured = set().union(*(own.paths for other in self._shared_by(places) for own in self._images(other)))
        for stem in sorted(labels.paths.keys() - pictured):
            if not is_coco(labels.paths[stem]):
                yield Problem("labels without an image, left out", labels.paths[stem])
            elif not files.members and not self.found.described_by:
                yield Problem(FAULT, f"{labels.paths[stem]}: no image has the stem {stem!r}")
        rgb, thermal = self._images(files)
        for stray in sorted({*rgb.strays, *thermal.strays}):
            yield Problem("not a sensor's images, left out" if thermal.written else "not images, left out", stray)
        if files.members and not self.layout.sparse:
            listed = set().union(*map(self._listed, self.splits.values()))
            for stem in sorted(rgb.paths.keys() - listed):
                yield Problem("images in no split's list, left out", rgb.paths[stem])

    def read_boxes(self, stem: str, label: str | None) -> list[Box]:
        if label is None:
            return []
        return self._coco(Path(label)).read(stem) if is_coco(label) else FILE_READERS[self.layout.reader](label)

    def declared_size(self, entry: Entry) -> tuple[float, float] | None:
        """The size that a COCO file gives an image, which tells whose pixels its boxes are in. XML's is often wrong."""
        return self._coco(Path(entry.label)).size(entry.label_stem) if entry.label and is_coco(entry.label) else None

    def _names_in_use(self) -> set[str]:
        """Over all splits, so that each gets the same class list."""
        names: set[str] = set()
        for places in {self.label_places(files)[1] for files in self.splits.values()}:
            for stem, label in self._label_files(places).paths.items():
                with suppress(ValueError, OSError):  # reported when its split is opened
                    names.update(box.name for box in self.read_boxes(stem, label) if box.bounds)
        return names

    @cached_property
    def class_map(self) -> ClassMap:
        places = [place for _, files in sorted(self.splits.items()) for place in self.label_places(files)[1]]
        coco = [self._coco(place) for place in places if place.is_file()]
        return find_classes(self.path, self.found, self.options.classes, coco, self._names_in_use)


def is_coco(label: str) -> bool:
    return label.lower().endswith(".json")
