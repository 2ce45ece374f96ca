"""Deciding where a set's splits lie: its YAML file says, and failing that its folders' names."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fusedet.data.files import entries
from fusedet.data.find.discovery import find_layout
from fusedet.data.find.found import Found, holds_labels
from fusedet.data.find.layouts import KAIST, YOLO
from fusedet.data.find.yaml_file import YAML_EXTENSIONS, read_yaml, yaml_files
from fusedet.data.find.yaml_paths import YamlPaths, split_keys
from fusedet.data.find.yaml_splits import find_splits
from fusedet.data.labels import NAMES_FILES, text_format
from fusedet.data.options import DataOptions
from fusedet.data.problems import log


def _agree(first: Found, second: Found) -> bool:
    """One may name a test split that the other leaves out, unless that would serve as val."""
    names = first.splits.keys() | second.splits.keys()
    if "val" in names:
        names = {"train", "val", *(first.splits.keys() & second.splits.keys())}
    sides = [[(own.images, own.members) if (own := f.splits.get(n)) else None for n in names] for f in (first, second)]
    return sides[0] == sides[1]


def _described(folder: Path, options: DataOptions) -> Found | None:
    """The splits that the YAML files in a folder give."""
    described = []
    for file, content in yaml_files(folder).items() if options.layout is None else ():
        paths = YamlPaths(file, content, moved=True)
        if content.keys() & {"names", "nc"}:
            paths.require_known_keys()
        if paths.any_exists():
            described.append(find_splits(paths, options))
        elif split_keys(content) and content.keys() & {"names", "nc"}:
            log.warning("nothing that %s names exists here, so the folders' names give the splits", file)
    fullest = max(described, key=lambda found: len(found.splits), default=None)
    if fullest and (other := next((found for found in described if not _agree(fullest, found)), None)):
        files = f"{fullest.described_by} and {other.described_by}"
        raise ValueError(f"{files} give different splits; give the right YAML file as the data set")
    return fullest


def _locate(path: Path, options: DataOptions) -> Found:
    if not path.exists():
        raise FileNotFoundError(f"{path} doesn't exist")
    if path.is_dir():
        found = _described(path, options) or find_layout(path, options)
        return found if found.described_by or found.root == path else _described(found.root, options) or found
    if path.suffix.lower() not in YAML_EXTENSIONS:
        raise ValueError(f"{path}: a data set is a folder or a YAML file")
    paths = YamlPaths(path, read_yaml(path), moved=False)
    paths.require_known_keys()
    if split_keys(paths.content):
        return find_splits(paths, options)
    if not paths.root.is_dir():
        raise FileNotFoundError(f"{path}: `path` names {paths.root}, which doesn't exist")
    return find_layout(paths.root, options)


def _label_format(folders: list[Path]) -> str:
    """Several formats end in `.txt`. The first file with a line tells, and any that differs is then a fault."""
    for entry in (entry for folder in folders for entry in entries(folder)):
        if entry.name.lower().endswith(".txt") and entry.name.lower() not in NAMES_FILES:
            with suppress(ValueError, OSError):  # reported when its split is opened
                if reader := text_format(entry.path):
                    return reader
    as_text = any(holds_labels(folder, "yolo") for folder in folders)
    return "voc" if not as_text and any(holds_labels(folder, "voc") for folder in folders) else "yolo"


def find_data(path: Path, options: DataOptions, *, need_labels: bool = True) -> Found:
    """Where the splits of the folder or YAML file at `path` lie."""
    found = _locate(path, options)
    if need_labels and not found.label_places:
        raise ValueError(
            f"{found.described_by or found.root}: found the images but no labels. Looked for YOLO text in labels/, VOC "
            "XML in Annotations/, either beside the images, and COCO JSON in annotations/<split>.json"
        )
    if found.layout in (YOLO, KAIST):
        reader = _label_format([place for place in dict.fromkeys(found.label_places) if place.is_dir()])
        found = replace(found, layout=replace(found.layout, reader=reader))
    for folder in filter(Path.is_dir, found.label_places if found.described_by else ()):
        if not holds_labels(folder, found.layout.reader) and holds_labels(folder):
            raise ValueError(f"{folder}: its labels aren't {found.layout.reader}, as the other splits' are")
    return found
