"""The label files in text: YOLO, DOTA, VEDAI and KAIST. A bad file is a ValueError naming the place."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from fusedet.data.files import IMAGE_EXTENSIONS, read_lines, split_name
from fusedet.data.limits import MAX_CLASSES, MAX_LABEL_BYTES, check_box_count

LABEL_EXTENSIONS = {"yolo": ".txt", "dota": ".txt", "bbgt": ".txt", "vedai": ".txt", "voc": ".xml", "coco": ".json"}
NAMES_FILES = ("classes.txt", "classes.names", "obj.names")
_OVERHANG = 0.1  # how far past the frame a normalised value may reach, as converters leave them
_DOTA_HEADER = ("imagesource:", "gsd:")
_BBGT_HEADER = "% bbGt"

Bounds = tuple[float, float, float, float]


class Box(NamedTuple):
    """One object as its file gives it."""

    name: str
    bounds: Bounds | None
    """x1, y1, x2, y2: normalised for YOLO, else in pixels. None for an object that is only a point."""
    where: str
    crowd: bool = False
    """A region to ignore: COCO's `iscrowd`, or KAIST's `ignore`."""
    corners: tuple[float, ...] | None = None
    """x, y of an oriented box's four corners, or of a YOLO polygon's more, in the units of `bounds`."""
    difficult: bool = False
    occlusion: int = 0
    """KAIST's: 0 for none, 1 for partial and 2 for heavy."""


def numbers(fields: Iterable[Any], where: str) -> list[float]:
    values = []
    for field in fields:
        try:
            number = float(field)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{where}: expected a number, got {str(field)[:40]!r}")
        values.append(number)
    return values


def _rows(path: str, fits: Callable[[int], bool], expected: str, *headers: str) -> Iterable[tuple[list[str], str]]:
    lines = read_lines(path, MAX_LABEL_BYTES)
    check_box_count(path, len(lines))
    for number, line in lines:
        if not line.startswith(("#", *headers)):
            fields, where = line.split(), f"{path}, line {number}"
            if not fits(len(fields)):
                raise ValueError(f"{where}: expected {expected}, got {line[:80]!r}")
            yield fields, where


def _class_id(number: float, where: str) -> str:
    if not (number.is_integer() and 0 <= number < MAX_CLASSES):
        raise ValueError(f"{where}: the class must be a whole number from 0 to {MAX_CLASSES - 1}, got {number:g}")
    return str(int(number))


def in_pixels(bounds: Bounds, where: str) -> Bounds:
    x1, y1, x2, y2 = bounds
    if 0 <= x1 < x2 <= 1 and 0 <= y1 < y2 <= 1 and (x2 - x1) * (y2 - y1) < 1:
        raise ValueError(f"{where}: {x1:g} {y1:g} {x2:g} {y2:g} look normalised; this format's are in pixels")
    return bounds


def from_corner(x: float, y: float, width: float, height: float, where: str) -> Bounds:
    if min(width, height) < 0:
        raise ValueError(f"{where}: negative size in {x:g} {y:g} {width:g} {height:g}")
    return in_pixels((x, y, x + width, y + height), where)


def outlined(name: str, points: Sequence[float], where: str, *, pixels: bool = True) -> Box:
    """An object given by the x, y of its outline's points. Four are put in clockwise turn, from the first."""
    xs, ys = points[0::2], points[1::2]
    bounds = min(xs), min(ys), max(xs), max(ys)
    if len(xs) == 4:
        angles = [math.atan2(y - sum(ys) / 4, x - sum(xs) / 4) for x, y in zip(xs, ys)]
        turn = sorted(range(4), key=lambda corner: (angles[corner] - angles[0]) % math.tau)
        points = [value for corner in turn for value in (xs[corner], ys[corner])]
    return Box(name, in_pixels(bounds, where) if pixels else bounds, where, corners=tuple(points))


def _yolo_box(name: str, values: list[float], where: str) -> Box:
    # A turned box's corner can lie far outside the frame.
    low, high = (-_OVERHANG, 1 + _OVERHANG) if len(values) == 4 else (-0.99, 1.99)
    if max(values) > high or min(values) < low or (len(values) == 4 and min(values[2:]) < 0):
        shown = " ".join(f"{value:g}" for value in values[:8])
        if max(values) > high:
            raise ValueError(f"{where}: {shown} look like pixels; YOLO coordinates are normalised to 0..1")
        raise ValueError(f"{where}: negative coordinates or size in {shown}")
    if len(values) > 4:
        return outlined(name, values, where, pixels=False)
    x, y, width, height = values
    return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), where)


def read_yolo(path: str) -> list[Box]:
    expected = (
        "5 numbers between spaces (class, centre x, centre y, width, height), or a class and four or more corners"
    )
    boxes = []
    for fields, where in _rows(path, lambda count: count == 5 or (count >= 9 and count % 2 == 1), expected):
        label, *values = numbers(fields, where)
        boxes.append(_yolo_box(_class_id(label, where), values, where))
    return boxes


def read_dota(path: str) -> list[Box]:
    boxes = []
    for fields, where in _rows(path, lambda count: count >= 9, "four corners in pixels, then a name", *_DOTA_HEADER):
        *name, difficult = fields[8:] if fields[9:] and fields[-1].isdecimal() else [*fields[8:], "0"]
        box = outlined(" ".join(name), numbers(fields[:8], where), where)
        boxes.append(box._replace(difficult=int(difficult) > 0))
    return boxes


def read_bbgt(path: str) -> list[Box]:
    boxes = []
    for (name, *fields), where in _rows(path, lambda count: count >= 5, "a name, then x, y, width, height", "%"):
        x, y, width, height, *flags = numbers(fields, where)  # occlusion, the visible part's box, ignore, angle
        bounds, occlusion = from_corner(x, y, width, height, where), int(flags[0]) if flags else 0
        boxes.append(Box(name, bounds, where, crowd=flags[5:6] == [1], occlusion=occlusion))
    return boxes


def read_vedai(path: str) -> list[Box]:
    expected = "14 numbers between spaces (centre x, y, angle, class, two flags, four x, four y)"
    boxes = []
    for fields, where in _rows(path, lambda count: count == 14, expected):
        row = numbers(fields, where)
        points = [value for corner in zip(row[6:10], row[10:14]) for value in corner]
        boxes.append(outlined(_class_id(row[3], where), points, where))
    return boxes


def text_format(path: str) -> str | None:
    """The reader for a text file of labels, by its first line. None if it has none."""
    for _, line in read_lines(path, MAX_LABEL_BYTES):
        if line.startswith(_BBGT_HEADER):
            return "bbgt"
        if not line.startswith("#"):
            return "dota" if line.startswith(_DOTA_HEADER) or re.match(r"(?:[-+.\de]+\s+){8}[^\W\d]", line) else "yolo"
    return None


def listed_stem(text: str) -> str:
    """The stem of an image that a list names by stem, file name or either system's path."""
    name = PureWindowsPath(text).name
    stem, extension = split_name(name)
    return stem if extension in IMAGE_EXTENSIONS | {".npy", ".xml", ".txt"} else split_name(name + ".")[0]
