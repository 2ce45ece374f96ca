"""Telling whose frames a folder or a file holds from its name, and finding the other sensor's twin of it."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fusedet.data.files import IMAGE_EXTENSIONS, entries, stems_in

SENSORS = ("thermal", "rgb")  # in order of whose labels count by default: RGB boxes miss much at night
_OWN_NAMES = {"rgb": "visible|rgb|vi|vis|images_?rgb", "thermal": "infrared|ir|thermal|lwir|trm|images_?ir"}
SENSOR_NAMES = {"rgb": f"{_OWN_NAMES['rgb']}|images", "thermal": _OWN_NAMES["thermal"]}
_ENDING = re.compile(
    rf"(.+?)[_-](?:(?P<rgb>co|w|v|{_OWN_NAMES['rgb']})|(?P<thermal>previewdata|t|{_OWN_NAMES['thermal']}))",
    re.IGNORECASE,
)
_DEEPEST = 4


def other_than(sensor: str) -> str:
    return SENSORS[sensor == SENSORS[0]]


def split_ending(stem: str) -> tuple[str, str | None]:
    """A stem less any sensor's ending, such as `_ir`, and that sensor."""
    match = _ENDING.fullmatch(stem)
    return (match[1], match.lastgroup) if match else (stem, None)


def sensor_called(name: str) -> str | None:
    """The sensor that a folder's name gives. `images` gives none: alone, it may be either's."""
    return next((s for s, names in _OWN_NAMES.items() if re.fullmatch(rf"(?:{names})\d?", name, re.IGNORECASE)), None)


def holds_both_sensors(folder: Path) -> bool:
    """Whether files in one folder pair up by their endings."""
    stems = [split_ending(stem) for stem in stems_in(folder, IMAGE_EXTENSIONS)]
    thermal = {stem for stem, sensor in stems if sensor == "thermal"}
    return any(stem in thermal for stem, sensor in stems if sensor != "thermal")


def _steps(folder: Path, root: Path) -> list[Path]:
    """A folder and those above it that belong to the set, from the innermost."""
    steps = [folder, *folder.parents]
    return steps[: steps.index(root) + 1] if root in steps else steps[:_DEEPEST]


def _beside(step: Path) -> list[Path]:
    found = entries(step.parent) if os.access(step.parent, os.R_OK) else ()
    return sorted(Path(entry.path) for entry in found if entry.is_dir() and entry.name != step.name)


def _renamed(step: Path, sensor: str) -> Iterator[Path]:
    """The folders beside one whose names differ from it only in the sensor: `train_ir` for `train_rgb`."""
    for own in re.finditer(rf"(?<![a-z])(?:{SENSOR_NAMES[sensor]})(?![a-z])", step.name, re.IGNORECASE):
        before, after = re.escape(step.name[: own.start()]), re.escape(step.name[own.end() :])
        name = re.compile(f"{before}(?:{SENSOR_NAMES[other_than(sensor)]}){after}", re.IGNORECASE)
        yield from (other for other in _beside(step) if name.fullmatch(other.name))


def with_twin(folder: Path, root: Path) -> dict[str, Path]:
    """By sensor, a folder of images and its twin by name. Empty if it has none."""
    if holds_both_sensors(folder):
        return dict.fromkeys(SENSORS, folder)
    for step in _steps(folder, root):
        for sensor in SENSORS:
            twins = {other.name: other / folder.relative_to(step) for other in _renamed(step, sensor)}
            twins = {name: twin for name, twin in twins.items() if twin.is_dir()}
            likeliest = [twin for name, twin in twins.items() if name.lower() != "images"] or list(twins.values())
            if len(likeliest) > 1:
                raise ValueError(f"{folder}: its twin may be {' or '.join(map(str, likeliest))}; name it in a YAML")
            if likeliest:
                return {sensor: folder, other_than(sensor): likeliest[0]}
    return {}


def lone_sensor(folder: Path, root: Path, given: str | None) -> str:
    """Whose frames a folder with no twin holds."""
    return next(filter(None, (sensor_called(step.absolute().name) for step in _steps(folder, root))), given or "rgb")


def require_alone(folder: Path, sensor: str, root: Path, own: Collection[Path]) -> None:
    """Refuse to take half of a paired set for a whole one. `own` are all the image folders of the set."""
    stems = set(stems_in(folder, IMAGE_EXTENSIONS))
    marks = {stem: split_ending(stem)[1] or sensor_called(re.split("[_-]", stem)[0]) for stem in stems}
    foreign = sorted(stem for stem, mark in marks.items() if mark == other_than(sensor))
    if 4 * len(foreign) > len(stems):
        raise ValueError(
            f"{folder}: {foreign[0]} is named as a {other_than(sensor)} frame, but has no partner. Give pairs the same "
            "stem before the sensor's ending, or give --sensor for a set of one sensor"
        )
    for step in (step for step in _steps(folder, root) if step != root):
        for other in _beside(step):
            twin = other / folder.relative_to(step)
            if twin in own or other.name.lower().startswith(("train", "val", "test")):
                continue
            alike = twin.is_dir() and os.access(twin, os.R_OK) and stems.intersection(stems_in(twin, IMAGE_EXTENSIONS))
            if alike or sensor_called(other.name) == other_than(sensor):
                raise ValueError(
                    f"{folder}: found no twin of it, but {other} may be the other sensor's. Arrange the two alike and "
                    f"call them visible and infrared, or name both in a YAML file; --sensor {sensor} reads it alone"
                )
