"""A set's own description: class names in `classes.txt` or a YAML file, and CFT-style paths."""

import re
from pathlib import Path
from typing import Any

import yaml

from fusedet.data.files import entries, read_lines, read_text
from fusedet.data.find.discovery import Found, SplitFiles, find_layout, split_called
from fusedet.data.find.layouts import YOLO
from fusedet.data.labels import NAMES_FILES
from fusedet.data.limits import MAX_YAML_BYTES
from fusedet.data.options import DataOptions

_YAML = (".yaml", ".yml")
_SENSOR_KEYS = {"rgb": "rgb", "thermal": "ir"}


def read_yaml(path: Path) -> dict[str, Any]:
    """Every scalar stays text, so a class called `no` or `007` keeps its name."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            if getattr(event, "tag", None) and event.start_mark:
                raise ValueError(f"{path}, line {event.start_mark.line + 1}: YAML tags are not allowed")
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: malformed YAML: {' '.join(str(error).split())}") from None
    return content if isinstance(content, dict) else {}


def _yaml_names(path: Path) -> dict[str, str]:
    names = read_yaml(path).get("names", [])
    names = dict(zip(map(str, range(len(names))), names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(k.isdecimal() and isinstance(v, str) and v for k, v in names.items()):
        raise ValueError(f"{path}: `names` must be a list of class names, or a mapping from id to name")
    return {str(int(key)): names[key].strip() for key in sorted(names, key=int)}


def _text_names(path: Path) -> dict[str, str]:
    lines = [line for _, line in read_lines(path, MAX_YAML_BYTES)]
    indexed = [match for line in lines if (match := re.fullmatch(r"(\d+)(?:\s*[:,]\s*|\.?\s+)(.+)", line))]
    names = {str(int(match[1])): match[2] for match in sorted(indexed, key=lambda match: int(match[1]))}
    # Names such as "2 wheeler" and "4 wheeler" start with a number too, but those numbers don't start at 0 or 1.
    if len(names) == len(lines) and names.keys() & {"0", "1"}:
        return names
    return {str(index): line for index, line in enumerate(lines)}


def _files_in(folder: Path) -> list[Path]:
    wanted = (entry.path for entry in entries(folder) if entry.name.lower().endswith((*_YAML, *NAMES_FILES)))
    return sorted(map(Path, wanted))


def find_names(path: Path, found: Found) -> tuple[Path | None, dict[str, str]]:
    """The nearest file that names the classes, and its names by id."""
    if path.is_file() and (names := _yaml_names(path)):
        return path, names
    label_folders = [p for split in found.splits.values() for paths in split.labels.values() for p in paths]
    between = [parent for folder in label_folders for parent in folder.parents if found.root in parent.parents]
    for folder in dict.fromkeys([found.root, path, *between, *label_folders]):
        named = {}
        for file in _files_in(folder) if folder.is_dir() else []:
            if file.suffix.lower() in _YAML:
                named[file] = _yaml_names(file)
            elif file.name.lower() in NAMES_FILES:
                named[file] = _text_names(file)
        candidates = [(file, names) for file, names in named.items() if names]
        if any(names != candidates[0][1] for _, names in candidates):
            files = " and ".join(str(file) for file, _ in candidates)
            raise ValueError(f"{files} name the classes differently; give the right YAML file as the data set")
        if candidates:
            return candidates[0]
    return None, {}


def locate(text: str, *bases: Path) -> Path:
    """A path written in a file, tried against each folder that it may be relative to."""
    relative = Path(text.replace("\\", "/")).expanduser()
    return next((base / relative for base in bases if (base / relative).exists()), bases[0] / relative)


def listed_images(list_file: Path, root: Path) -> list[Path]:
    return [locate(line, list_file.parent, root, Path()) for _, line in read_lines(list_file)]


def _label_folder(images: Path) -> Path:
    """YOLO's rule: the last `images` in the path becomes `labels`. Failing that, a sibling, or the folder itself."""
    parts = images.parts
    swapped = (Path(*parts[:at], "labels", *parts[at + 1 :]) for at in range(len(parts) - 1, -1, -1))
    by_rule = [folder for folder, part in zip(swapped, reversed(parts)) if part.lower().startswith("images")]
    siblings = [images.parent.parent / "labels" / images.name, images.parent / "labels"]
    beside = [images] if images.is_dir() and any(e.name.lower().endswith(".txt") for e in entries(images)) else []
    return next((folder for folder in (*by_rule[:1], *beside, *siblings) if folder.is_dir()), images)


def _cft_splits(path: Path, content: dict[str, Any]) -> Found | None:
    root = locate(content["path"], path.parent, Path()) if isinstance(content.get("path"), str) else path.parent
    splits = {}
    for name in (key.removesuffix("_rgb") for key in content if key.endswith("_rgb") and content[key]):
        images, labels = {}, {}
        for sensor, ending in _SENSOR_KEYS.items():
            key = f"{name}_{ending}"
            texts = content.get(key) if isinstance(content.get(key), list) else [content.get(key)]
            if not texts or not all(isinstance(text, str) for text in texts):
                raise ValueError(f"{path}: `{key}` must be a folder or a list file")
            images[sensor] = tuple(locate(str(text), root, path.parent, Path()) for text in texts)
            if missing := next((place for place in images[sensor] if not place.exists()), None):
                if name == "test":  # often left over from another set
                    break
                raise FileNotFoundError(f"{path}: `{key}` names {missing}, which doesn't exist")
            folders = [p for p in images[sensor] if p.is_dir()]
            folders += [image.parent for p in images[sensor] if p.is_file() for image in listed_images(p, root)]
            labels[sensor] = tuple(dict.fromkeys(_label_folder(f) for f in dict.fromkeys(folders) if f.is_dir()))
        else:
            splits[split_called(name)] = SplitFiles(images, labels)
    return Found(root, YOLO, splits) if splits else None


def find_data(path: Path, options: DataOptions) -> Found:
    """Where the splits of the folder or YAML file at `path` lie."""
    if not path.exists():
        raise FileNotFoundError(f"{path} doesn't exist")
    if path.is_file():
        if path.suffix.lower() not in _YAML:
            raise ValueError(f"{path}: a data set is a folder or a YAML file")
        content = read_yaml(path)
        root = locate(content["path"], path.parent, Path()) if isinstance(content.get("path"), str) else path.parent
        return _cft_splits(path, content) or find_layout(root if root.is_dir() else path.parent, options)
    stale = None
    for file in (file for file in _files_in(path) if file.suffix.lower() in _YAML and options.layout is None):
        try:
            if found := _cft_splits(file, read_yaml(file)):
                return found
        except FileNotFoundError as error:  # its paths are another machine's; the folders may still tell
            stale = error
    try:
        return find_layout(path, options)
    except ValueError as error:
        raise stale or error from None
