"""KAIST's tree, `images/setNN/VNNN/{visible,lwir}/`, whose stems repeat between videos."""

import re
from dataclasses import replace
from pathlib import Path

from fusedet.data.find.found import Found, Places, SplitFiles, holds_labels
from fusedet.data.find.layouts import KAIST
from fusedet.data.find.sensors import SENSOR_NAMES, SENSORS
from fusedet.data.find.templates import Matcher

_VIDEO = r"set\d\d/V\d\d\d"
_FIRST_TEST_SET = "set06"


def _prefix(folder: Path) -> str:
    return "_".join(re.findall(r"(set\d\d)/(V\d\d\d)", folder.as_posix(), re.IGNORECASE)[-1]) + "_"


def _folders(matcher: Matcher, template: str) -> Places:
    sensors = SENSORS if "{sensor}" in template else ("shared",)
    return {s: tuple(path for _, path in matcher.match(template, SENSOR_NAMES.get(s, ""))) for s in sensors}


def _label_tree(matcher: Matcher) -> Places:
    trees: dict[str, Places] = {}
    for top in ("", *matcher.children(matcher.root)):
        for below in ("", "/{sensor}"):
            tree = _folders(matcher, f"{re.escape(top)}/{_VIDEO}{below}")
            if any(holds_labels(folder) for folders in tree.values() for folder in folders):
                trees.setdefault(top.lower(), tree)
    if len(trees) > 1 and "annotations" not in trees:
        raise ValueError(f"{matcher.root} has labels in {' and '.join(trees)}; call the ones to use `annotations`")
    return trees.get("annotations") or next(iter(trees.values()), {})


def _test_json(matcher: Matcher) -> tuple[Path, ...]:
    files = (path for template in (r".*\.json", r"annotations?/.*\.json") for _, path in matcher.match(template))
    labels = tuple(path for path in files if re.search(rb'"im_name"\s*:\s*"set(0[6-9]|1[01])', path.read_bytes()))
    if len(labels) > 1:
        raise ValueError(f"{' and '.join(map(str, labels))} both label the test frames; keep one")
    return labels


def _side(tree: Places, split: str) -> Places:
    testing = split == "test"
    own = {
        role: tuple(f for f in fs if (_prefix(f).lower() >= _FIRST_TEST_SET) == testing) for role, fs in tree.items()
    }
    return {role: folders for role, folders in own.items() if folders}


def find_kaist(matcher: Matcher) -> Found | None:
    trees = (_folders(matcher, f"{top}/{_VIDEO}/{{sensor}}") for top in ("images", ""))
    images = next((tree for tree in trees if all(tree.values())), None)
    if images is None:
        return None
    labels = _label_tree(matcher)
    splits = {name: SplitFiles(own, _side(labels, name)) for name in ("train", "test") if (own := _side(images, name))}
    if "test" in splits and (file := _test_json(matcher)):  # the benchmark's own frames and boxes
        splits["test"] = replace(splits["test"], labels={"shared": file}, members=file)
    folders = (folder for tree in (images, labels) for own in tree.values() for folder in own)
    return Found(matcher.root, KAIST, splits, {folder: _prefix(folder) for folder in folders})
