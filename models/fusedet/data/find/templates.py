"""Matching the layouts' templates below one folder."""

import os
import re
from dataclasses import replace
from pathlib import Path

from fusedet.data.files import entries, holds
from fusedet.data.find.found import (
    UNSPLIT,
    USUAL_SPLITS,
    Places,
    SplitFiles,
    holds_labels,
    image_extensions,
    split_called,
)
from fusedet.data.find.layouts import LONE_FOLDERS, PAIRED_FOLDERS, Layout
from fusedet.data.find.sensors import SENSOR_NAMES, SENSORS, holds_both_sensors, lone_sensor
from fusedet.data.options import DataOptions

_NO_SPLIT = re.compile("|".join([*SENSOR_NAMES.values(), "labels", "annotations?"]), re.IGNORECASE)


class Matcher:
    """Lists each subfolder once."""

    def __init__(self, root: Path, options: DataOptions) -> None:
        self.root, self.options = root, options
        self.listings: dict[tuple[Path, bool], list[str]] = {}

    def children(self, folder: Path, *, files: bool = False) -> list[str]:
        if (folder, files) not in self.listings:
            readable = entries(folder) if folder == self.root or os.access(folder, os.R_OK) else ()
            self.listings[folder, files] = sorted(entry.name for entry in readable if entry.is_dir() != files)
        return self.listings[folder, files]

    def match(self, template: str, sensor: str = "") -> list[tuple[str, Path]]:
        """Each (split, path) that fits the template."""
        paths: list[tuple[str | None, Path]] = [(None, self.root)]
        template = template.replace("{sensor}", f"(?:{sensor})").replace("{fold}", f"{self.options.fold:02d}")
        for part in filter(None, template.split("/")):
            parents, paths = paths, []
            for split, folder in parents:
                name = "(?P<split>.*?)" if split is None else re.escape(split)
                pattern = re.compile(part.replace("{split}", name), re.IGNORECASE)
                children = self.children(folder, files=part.endswith((".txt", ".json")))
                matches = filter(None, map(pattern.fullmatch, children))
                paths += [(match.groupdict().get("split", split), folder / match.string) for match in matches]
        named = ((UNSPLIT if split is None else split_called(split), path) for split, path in paths)
        return [(split, path) for split, path in named if not _NO_SPLIT.fullmatch(split)]

    def paired_images(self, layout: Layout) -> dict[str, Places]:
        """By split and sensor, the image folders of the first template that has both sensors."""
        for template in layout.images:
            found: dict[str, Places] = {}
            for sensor in SENSORS:
                for split, folder in self.match(template, layout.sensors[sensor]):
                    if holds(folder, image_extensions(layout), layout.endings.get(sensor, "")):
                        found.setdefault(split, {}).setdefault(sensor, (folder,))
            if any(len(folders) == len(SENSORS) for folders in found.values()):
                return found
        return {}

    def lone_images(self, layout: Layout) -> dict[str, Places]:
        """The same where each split has one folder: a single sensor's, or both sensors' files side by side."""
        for template in LONE_FOLDERS if layout.images == PAIRED_FOLDERS else ():
            found: dict[str, Places] = {}
            for split, folder in self.match(template, "|".join(SENSOR_NAMES.values())):
                if holds_both_sensors(folder):
                    found.setdefault(split, dict.fromkeys(SENSORS, (folder,)))
                elif template and holds(folder, image_extensions(layout)):
                    found.setdefault(split, {lone_sensor(folder, self.root, self.options.sensor): (folder,)})
            if found:
                return found
        return {}

    def labels(self, layout: Layout, splits: set[str]) -> dict[str, Places]:
        """By split and sensor, the label folders or COCO files of the first template that has any labels."""
        for template in layout.labels:
            found: dict[str, Places] = {}
            for sensor in SENSORS if "{sensor}" in template else ("shared",):
                for split, path in self.match(template, layout.sensors.get(sensor, "")):
                    # Where all images share a folder, the names of the COCO files give the splits.
                    gives_split = layout.reader == "coco" and splits == {UNSPLIT}
                    if split in splits | {UNSPLIT} or (gives_split and split.startswith(USUAL_SPLITS)):
                        found.setdefault(split, {})[sensor] = (path,)
            places = (paths[0] for by_sensor in found.values() for paths in by_sensor.values())
            if any(path.is_file() or holds_labels(path, layout.reader) for path in places):
                return found
        return {}

    def splits(self, layout: Layout, images: dict[str, Places], labels: dict[str, Places]) -> dict[str, SplitFiles]:
        if UNSPLIT not in images:
            return {name: SplitFiles(images[name], labels.get(name, labels.get(UNSPLIT, {}))) for name in images}
        if labels and UNSPLIT not in labels:
            return {name: SplitFiles(images[UNSPLIT], own, next(iter(own.values()))) for name, own in labels.items()}
        whole = SplitFiles(images[UNSPLIT], labels.get(UNSPLIT, {}))
        for template in layout.lists:
            lists = dict(self.match(template))
            if "trainval" in lists:
                lists.setdefault("train", lists["trainval"])
            if lists.keys() & USUAL_SPLITS:
                return {name: replace(whole, members=(path,)) for name, path in lists.items()}
        if self.options.fold != 1 and labels:
            raise ValueError(f"{self.root} has no lists for fold {self.options.fold}")
        return {UNSPLIT: whole}
