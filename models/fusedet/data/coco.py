"""COCO's JSON labels, and KAIST's dialect of them. A bad file is a ValueError that names the place."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

from fusedet.data.files import read_text
from fusedet.data.labels import Box, from_corner, listed_stem, numbers, outlined
from fusedet.data.limits import check_box_count


def _category_name(category: dict[str, Any], path: Path) -> str:
    if category["name"] is None or not (name := " ".join(str(category["name"]).split())):
        raise ValueError(f"{path}: category {category['id']} has no name")
    return name


def _stem(image: dict[str, Any]) -> str:
    if "im_name" in image and "file_name" not in image:  # set06/V000/I00019
        return listed_stem("_".join(PureWindowsPath(image["im_name"]).parts))
    return listed_stem(image["file_name"])


def _corners(item: dict[str, Any], where: str) -> tuple[float, ...] | None:
    """An oriented box: our "corners", or the one polygon of four points that converters of DOTA write."""
    points = item.get("corners")
    if points is None:
        match item.get("segmentation"):
            case [list(points)] if len(points) == 8 or (len(points) == 10 and points[:2] == points[8:]):
                points = points[:8]
            case _:
                return None
    if isinstance(points, list) and all(isinstance(point, list) and len(point) == 2 for point in points):
        points = [value for point in points for value in point]
    if not isinstance(points, list) or len(points) != 8:
        raise ValueError(f"{where}: corners must be the x and y of four points")
    return outlined("", numbers(points, where), where).corners


class CocoFile:
    """A COCO annotation file: its classes in order of id, and each image's boxes by stem."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads(read_text(path))
            categories = sorted(content["categories"], key=lambda item: item["id"])
            self.names = {item["id"]: _category_name(item, path) for item in categories}
            self.stems = stems = {item["id"]: _stem(item) for item in content["images"]}
            self.kaist = any("file_name" not in item for item in content["images"])
            self._sizes = {stems[item["id"]]: (item.get("width"), item.get("height")) for item in content["images"]}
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

    def size(self, stem: str) -> tuple[float, float] | None:
        """The width and height that the file declares for an image, if it does."""
        width, height = numbers((side or 0 for side in self._sizes[stem]), f"{self.path}, the size of {stem}")
        return (width, height) if min(width, height) > 0 else None

    def read(self, stem: str) -> list[Box]:
        check_box_count(f"{self.path}, image {stem}", len(self.annotations[stem]))
        boxes = []
        for item in self.annotations[stem]:
            where, bbox = f"{self.path}, annotation {item.get('id')} of {stem}", item.get("bbox")
            if not isinstance(bbox, list) or len(bbox) != 4:
                raise ValueError(f"{where}: bbox must be [x, y, width, height]")
            x, y, width, height = numbers(bbox, where)
            category = item.get("category_id")
            if not isinstance(category, int | float | str) or category not in self.names:
                raise ValueError(f"{where}: no category has id {category!r}")
            crowd = any(item.get(flag) in (1, "1") for flag in ("iscrowd", "ignore"))
            difficult, occlusion = numbers((item.get(flag) or 0 for flag in ("difficult", "occlusion")), where)
            bounds, corners = from_corner(x, y, width, height, where), _corners(item, where)
            boxes.append(Box(self.names[category], bounds, where, crowd, corners, difficult > 0, int(occlusion)))
        return boxes
