"""The label files: YOLO, DOTA, VEDAI and KAIST text, and VOC XML. A bad file is a ValueError naming the place."""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import PureWindowsPath
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from fusedet.data.files import IMAGE_EXTENSIONS, read_bytes, read_lines, split_name
from fusedet.data.limits import MAX_CLASSES, MAX_LABEL_BYTES, check_box_count

LABEL_EXTENSIONS = {"yolo": ".txt", "dota": ".txt", "bbgt": ".txt", "vedai": ".txt", "voc": ".xml", "coco": ".json"}
NAMES_FILES = ("classes.txt", "classes.names", "obj.names")
_OVERHANG = 0.1  # how far past the frame a normalised value may reach, as converters leave them
_DOTA_HEADER = ("imagesource:", "gsd:")
_BBGT_HEADER = "% bbGt"
_XML_SHAPES = (
    ("polygon", "x1 y1 x2 y2 x3 y3 x4 y4"),
    ("robndbox", "cx cy w h angle"),
    ("bndbox", "xmin ymin xmax ymax"),
    ("bndbox", "x y w h"),
)

Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    """One object as its file gives it."""

    name: str
    corners: Corners | None
    """x1, y1, x2, y2: normalised for YOLO, else in pixels. None for an object that is only a point."""
    where: str
    crowd: bool = False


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


def _enclosing(xs: list[float], ys: list[float]) -> Corners:
    return min(xs), min(ys), max(xs), max(ys)


def _in_pixels(corners: Corners, where: str) -> Corners:
    x1, y1, x2, y2 = corners
    if 0 <= x1 < x2 <= 1 and 0 <= y1 < y2 <= 1 and (x2 - x1) * (y2 - y1) < 1:
        raise ValueError(f"{where}: {x1:g} {y1:g} {x2:g} {y2:g} look normalised; this format's are in pixels")
    return corners


def from_corner(x: float, y: float, width: float, height: float, where: str) -> Corners:
    if min(width, height) < 0:
        raise ValueError(f"{where}: negative size in {x:g} {y:g} {width:g} {height:g}")
    return _in_pixels((x, y, x + width, y + height), where)


