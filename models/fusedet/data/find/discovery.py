"""Finding which layout a folder has."""

import os
from pathlib import Path

from fusedet.data.find.found import UNSPLIT, USUAL_SPLITS, Found, holds_labels
from fusedet.data.find.kaist import find_kaist
from fusedet.data.find.layouts import KAIST, LAYOUTS
from fusedet.data.find.sensors import require_alone
from fusedet.data.find.templates import Matcher
from fusedet.data.options import DataOptions

_WRAPPER_DEPTH = 3


def layout_at(matcher: Matcher, *, lone: bool) -> Found | None:
    """The first layout that fits with labels, else the first that fits without. `lone`: a split has one folder."""
    name, unlabelled = matcher.options.layout, None
    if name not in (None, *(names := dict.fromkeys(layout.name for layout in (*LAYOUTS, KAIST)))):
        raise ValueError(f"unknown layout {name!r}; choose from {', '.join(names)}")
    if not lone and name in (None, KAIST.name) and (found := find_kaist(matcher)):
        return found
    find_images = matcher.lone_images if lone else matcher.paired_images
    searched = {}
    for layout in (layout for layout in LAYOUTS if name in (None, layout.name)):
        key = layout.images, layout.sensors["rgb"]
        if key not in searched:
            searched[key] = find_images(layout)
        if images := searched[key]:
            labels = matcher.labels(layout, set(images))
            if not labels and lone and layout.reader != "coco":
                beside = {split: next(iter(own.values())) for split, own in images.items()}
                labels = {s: {"shared": own} for s, own in beside.items() if holds_labels(own[0], layout.reader)}
            found = Found(matcher.root, layout, matcher.splits(layout, images, labels))
            if labels:
                return found
            unlabelled = unlabelled or found
    return unlabelled


def _unwrapped(found: Found, options: DataOptions, lone: bool) -> Found:
    """`LLVIP/visible/` fits `<split>/visible/`, but one split with a name of its own is the set's folder."""
    tops = {place.relative_to(found.root).parts[:1] for place in found.image_places}
    if len(found.splits) == 1 and not found.splits.keys() & {UNSPLIT, *USUAL_SPLITS} and len(tops) == 1:
        inner = layout_at(Matcher(found.root.joinpath(*tops.pop()), options), lone=lone)
        if inner and inner.root.name.lower() in found.splits and bool(inner.label_places) == bool(found.label_places):
            return inner
    return found


def _search(root: Path, options: DataOptions, *, lone: bool) -> Found | None:
    level = [Matcher(root, options)]
    for _ in range(_WRAPPER_DEPTH):
        fitting = [found for matcher in level if (found := layout_at(matcher, lone=lone))]
        fitting = [found for found in fitting if found.label_places] or fitting
        if len(fitting) > 1:
            raise ValueError(f"{root} holds several data sets; name one: {', '.join(str(f.root) for f in fitting)}")
        if fitting:
            return _unwrapped(fitting[0], options, lone)
        folders = (matcher.root / name for matcher in level for name in matcher.children(matcher.root))
        level = [Matcher(folder, options) for folder in folders if os.access(folder, os.R_OK)]
    return None


def find_layout(root: Path, options: DataOptions) -> Found:
    """The layout of `root`, or of the one folder inside it that an archive was unpacked to. It may have no labels."""
    found = _search(root, options, lone=False) or _search(root, options, lone=True)
    if found is None:
        raise ValueError(
            f"{root}: no known layout. Expected an RGB and a thermal folder with images, such as visible/train, "
            "infrared/train and labels/train, or five-channel frames in images/*.npy"
        )
    if len(found.sensors) == 1 and options.sensor is None:
        for folder in sorted(found.image_places):
            require_alone(folder, min(found.sensors), root, found.image_places)
    return found
