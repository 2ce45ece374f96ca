"""What a data set holds, before any image is opened: its splits, their pairs and the class list."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fusedet.data.classes import ClassMap, class_key, select
from fusedet.data.files import read_lines
from fusedet.data.find.config import find_data, find_names, listed_images
from fusedet.data.find.discovery import SENSORS, SplitFiles, holds_labels, image_extensions
from fusedet.data.find.pairing import Listing, files_in, pairing_fault
from fusedet.data.labels import FILE_READERS, LABEL_EXTENSIONS, Box, CocoFile, listed_stem
from fusedet.data.options import DataOptions
from fusedet.data.problems import FAULT, Problem, log


class Entry(NamedTuple):
    stem: str
    rgb: str
    thermal: str
    label: str | None
    drawn_on: str


class Catalog:
    def __init__(self, path: str | Path, options: DataOptions) -> None:
        self.path, self.options = Path(path).expanduser(), options
        self.found = find_data(self.path, options)
        self.layout, self.splits = self.found.layout, self.found.splits
        # Splits often share folders, which are then read once.
        self._listing, self._coco, self._members = cache(self._list), cache(CocoFile), cache(self._read_members)

    def _list(self, role: str, places: tuple[Path, ...]) -> Listing:
        files: list[tuple[str, str]] = []
        for place in places:
            if place.is_dir():
                files += files_in(place)
            elif role == "labels":
                files += [(f"{stem}.json", str(place)) for stem in self._coco(place).annotations]
            else:
                files += [(image.name, str(image)) for image in listed_images(place, self.found.root)]
        if role == "labels":
            files = [file for file in files if file[0].lower() != "classes.txt"]
        wanted = (
            frozenset({LABEL_EXTENSIONS[self.layout.reader]}) if role == "labels" else image_extensions(self.layout)
        )
        return Listing(files, wanted, self.layout.endings.get(role, ""))

    def _images(self, files: SplitFiles, sensor: str) -> Listing:
        return self._listing("rgb" if self.layout.stacked else sensor, files.images.get(sensor, ()))

    def label_places(self, files: SplitFiles) -> tuple[str, tuple[Path, ...]]:
        """The sensor whose pixels the boxes that count are in, and where they lie."""
        if "shared" in files.labels:
            return self.layout.drawn_on, files.labels["shared"]
        sensors = [s for s in SENSORS if s in files.labels and self.options.labels in (None, s)]
        for sensor in sensors:
            if any(place.is_file() or holds_labels(place, self.layout.reader) for place in files.labels[sensor]):
                return sensor, files.labels[sensor]
        return "rgb", ()

    def _read_members(self, path: Path) -> dict[str, str]:
        """The stems that a split's list names, each with the place that names it."""
        if path.suffix.lower() == ".json":
            return dict.fromkeys(self._coco(path).annotations, str(path))
        members = {}
        for number, line in read_lines(path):
            stem = listed_stem(line)
            ending = next((end for end in self.layout.endings.values() if stem.lower().endswith(end.lower())), "")
            members[stem[: len(stem) - len(ending)]] = f"{path}, line {number}"
        return members

    def entries(self, split: str) -> tuple[list[Entry], list[Problem]]:
        """A split's pairs in stem order, and what didn't pair."""
        files = self.splits[split]
        rgb, thermal = self._images(files, "rgb"), self._images(files, "thermal")
        drawn_on, places = self.label_places(files)
        if not places:
            whose = f"{self.options.labels} " if self.options.labels else ""
            raise ValueError(f"{next(iter(files.images.values()))[0]}: found no {whose}labels for the split {split!r}")
        labels = self._listing("labels", places)
        present = rgb.paths.keys() | thermal.paths.keys()
        members = self._members(files.members) if files.members else dict.fromkeys(present, "")
        entries, problems = [], []
        for stem in sorted(members):
            if stem not in present:
                problems.append(Problem(FAULT, f"{members[stem]}: no image has the stem {stem!r}"))
            elif fault := pairing_fault(stem, rgb, thermal) or labels.ambiguity(stem):
                problems.append(fault)
            else:
                entries.append(Entry(stem, rgb.paths[stem], thermal.paths[stem], labels.paths.get(stem), drawn_on))
        if labels.paths and entries and not any(entry.label for entry in entries) and not self._shared_by(places)[1:]:
            raise ValueError(f"{places[0]}: no label has the stem of an image, such as {entries[0].rgb}")
        problems += [Problem("images without labels, kept as background", e.rgb) for e in entries if not e.label]
        problems += self._left_over(files, labels, places)
        return entries, problems

    def _shared_by(self, places: tuple[Path, ...]) -> list[SplitFiles]:
        return [files for files in self.splits.values() if places in files.labels.values()]

    def _left_over(self, files: SplitFiles, labels: Listing, places: tuple[Path, ...]) -> Iterator[Problem]:
        """The files beside this split's that no split uses."""
        sharing = self._shared_by(places)
        pictured = set().union(*(self._images(other, sensor).paths for other in sharing for sensor in SENSORS))
        for stem in sorted(labels.paths.keys() - pictured):
            if self.layout.reader != "coco":
                yield Problem("labels without an image, left out", labels.paths[stem])
            elif not files.members:
                yield Problem(FAULT, f"{labels.paths[stem]}: no image has the stem {stem!r}")
        rgb = self._images(files, "rgb")
        for stray in sorted({*rgb.strays, *self._images(files, "thermal").strays}):
            yield Problem("not images, left out", stray)
        if files.members:
            listed = set().union(*(self._members(other.members) for other in self.splits.values() if other.members))
            for stem in sorted(rgb.paths.keys() - listed):
                yield Problem("images in no split's list, left out", rgb.paths[stem])

    def read_boxes(self, stem: str, label: str | None) -> list[Box]:
        if label is None:
            return []
        if self.layout.reader == "coco":
            return self._coco(Path(label)).read(stem)
        return FILE_READERS[self.layout.reader](label)

    def declared_size(self, entry: Entry) -> object:
        """The size that a COCO file gives an image, which tells whose pixels its boxes are in. XML's is often wrong."""
        return self._coco(Path(entry.label)).sizes[entry.stem] if entry.label and self.layout.reader == "coco" else None

    def _names_in_use(self) -> set[str]:
        """Over all splits, so that each gets the same class list."""
        names: set[str] = set()
        for places in {self.label_places(files)[1] for files in self.splits.values()}:
            for stem, label in self._listing("labels", places).paths.items():
                with suppress(ValueError, OSError):  # reported when its split is opened
                    names.update(box.name for box in self.read_boxes(stem, label) if box.corners)
        return names

    @cached_property
    def class_map(self) -> ClassMap:
        chosen, layout = self.options.classes, self.layout
        if layout.reader == "coco":
            places = [place for _, files in sorted(self.splits.items()) for place in self.label_places(files)[1]]
            declared = {class_key(name): name for place in places for name in self._coco(place).names.values()}
            return ClassMap(select(chosen, list(declared.values()), self.path), {}, str(self.path))
        if layout.reader == "yolo":
            return self._id_map()
        names = chosen or layout.classes or list(find_names(self.path, self.found)[1].values())
        if not names:
            spelt = {class_key(name): name for name in sorted(self._names_in_use(), reverse=True)}
            names = [spelt[key] for key in sorted(spelt)]
        return ClassMap(list(names), layout.spellings, "the class list")

    def _id_map(self) -> ClassMap:
        chosen = self.options.classes
        file, names = find_names(self.path, self.found)
        if file:
            return ClassMap(select(chosen, list(names.values()), file), names, str(file), closed=True)
        known = list(self.layout.classes)
        if chosen and not set(map(class_key, chosen)) <= set(map(class_key, known)):
            known = list(chosen)
        if not known:
            known = [str(index) for index in range(max(map(int, self._names_in_use()), default=0) + 1)]
            log.warning("%s names no classes, so they go by their ids; add a classes.txt or give --classes", self.path)
        names = {str(index): name for index, name in enumerate(known)}
        return ClassMap(list(chosen or known), names, "the class list (--classes)", closed=True)
