"""The folders and list files that a data YAML names, as they lie on this machine."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from fusedet.data.files import read_lines
from fusedet.data.find.found import USUAL_SPLITS, split_called
from fusedet.data.find.sensors import sensor_called

EITHER = "either"
_NOTHING: tuple[object, ...] = ("", "~", "null", "None", [])


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))  # links stay: their names tell the sensor


def locate(text: str, bases: tuple[Path, ...], home: Path, *, moved: bool = False) -> Path:
    """A path written in a file, tried against each folder that it may be relative to.

    Failing that it may be another machine's, and its tail is looked for in `home`: the tail after `home`'s own name, or
    any tail if the set is known to have `moved` there.
    """
    written = Path(text.replace("\\", "/")).expanduser()
    if found := next((base / written for base in bases if (base / written).exists()), None):
        return found
    parts = (bases[0] / written).parts if not bases[0].exists() else written.parts
    name = _absolute(home).name
    for at in range(1, len(parts) + 1):
        # Roboflow writes `../train/images` for a folder beside the file.
        sure = parts[at - 1] == name or (parts[:at] == ("..",) and at < len(parts))
        tail = home.joinpath(*parts[at:])
        if (sure and tail.exists()) or (moved and (tail.is_file() or (len(parts) - at > 1 and tail.exists()))):
            return tail
    return bases[0] / written


def listed_images(list_file: Path, root: Path) -> list[Path]:
    bases = list_file.parent, root, Path()
    lines = (line for _, line in read_lines(list_file) if not line.startswith("#"))
    return [_absolute(locate(line, bases, root)) for line in lines]


def split_keys(content: dict[str, Any]) -> dict[str, dict[str, str]]:
    """By split and sensor, the keys that name images. A plain `train` is EITHER sensor's."""
    keys: dict[str, dict[str, str]] = {}
    for key in (key for key, value in content.items() if value not in _NOTHING):
        name, _, ending = key.rpartition("_")
        name, sensor = (name, sensor_called(ending)) if name and sensor_called(ending) else (key, EITHER)
        if name and (split_called(name) in USUAL_SPLITS or {f"{name}_rgb", f"{name}_ir"} <= content.keys()):
            keys.setdefault(split_called(name), {})[sensor or EITHER] = key
    for own in keys.values():
        if len(own) > 1 and (plain := own.pop(EITHER, None)):
            own.setdefault("rgb" if "thermal" in own else "thermal", plain)
    return keys


class YamlPaths:
    """`moved`: the user gave the file's folder as the set, so the images are there whatever machine wrote it."""

    def __init__(self, file: Path, content: dict[str, Any], *, moved: bool) -> None:
        self.file, self.content, self.moved = file, content, moved
        self.home = _absolute(file.parent)
        self.bases: tuple[Path, ...] = self.home, Path()
        if isinstance(text := content.get("path"), str) and text not in _NOTHING:
            root = locate(text, self.bases, self.home)
            self.bases = (self.home if moved and not root.exists() else _absolute(root),)
        self.root = self.bases[0]

    def places(self, key: str) -> tuple[Path, ...]:
        """What a key names. Some of it may not exist."""
        texts = self.content[key] if isinstance(self.content[key], list) else [self.content[key]]
        if not all(isinstance(text, str) and text for text in texts):
            raise ValueError(f"{self.file}: `{key}` must be a folder, a list file, or a list of them")
        places = []
        for text in texts:
            beside = (self.home,) if text.lower().endswith(".txt") else ()
            places.append(_absolute(locate(text, self.bases + beside, self.home, moved=self.moved)))
        return tuple(places)

    def any_exists(self) -> bool:
        keys = (key for own in split_keys(self.content).values() for key in own.values())
        for key in keys:
            with suppress(ValueError):  # a trainer's settings may lie under `train` too
                if any(place.exists() for place in self.places(key)):
                    return True
        return False

    def splits(self) -> dict[str, dict[str, tuple[Path, ...]]]:
        """By split and sensor, what the file names."""
        keys, splits = split_keys(self.content), {}
        for name, own in keys.items():
            places = {sensor: self.places(key) for sensor, key in own.items()}
            gone = next(((own[s], place) for s in own for place in places[s] if not place.exists()), None)
            if gone is None:
                splits[name] = places
            elif name in ("train", "val") or "val" not in keys:  # a spare `test` is often left over from another set
                raise FileNotFoundError(f"{self.file}: `{gone[0]}` names {gone[1]}, which doesn't exist")
        return splits
