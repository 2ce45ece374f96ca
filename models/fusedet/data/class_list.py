"""Deciding a set's class list, which all its splits share."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fusedet.data.classes import ClassMap, class_key, select
from fusedet.data.coco import CocoFile
from fusedet.data.find.found import Found
from fusedet.data.find.layouts import KAIST
from fusedet.data.find.names import find_names
from fusedet.data.problems import log


def _by_id(path: Path, found: Found, chosen: Sequence[str] | None, in_use: Callable[[], set[str]]) -> ClassMap:
    file, names = find_names(path, found)
    if file:
        return ClassMap(select(chosen, list(names.values()), file), names, str(file), closed=True)
    known = list(found.layout.classes)
    if chosen and not set(map(class_key, chosen)) <= set(map(class_key, known)):
        known = list(chosen)
    if not known:
        known = [str(index) for index in range(max(map(int, in_use()), default=0) + 1)]
        log.warning("%s names no classes, so they go by their ids; add a classes.txt or give --classes", path)
    names = {str(index): name for index, name in enumerate(known)}
    return ClassMap(list(chosen or known), names, "the class list (--classes)", closed=True)


def find_classes(
    path: Path, found: Found, chosen: Sequence[str] | None, coco: Sequence[CocoFile], in_use: Callable[[], set[str]]
) -> ClassMap:
    """`in_use` reads every label file for the names or ids in it, so it is the last resort."""
    layout = found.layout
    if not found.label_places:
        return ClassMap(list(chosen or ()), {}, str(path))
    if layout.reader == "bbgt" or any(file.kaist for file in coco) or (layout.regions and layout.reader != "yolo"):
        return ClassMap(list(chosen or KAIST.classes), {}, "the class list", regions=KAIST.regions)
    if layout.reader == "coco":
        declared = {class_key(name): name for file in coco for name in file.names.values()}
        return ClassMap(select(chosen, list(declared.values()), path), {}, str(path))
    if layout.reader == "yolo":
        return _by_id(path, found, chosen, in_use)
    names = chosen or layout.classes or list(find_names(path, found)[1].values())
    if not names:
        spelt = {class_key(name): name for name in sorted(in_use(), reverse=True)}
        names = [spelt[key] for key in sorted(spelt)]
    return ClassMap(list(names), layout.spellings, "the class list")
