"""VOC XML, with DroneVehicle's, roLabelImg's and KAIST's shapes. A bad file is a ValueError naming the place."""

import math
import re
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from fusedet.data.files import read_bytes
from fusedet.data.labels import Box, from_corner, in_pixels, numbers, outlined
from fusedet.data.limits import MAX_LABEL_BYTES, check_box_count

_SHAPES = (
    ("polygon", "x1 y1 x2 y2 x3 y3 x4 y4"),
    ("robndbox", "cx cy w h angle"),
    ("bndbox", "xmin ymin xmax ymax"),
    ("bndbox", "x y w h"),
)


def _turned_corners(values: list[float], where: str) -> list[float]:
    """roLabelImg turns a box clockwise about its centre."""
    x, y, width, height, angle = values
    if abs(angle) > math.tau + 0.01:
        raise ValueError(f"{where}: the angle {angle:g} looks like degrees; <robndbox> gives radians")
    cos, sin = math.cos(angle), math.sin(angle)
    upright = ((across * width / 2, down * height / 2) for across, down in ((-1, -1), (1, -1), (1, 1), (-1, 1)))
    return [value for u, v in upright for value in (x + u * cos - v * sin, y + u * sin + v * cos)]


def _shaped(name: str, tags: str, values: list[float], where: str) -> Box:
    if len(values) > 4:
        return outlined(name, _turned_corners(values, where) if tags.endswith("angle") else values, where)
    left, top, third, fourth = values
    if tags == "x y w h":
        return Box(name, from_corner(left, top, third, fourth, where), where)
    if left > third or top > fourth:
        shown = ", ".join(f"{tag} {value:g}" for tag, value in zip(tags.split(), values))
        raise ValueError(f"{where}: corners out of order in {shown}; they are swapped, or hold a width and a height")
    return Box(name, in_pixels((left, top, third, fourth), where), where)


def _level(item: Element, tag: str) -> int:
    """A flag's number. Tools also write words here, such as Unspecified."""
    text = item.findtext(tag, "").strip().lower()
    return int(text) if text.isdecimal() else int(text == "true")


def _object(item: Element, where: str) -> Box:
    name = item.findtext("name", "").strip()
    outlines = [(outline, tags) for shape, tags in _SHAPES if (outline := item.find(shape)) is not None]
    if not outlines:
        if item.find("point") is None:
            raise ValueError(f"{where}: has no <bndbox>, <robndbox> or <polygon>")
        return Box(name, None, where)
    outline, tags = next((each for each in outlines if each[0].find(each[1].split()[0]) is not None), outlines[0])
    values = [numbers([outline.findtext(tag, "")], f"{where}, <{tag}>")[0] for tag in tags.split()]
    box = _shaped(name, tags, values, where)
    if not name:
        raise ValueError(f"{where}: has no <name>")
    return box._replace(difficult=_level(item, "difficult") > 0, occlusion=_level(item, "occlusion"))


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
    return [_object(item, f"{path}, object {number}") for number, item in enumerate(items, start=1)]
