"""The label formats: YOLO text, VOC XML, VEDAI text and COCO JSON. A bad file is a ValueError that names the place."""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from fusedet.data.files import IMAGE_EXTENSIONS, read_bytes, read_lines, read_text, split_name
from fusedet.data.limits import MAX_CLASSES, MAX_LABEL_BYTES, check_box_count

LABEL_EXTENSIONS = {"yolo": ".txt", "vedai": ".txt", "voc": ".xml", "coco": ".json"}
NAMES_FILES = ("classes.txt", "classes.names", "obj.names")
_OVERHANG = 0.1  # how far past the frame a normalised value may reach, as converters leave them

Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    """One object as its file gives it."""

    name: str
    corners: Corners | None
    """x1, y1, x2, y2: normalised for YOLO, else in pixels. None for an object that is only a point."""
    where: str
    crowd: bool = False


def _numbers(fields: Iterable[Any], where: str) -> list[float]:
    numbers = []
    for field in fields:
        try:
            number = float(field)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{where}: expected a number, got {str(field)[:40]!r}")
        numbers.append(number)
    return numbers


def _rows(path: str, columns: int, meaning: str) -> Iterable[tuple[list[float], str]]:
    lines = read_lines(path, MAX_LABEL_BYTES)
    check_box_count(path, len(lines))
    for number, line in lines:
        fields, where = line.split(), f"{path}, line {number}"
        if len(fields) != columns:
            raise ValueError(f"{where}: expected {columns} numbers between spaces ({meaning}), got {line[:80]!r}")
        yield _numbers(fields, where), where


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


def read_yolo(path: str) -> list[Box]:
    boxes = []
    for (label, x, y, width, height), where in _rows(path, 5, "class, centre x, centre y, width, height"):
        if max(x, y, width, height) > 1 + _OVERHANG:
            raise ValueError(
                f"{where}: {x:g} {y:g} {width:g} {height:g} look like pixels; YOLO coordinates are normalised to 0..1"
            )
        if min(x, y) < -_OVERHANG or min(width, height) < 0:
            raise ValueError(f"{where}: negative coordinates or size in {x:g} {y:g} {width:g} {height:g}")
        boxes.append(
            Box(_class_id(label, where), (x - width / 2, y - height / 2, x + width / 2, y + height / 2), where)
        )
    return boxes


def read_vedai(path: str) -> list[Box]:
    rows = _rows(path, 14, "centre x, y, angle, class, two flags, four x, four y")
    return [Box(_class_id(row[3], where), _enclosing(row[6:10], row[10:14]), where) for row, where in rows]


def _voc_corners(item: Element, where: str) -> Corners | None:
    for shape, tags in (("polygon", "x1 y1 x2 y2 x3 y3 x4 y4"), ("bndbox", "xmin ymin xmax ymax")):
        if (outline := item.find(shape)) is not None:
            values = [_numbers([outline.findtext(tag, "")], f"{where}, <{tag}>")[0] for tag in tags.split()]
            return _in_pixels(_enclosing(values[0::2], values[1::2]), where)
    if item.find("point") is None:
        raise ValueError(f"{where}: has no <bndbox> or <polygon>")
    return None


def read_voc(path: str) -> list[Box]:
    content = read_bytes(path, MAX_LABEL_BYTES)
    if not content.strip(b"\xef\xbb\xbf \t\r\n"):
        return []
    try:
        items = list(ElementTree.fromstring(content.lstrip()).iter("object"))
    except DefusedXmlException:
        raise ValueError(f"{path}: XML entities are not allowed") from None
    except (ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path}: malformed XML: {error}") from None
    check_box_count(path, len(items))
    boxes = []
    for number, item in enumerate(items, start=1):
        where, name = f"{path}, object {number}", item.findtext("name", "").strip()
        corners = _voc_corners(item, where)
        if corners and not name:
            raise ValueError(f"{where}: has no <name>")
        boxes.append(Box(name, corners, where))
    return boxes


FILE_READERS: dict[str, Callable[[str], list[Box]]] = {"yolo": read_yolo, "vedai": read_vedai, "voc": read_voc}


def listed_stem(text: str) -> str:
    """The stem of an image that a list names by stem, file name or either system's path."""
    name = PureWindowsPath(text).name
    stem, extension = split_name(name)
    return stem if extension in IMAGE_EXTENSIONS | {".npy", ".xml", ".txt"} else split_name(name + ".")[0]


def _category_name(category: dict[str, Any], path: Path) -> str:
    if category["name"] is None or not (name := " ".join(str(category["name"]).split())):
        raise ValueError(f"{path}: category {category['id']} has no name")
    return name


class CocoFile:
    """A COCO annotation file: its classes in order of id, and each image's boxes by stem."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads(read_text(path))
            categories = sorted(content["categories"], key=lambda item: item["id"])
            self.names = {item["id"]: _category_name(item, path) for item in categories}
            stems = {item["id"]: listed_stem(item["file_name"]) for item in content["images"]}
            self.sizes = {stems[item["id"]]: (item.get("width"), item.get("height")) for item in content["images"]}
            self.annotations: dict[str, list[dict[str, Any]]] = {stem: [] for stem in stems.values()}
            if len(self.annotations) < len(content["images"]):
                raise ValueError(f"{path}: two of its images share an id or a stem")
            for item in content.get("annotations", []):
                if item["image_id"] not in stems:
                    raise ValueError(f"{path}, annotation {item.get('id')}: no image has id {item['image_id']!r}")
                self.annotations[stems[item["image_id"]]].append(item)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path}: malformed JSON: {error}") from None
        except KeyError as error:
            raise ValueError(f"{path}: not COCO annotations: the key {error} is missing") from None
        except TypeError as error:
            raise ValueError(f"{path}: not COCO annotations: {error}") from None

    def read(self, stem: str) -> list[Box]:
        check_box_count(f"{self.path}, image {stem}", len(self.annotations[stem]))
        boxes = []
        for item in self.annotations[stem]:
            where, bbox = f"{self.path}, annotation {item.get('id')} of {stem}", item.get("bbox")
            if not isinstance(bbox, list) or len(bbox) != 4:
                raise ValueError(f"{where}: bbox must be [x, y, width, height]")
            x, y, width, height = _numbers(bbox, where)
            category = item.get("category_id")
            if not isinstance(category, int | float | str) or category not in self.names:
                raise ValueError(f"{where}: no category has id {category!r}")
            crowd = item.get("iscrowd") in (1, "1")
            boxes.append(Box(self.names[category], _in_pixels((x, y, x + width, y + height), where), where, crowd))
        return boxes
