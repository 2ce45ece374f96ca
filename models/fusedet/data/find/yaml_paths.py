"""The folders and list files that a data YAML names, as they lie on this machine."""

import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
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
    """The working directory comes last: another set may lie there."""
    lines = (line for _, line in read_lines(list_file) if not line.startswith("#"))
    in_set = ((line, locate(line, (list_file.parent, root), root, moved=True)) for line in lines)
    return [_absolute(path if path.exists() or not Path(line).exists() else Path(line)) for line, path in in_set]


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
        # The forks' files are relative to the working directory. Inside a folder that was given, that only misleads.
        self.bases: tuple[Path, ...] = (self.home,) if moved else (self.home, Path())
        if isinstance(text := content.get("path"), str) and text not in _NOTHING:
            root = locate(text, self.bases, self.home)
            self.bases = (self.home if moved and not root.exists() else _absolute(root),)
        self.root = self.bases[0]
        # Where some of it is found as written, the rest is missing rather than moved.
        self.by_tail = False
        self.by_tail = moved and not self.any_exists()

    def _texts(self, key: str) -> list[str]:
        texts = self.content[key] if isinstance(self.content[key], list) else [self.content[key]]
        if not all(isinstance(text, str) and text for text in texts):
            raise ValueError(f"{self.file}: `{key}` must be a folder, a list file, or a list of them")
        return texts

    def places(self, key: str) -> tuple[Path, ...]:
        """What a key names. Some of it may not exist."""
        places = []
        for text in self._texts(key):
            beside = (self.home,) if text.lower().endswith(".txt") else ()
            places.append(_absolute(locate(text, self.bases + beside, self.home, moved=self.by_tail)))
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
        if self.moved:
            self._require_one_set(keys, splits)
        return splits

    def _require_one_set(self, keys: dict[str, dict[str, str]], splits: dict[str, dict[str, tuple[Path, ...]]]) -> None:
        """Refuse where the folder that was given may not be the set that its file names."""
        remedy = "mend its paths, give the YAML file to read what it names, or give --layout to go by folder names"
        for place in (place for own in splits.get("train", {}).values() for place in own):
            if not place.resolve().is_relative_to(self.home.resolve()) and not place.is_relative_to(self.home):
                tails = (self.home.joinpath(*place.parts[at:]) for at in range(1, len(place.parts) - 1))
                if twin := next((tail for tail in tails if tail.exists() and not tail.samefile(place)), None):
                    raise ValueError(f"{self.file} names {place}, but {twin} lies beside it; {remedy}")
        origins = set()
        for name in keys.keys() & {"train", "val"} if self.by_tail else ():
            for sensor, key in keys[name].items():
                for text, place in zip(self._texts(key), splits[name][sensor]):
                    origins.add(PureWindowsPath(text).parts[: -len(place.relative_to(self.home).parts) or None])
        if len(origins) > 1:
            raise ValueError(f"{self.file} names folders of several sets that aren't on this machine; {remedy}")

    def require_known_keys(self) -> None:
        """Splits under keys that aren't read would silently give way to the folders' names, or to a hold-out."""
        known = split_keys(self.content)
        if {"train", "val"} <= known.keys():
            return
        used = {key for own in known.values() for key in own.values()}
        for key, value in self.content.items():
            names_split = key not in used and isinstance(value, str) and value and re.search("train|val", key.lower())
            if (key == "<<" and split_keys(value if isinstance(value, dict) else {})) or (
                names_split and locate(value, self.bases, self.home).exists()
            ):
                raise ValueError(f"{self.file}: `{key}` isn't read; use `train`, `val`, `train_ir` and `val_ir`")
