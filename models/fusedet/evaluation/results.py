"""Reading any tool's detections: COCO's results list, a whole COCO file with scores, or KAIST's text."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusedet.boxes import ORIENTED_COORDINATES, as_kind, enclosing
from fusedet.data.coco import CocoFile
from fusedet.data.files import read_lines, read_text
from fusedet.data.labels import listed_stem, numbers

RESULT_ENDINGS = (".json", ".txt")


class Results(NamedTuple):
    path: Path
    images: list[Any]
    """Each detection's image: its id, or its stem if `by_stem`."""
    categories: list[Any]
    """Each one's category: its id or its name. None in KAIST's text, which is all of people."""
    boxes: np.ndarray
    scores: np.ndarray
    by_stem: bool = False
    listed: CocoFile | None = None
    """The file's own list of images and categories."""


def _kaist_text(path: Path) -> Results:
    rows = []
    for number, line in read_lines(path):
        fields, where = line.replace(",", " ").split(), f"{path}, line {number}"
        if len(fields) != 6 or not (row := numbers(fields, where))[0].is_integer() or row[0] < 1:
            raise ValueError(f"{where}: expected KAIST's image from 1, x, y, width, height, score; got {line[:80]!r}")
        rows.append([int(row[0]) - 1, *_upright(row[1:5], where), row[5]])
    table = np.array(rows).reshape(-1, 6)
    return Results(path, [row[0] for row in rows], [None] * len(rows), table[:, 1:5], table[:, 5])


def _upright(bbox: Any, where: str) -> list[float]:
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"{where}: bbox must be [x, y, width, height]")
    x, y, width, height = numbers(bbox, where)
    if min(width, height) < 0:
        raise ValueError(f"{where}: negative size in {x:g} {y:g} {width:g} {height:g}")
    return [x, y, x + width, y + height]


def _row(item: dict[str, Any], where: str) -> list[float]:
    """Corners are "corners" as we write them, or "poly" as other tools do."""
    if (points := item.get("corners") or item.get("poly")) is None:
        return _upright(item.get("bbox"), where)
    if len(flat := np.array(points, object).ravel()) != ORIENTED_COORDINATES:
        raise ValueError(f"{where}: corners must be the x and y of four points")
    return numbers(flat, where)


def _key(item: dict[str, Any], name: str, where: str) -> Any:
    if not isinstance(item.get(name), int | float | str):
        hint = "; labels come second, after the detections" if name == "score" else ""
        raise ValueError(f"{where}: has no {name}{hint}")
    return item[name]


def _from_items(path: Path, items: list[Any]) -> Results:
    images, categories, rows, scores = [], [], [], []
    by_stem = bool(items) and all(isinstance(item, dict) and isinstance(item.get("file_name"), str) for item in items)
    for number, item in enumerate(items, start=1):
        where = f"{path}, detection {number}"
        if not isinstance(item, dict):
            raise ValueError(f"{where}: expected image_id, category_id, bbox and score, got {str(item)[:80]}")
        images.append(listed_stem(item["file_name"]) if by_stem else _key(item, "image_id", where))
        categories.append(_key(item, "category_id", where))
        rows.append(_row(item, where))
        scores += numbers([_key(item, "score", where)], where)
    if len(set(map(len, rows))) > 1:
        rows = [as_kind(np.array(row), "oriented").tolist() for row in rows]
    return Results(path, images, categories, np.array(rows) if rows else np.zeros((0, 4)), np.array(scores), by_stem)


def _from_json(path: Path) -> Results:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path}: malformed JSON: {error}") from None
    if not isinstance(items := content.get("annotations") if isinstance(content, dict) else content, list):
        raise ValueError(f"{path}: not COCO results, which are a list of image_id, category_id, bbox and score")
    if isinstance(content, list) or not {"images", "categories"} <= content.keys():
        return _from_items(path, items)
    file = CocoFile(path)
    stems = {item["image_id"]: stem for stem, own in file.annotations.items() for item in own}
    results = _from_items(path, items)
    if unnamed := [category for category in results.categories if category not in file.names]:
        raise ValueError(f"{path}: no category has id {unnamed[0]!r}")
    images, names = [stems[item["image_id"]] for item in items], [file.names[each] for each in results.categories]
    return results._replace(images=images, categories=names, by_stem=True, listed=file)


def read_results(path: Path) -> Results:
    results = _kaist_text(path) if path.suffix.lower() == ".txt" else _from_json(path)
    if len(results.boxes) and np.abs(enclosing(results.boxes)).max() <= 2:
        raise ValueError(f"{path}: the boxes look normalised; they must be in pixels")
    return results