def _yolo_corners(values: list[float], where: str) -> Corners:
    # A turned box's corner can lie far outside the frame.
    low, high = (-_OVERHANG, 1 + _OVERHANG) if len(values) == 4 else (-0.99, 1.99)
    if max(values) > high or min(values) < low or (len(values) == 4 and min(values[2:]) < 0):
        shown = " ".join(f"{value:g}" for value in values[:8])
        if max(values) > high:
            raise ValueError(f"{where}: {shown} look like pixels; YOLO coordinates are normalised to 0..1")
        raise ValueError(f"{where}: negative coordinates or size in {shown}")
    if len(values) > 4:
        return _enclosing(values[0::2], values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def read_yolo(path: str) -> list[Box]:
    expected = (
        "5 numbers between spaces (class, centre x, centre y, width, height), or a class and four or more corners"
    )
    boxes = []
    for fields, where in _rows(path, lambda count: count == 5 or (count >= 9 and count % 2 == 1), expected):
        label, *values = numbers(fields, where)
        corners = _yolo_corners(values, where)
        boxes.append(Box(_class_id(label, where), corners, where))
    return boxes


def read_dota(path: str) -> list[Box]:
    boxes = []
    for fields, where in _rows(path, lambda count: count >= 9, "four corners in pixels, then a name", *_DOTA_HEADER):
        values, name = numbers(fields[:8], where), fields[8:-1] if fields[9:] and fields[-1].isdecimal() else fields[8:]
        boxes.append(Box(" ".join(name), _in_pixels(_enclosing(values[0::2], values[1::2]), where), where))
    return boxes


def read_bbgt(path: str) -> list[Box]:
    boxes = []
    for (name, *fields), where in _rows(path, lambda count: count >= 5, "a name, then x, y, width, height", "%"):
        x, y, width, height, *flags = numbers(fields, where)  # occlusion, the visible part's box, ignore, angle
        boxes.append(Box(name, from_corner(x, y, width, height, where), where, crowd=flags[5:6] == [1]))
    return boxes


def read_vedai(path: str) -> list[Box]:
    expected = "14 numbers between spaces (centre x, y, angle, class, two flags, four x, four y)"
    rows = ((numbers(fields, where), where) for fields, where in _rows(path, lambda count: count == 14, expected))
    return [Box(_class_id(row[3], where), _enclosing(row[6:10], row[10:14]), where) for row, where in rows]


def text_format(path: str) -> str | None:
    """The reader for a text file of labels, by its first line. None if it has none."""
    for _, line in read_lines(path, MAX_LABEL_BYTES):
        if line.startswith(_BBGT_HEADER):
            return "bbgt"
        if not line.startswith("#"):
            return "dota" if line.startswith(_DOTA_HEADER) or re.match(r"(?:[-+.\de]+\s+){8}[^\W\d]", line) else "yolo"
    return None


def _xml_outline(tags: str, values: list[float], where: str) -> Corners:
    if tags == "x y w h":
        x, y, width, height = values
        return from_corner(x, y, width, height, where)
    if tags.endswith("angle"):
        x, y, width, height, angle = values
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
        across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
        values = [x - across, y - down, x + across, y + down]
    elif len(values) == 4 and (values[0] > values[2] or values[1] > values[3]):
        shown = ", ".join(f"{tag} {value:g}" for tag, value in zip(tags.split(), values))
        raise ValueError(f"{where}: corners out of order in {shown}; they are swapped, or hold a width and a height")
    return _in_pixels(_enclosing(values[0::2], values[1::2]), where)


def _voc_corners(item: Element, where: str) -> Corners | None:
    outlines = [(outline, tags) for shape, tags in _XML_SHAPES if (outline := item.find(shape)) is not None]
    if not outlines:
        if item.find("point") is None:
            raise ValueError(f"{where}: has no <bndbox>, <robndbox> or <polygon>")
        return None
    outline, tags = next((each for each in outlines if each[0].find(each[1].split()[0]) is not None), outlines[0])
    values = [numbers([outline.findtext(tag, "")], f"{where}, <{tag}>")[0] for tag in tags.split()]
    return _xml_outline(tags, values, where)


def _require_background(root: Element, path: str) -> None:
    """A file with no <object> is a frame with nothing in it only if it is VOC."""
    shapes = (each.tag for each in root.iter() if re.search("box|polygon|object|xmin", each.tag, re.IGNORECASE))
    odd = next((tag for tag in shapes if tag != "objects"), None)
    if odd or (root.tag.lower() != "annotation" and (len(root) or root.attrib)):
        raise ValueError(f"{path}: not VOC XML: it has <{odd or root.tag}>, and no <object> in an <annotation>")


def read_voc(path: str) -> list[Box]:
    content = read_bytes(path, MAX_LABEL_BYTES)
    if not content.strip(b"\xef\xbb\xbf \t\r\n"):
        return []
    try:
        root = ElementTree.fromstring(content.lstrip())
    except DefusedXmlException:
        raise ValueError(f"{path}: XML entities are not allowed") from None
    except (ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path}: malformed XML: {error}") from None
    items = list(root.iter("object"))
    check_box_count(path, len(items))
    if not items:
        _require_background(root, path)
    boxes = []
    for number, item in enumerate(items, start=1):
        where, name = f"{path}, object {number}", item.findtext("name", "").strip()
        corners = _voc_corners(item, where)
        if corners and not name:
            raise ValueError(f"{where}: has no <name>")
        boxes.append(Box(name, corners, where))
    return boxes


FILE_READERS: dict[str, Callable[[str], list[Box]]] = {
    "yolo": read_yolo,
    "dota": read_dota,
    "bbgt": read_bbgt,
    "vedai": read_vedai,
    "voc": read_voc,
}


def listed_stem(text: str) -> str:
    """The stem of an image that a list names by stem, file name or either system's path."""
    name = PureWindowsPath(text).name
    stem, extension = split_name(name)
    return stem if extension in IMAGE_EXTENSIONS | {".npy", ".xml", ".txt"} else split_name(name + ".")[0]
