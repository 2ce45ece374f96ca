"""From the images that a data YAML names to whole splits: the other sensor's twins, and the labels."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fusedet.data.files import IMAGE_EXTENSIONS, entries, holds, stems_in
from fusedet.data.find.discovery import layout_at
from fusedet.data.find.found import Found, Places, SplitFiles, holds_labels
from fusedet.data.find.layouts import YOLO
from fusedet.data.find.sensors import (
    SENSORS,
    lone_sensor,
    other_than,
    require_alone,
    sensor_called,
    split_ending,
    with_twin,
)
from fusedet.data.find.templates import Matcher
from fusedet.data.find.yaml_paths import EITHER, YamlPaths, listed_images
from fusedet.data.options import DataOptions

_FRAMES = IMAGE_EXTENSIONS | {".npy"}
_DEEPEST = 4


class _Source(NamedTuple):
    """One folder of images, with what belongs to it."""

    images: dict[str, Path]
    labels: Places
    known: Found | None = None
    """The layout that told."""


def _label_folders(images: Path) -> Iterator[Path]:
    """YOLO's rule first: the last `images` in the path becomes `labels`."""
    parts = images.parts
    last = max((at for at, part in enumerate(parts) if part.lower().startswith("images")), default=None)
    for name in ("labels", "labelTxt", "Annotations", "annotations"):
        if last is not None:
            yield Path(*parts[:last], name, *parts[last + 1 :])
        yield from (images, images.parent.parent / name / images.name, images.parent / name)
        if last is not None:
            yield Path(*parts[:last], name, *(part for part in parts[last + 1 :] if not sensor_called(part)))
        if sensor_called(images.parent.name):  # <sensor>/<split>, with one folder of labels for all splits
            yield images.parent.parent / name


def _labels_by_rule(images: dict[str, Path]) -> Places:
    own = {s: next((f for f in _label_folders(i) if f.is_dir() and holds_labels(f)), None) for s, i in images.items()}
    return {role: (folder,) for role, folder in own.items() if folder}


def _with_frames(folder: Path) -> list[Path]:
    """A folder, or if it has only subfolders, those with frames."""
    if holds(folder, _FRAMES):
        return [folder]
    children = sorted(Path(entry.path) for entry in entries(folder) if entry.is_dir())
    children = [child for child in children if sensor_called(child.name)] or children
    return [below for child in children for below in _with_frames(child)]


def _merged(many: Iterable[Places]) -> Places:
    merged: dict[str, dict[Path, None]] = {}
    for places in many:
        for role, paths in places.items():
            merged.setdefault(role, {}).update(dict.fromkeys(paths))
    return {role: tuple(paths) for role, paths in merged.items()}


def _joined_labels(sources: list[_Source]) -> Places:
    labels = _merged(source.labels for source in sources)
    shared = labels.pop("shared", ())
    own = {sensor: labels.get(sensor, ()) + shared for sensor in SENSORS}
    if len(set(own.values())) == 1:
        return {"shared": own["rgb"]} if own["rgb"] else {}
    return {sensor: places for sensor, places in own.items() if places}


def _stems_repeat(sources: list[_Source]) -> bool:
    by_sensor = _merged({sensor: (folder,) for sensor, folder in source.images.items()} for source in sources)
    several = (folders for folders in by_sensor.values() if len(folders) > 1)
    counts = (Counter(stem for f in folders for stem in set(stems_in(f, _FRAMES))) for folders in several)
    return any(count > 1 for counter in counts for count in counter.values())


def _prefixes(sources: list[_Source]) -> dict[Path, str]:
    """Folders go by the parts of their paths that the sensor's other folders lack. Empty if they share labels."""
    by_sensor = _merged({sensor: (folder,) for sensor, folder in source.images.items()} for source in sources)
    common = {sensor: set.intersection(*(set(f.parts) for f in folders)) for sensor, folders in by_sensor.items()}
    prefixes: dict[Path, str] = {}
    for source in sources:
        sensor, folder = min(source.images.items())
        prefix = "".join(f"{part}_" for part in folder.parts if part not in common[sensor] and not sensor_called(part))
        for place in (*source.images.values(), *(place for own in source.labels.values() for place in own)):
            if place.is_file() or prefixes.setdefault(place, prefix) != prefix:
                return {}
    return prefixes


