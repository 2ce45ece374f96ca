"""Which of the labels' images and classes a file of detections means. What could be read two ways is refused."""

from collections.abc import Iterable
from typing import Any

from fusedet.data.classes import class_key
from fusedet.data.labels import listed_stem
from fusedet.data.problems import log, some_of
from fusedet.evaluation.labels import Labels
from fusedet.evaluation.results import Results

IMAGE_IDS = ("id", "stem")


def _some(values: Iterable[Any]) -> str:
    return some_of(list(map(repr, values)))


def _plain(key: Any) -> str:
    """7, 7.0, "7" and "007" are one id."""
    text = str(int(key) if isinstance(key, float) and key.is_integer() else key)
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _read_as(keys: Iterable[Any], table: dict[Any, str]) -> dict[Any, str | None]:
    """By its exact key, else by its number if no two in the table share one."""
    plain = {_plain(key): value for key, value in table.items()}
    plain = plain if len(plain) == len(table) else {}
    return {key: table.get(key, plain.get(_plain(key))) for key in keys}


def _by_stem(results: Results, labels: Labels) -> dict[Any, str | None]:
    named = list(results.listed.annotations if results.listed else dict.fromkeys(results.images))
    if named and labels.images.keys().isdisjoint(named):
        raise ValueError(
            f"{results.path} is of the images {_some(named)}, and none of them is among those of {labels.path}: "
            f"{_some(labels.images)}"
        )
    if extra := [stem for stem in named if stem not in labels.images]:
        log.warning(
            "images of %s that aren't in this split, left out (%d): %s", results.path, len(extra), some_of(extra)
        )
    if results.listed and (absent := [stem for stem in labels.images if stem not in results.listed.annotations]):
        log.warning(
            "images that %s lacks, whose objects count as missed (%d): %s", results.path, len(absent), some_of(absent)
        )
    return {stem: stem for stem in named}


def stems_of(results: Results, labels: Labels, image_ids: str | None) -> dict[Any, str | None]:
    """An `image_id` is the labels' id, as COCO means it, or the file's stem, as YOLO trainers write it."""
    if image_ids not in (None, *IMAGE_IDS):
        raise ValueError(f"--image-ids must be {' or '.join(IMAGE_IDS)}, got {image_ids!r}")
    if results.by_stem:
        return _by_stem(results, labels)
    keys, in_text = list(dict.fromkeys(results.images)), results.categories[:1] == [None]
    if (in_text or image_ids == "id") and not labels.image_ids:
        raise ValueError(f"{results.path} numbers its images, and only a COCO labels file says which is which")
    names = {key: listed_stem(key) if isinstance(key, str) else key for key in keys}
    by_name = _read_as(names.values(), {stem: stem for stem in labels.images})
    readings = {"id": _read_as(keys, labels.image_ids), "stem": {key: by_name[name] for key, name in names.items()}}
    if chosen := "id" if in_text else image_ids:
        readings = {chosen: readings[chosen]}
    whole = [reading for reading in readings.values() if None not in reading.values()]
    if not whole:
        nearest = min(([key for key in keys if reading[key] is None] for reading in readings.values()), key=len)
        ids = f"the ids {_some(labels.image_ids)} and " if labels.image_ids else "no ids, and "
        raise ValueError(
            f"{results.path}: {len(nearest):,} of its {len(keys):,} image ids match no image: "
            f"{_some(key + 1 if in_text else key for key in nearest)}. {labels.path} has {ids}the stems "
            f"{_some(labels.images)}. Give the labels, or the split, that the detections were made for"
        )
    if whole[0] != whole[-1]:
        raise ValueError(
            f"{results.path}: its image ids fit both the ids in {labels.path} and the files' stems, which are other "
            "images; give --image-ids id or --image-ids stem"
        )
    return whole[0]


def _by_position(results: Results, labels: Labels, keys: list[Any], first: int | None) -> dict[Any, str | None]:
    order = list(labels.category_ids.values()) or labels.classes
    readings = [_read_as(keys, dict(enumerate(order, start))) for start in ((0, 1) if first is None else (first,))]
    whole = [reading for reading in readings if None not in reading.values()]
    if len(whole) != 1:
        fault = "could count from 0 or from 1; give --first-category" if whole else "don't fit them"
        raise ValueError(
            f"{labels.path} has the classes {some_of(order, 10)}, and the category ids {_some(sorted(keys, key=str))} "
            f"of {results.path} {fault}"
        )
    log.warning("category ids are read as %s", some_of([f"{key}: {name}" for key, name in whole[0].items()], 10))
    return whole[0]


def names_of(results: Results, labels: Labels, first_category: int | None) -> dict[Any, str | None]:
    """A `category_id` is a name, the labels' id or, where they have none, a place in their class list."""
    keys = list(dict.fromkeys(results.categories))
    if keys == [None]:
        return {None: labels.classes[0] if len(labels.classes) == 1 else "person"}
    if results.listed:
        return {name: name for name in results.listed.names.values()}
    known = set(map(class_key, labels.classes))
    if not keys or any(isinstance(key, str) and not key.isdecimal() and class_key(key) in known for key in keys):
        return {key: str(key) for key in keys}
    if first_category is not None or not labels.category_ids:
        return _by_position(results, labels, keys, first_category)
    names = _read_as(keys, labels.category_ids)
    if unknown := [key for key, name in names.items() if name is None]:
        listed = some_of([f"{key}: {name}" for key, name in labels.category_ids.items()], 10)
        raise ValueError(
            f"{results.path} has the category ids {_some(unknown)}, and {labels.path} has only {listed}. If they are "
            "places in that list, say from where they count with --first-category"
        )
    return names