class _Resolver:
    def __init__(self, paths: YamlPaths, options: DataOptions) -> None:
        self.file, self.root, self.options = paths.file, paths.root, options
        self.layout_at = cache(lambda folder, lone: layout_at(Matcher(folder, options), lone=lone))
        self.source = cache(self._source)

    def _in_layout(self, folder: Path, *, lone: bool = False) -> _Source | None:
        """What a known layout around the folder says belongs to it."""
        above = [parent for parent in folder.parents[:_DEEPEST] if os.access(parent, os.R_OK)]
        for root in above[above.index(self.root) :: -1] if self.root in above else above:
            known = self.layout_at(root, lone)
            splits = known.splits.values() if known else ()
            if own := [files for files in splits if any(folder in places for places in files.images.values())]:
                at = next(places.index(folder) for places in own[0].images.values() if folder in places)
                images = {sensor: places[at] for sensor, places in own[0].images.items() if at < len(places)}
                if labels := _merged(files.labels for files in own):
                    return _Source(images, labels, known)
        return None

    def _source(self, folder: Path, sensor: str, twin_is_named: bool) -> _Source:
        if twin_is_named:
            images = {sensor: folder}
        elif source := self._in_layout(folder):
            return source
        else:
            given = self.options.sensor if sensor == EITHER else sensor
            twins = {} if self.options.sensor else with_twin(folder, self.root)
            images = twins or {lone_sensor(folder, self.root, given): folder}
        labels = _labels_by_rule(images)
        as_text = any(holds_labels(own[0], "yolo") for own in labels.values())
        known = None if as_text and holds(folder, IMAGE_EXTENSIONS) else self._in_layout(folder)
        known = known or (None if labels else self._in_layout(folder, lone=True))
        return known._replace(images=images) if known else _Source(images, labels)

    def _folders(self, place: Path) -> list[Path]:
        if place.is_file():
            by_folder = defaultdict(list)
            for image in listed_images(place, self.root):
                by_folder[image.parent].append(image)
            return [folder for folder, images in by_folder.items() if any(map(Path.is_file, images))]
        if folders := _with_frames(place):
            return folders
        raise ValueError(f"{self.file} names {place}, which holds no images")

    def _by_stems(self, lists: tuple[Path, ...]) -> tuple[SplitFiles, list[_Source]]:
        """Lists of bare stems, or of another machine's paths, choose among all the set's frames."""
        known = self.layout_at(self.root, False) or self.layout_at(self.root, True)
        if not known:
            raise FileNotFoundError(f"{lists[0]}, which {self.file} names, lists no image that exists")
        images = _merged(files.images for files in known.splits.values())
        labels = _merged(files.labels for files in known.splits.values())
        source = _Source({sensor: places[0] for sensor, places in images.items()}, labels, known)
        return SplitFiles(images, labels, lists), [source]

    def split(self, named: Places) -> tuple[SplitFiles, list[_Source]]:
        folders = {place: self._folders(place) for places in named.values() for place in places}
        if not any(folders.values()):
            return self._by_stems(tuple(folders))
        sources, images, chosen_by = [], [], set()
        for key_sensor, place in ((sensor, place) for sensor, places in named.items() for place in places):
            if not folders[place]:
                raise FileNotFoundError(f"{place}, which {self.file} names, lists no image that exists")
            for folder in folders[place]:
                sources.append(source := self.source(folder, key_sensor, len(named) > 1))
                own: Places = {sensor: (path,) for sensor, path in source.images.items()}
                if place.is_file():
                    sensor = self._listed_sensor(place, folder, source)
                    own[sensor] = (place,)
                    chosen_by.add(sensor)
                images.append(own)
        if len(chosen_by) > 1 and len(named) == 1:
            raise ValueError(f"{self.file}: one key lists both sensors' images; list RGB only, or add `_ir` keys")
        chooser = min(chosen_by, default=None) if len(named) == 1 else None
        return SplitFiles(_merged(images), _joined_labels(sources), chosen_by=chooser), sources

    def _listed_sensor(self, list_file: Path, folder: Path, source: _Source) -> str:
        sensors = [sensor for sensor, path in source.images.items() if path == folder]
        if len(sensors) > 1:  # side by side in one folder
            endings = {split_ending(image.stem)[1] for image in listed_images(list_file, self.root)}
            return "thermal" if endings == {"thermal"} else "rgb"
        return sensors[0]


def find_splits(paths: YamlPaths, options: DataOptions) -> Found:
    resolver, splits, by_split = _Resolver(paths, options), {}, {}
    for name, named in paths.splits().items():
        splits[name], by_split[name] = resolver.split(named)
    sources = [source for own in by_split.values() for source in own]
    known = [source.known for source in sources if source.known]
    if len({found.layout.name for found in known}) > 1:
        raise ValueError(f"{paths.file} names sets of different layouts: {', '.join({f.layout.name for f in known})}")
    prefixes = {folder: prefix for found in known for folder, prefix in found.prefixes.items()}
    if not prefixes and any(map(_stems_repeat, by_split.values())):
        prefixes = _prefixes(sources)
    root = known[0].root if known and not known[0].root.is_relative_to(paths.root) else paths.root
    found = Found(root, known[0].layout if known else YOLO, splits, prefixes, paths.file)
    folders = {folder for source in sources for folder in source.images.values()}
    for name, own in by_split.items():
        for sensor, folder in (min(source.images.items()) for source in own if len(splits[name].images) == 1):
            if len(found.sensors) > 1:
                raise ValueError(f"{paths.file}: found no {other_than(sensor)} twin of {folder}, as other splits have")
            if options.sensor is None:
                require_alone(folder, sensor, paths.root, folders)
    return found
