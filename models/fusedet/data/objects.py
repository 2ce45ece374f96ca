"""From the boxes of a label file to a frame's objects, in its own pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusedet.boxes import areas, as_kind, cropped, enclosing, is_turned, sides
from fusedet.data.alignment import projected
from fusedet.data.classes import ClassMap
from fusedet.data.dataset import Frame
from fusedet.data.labels import Box
from fusedet.data.problems import Problem
from fusedet.polygons import rectangle_around

_THINNEST = 0.01  # pixels; not 0, since float32 must keep the sides apart
_Shapes = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Each box's row, whether any of it is in the frame, and whether it is turned."""


class Drawn(NamedTuple):
    """How a file's coordinates become the frame's pixels."""

    border: int
    span: Sequence[float]
    """The width and height inside the border, in the file's units."""
    size: Sequence[int]
    """The same in pixels."""
    homography: np.ndarray | None = None
    """From those pixels to the frame's, if they aren't the same."""

    def placed(self, rows: np.ndarray) -> np.ndarray:
        points = (rows.reshape(-1, 2) - self.border) * self.size / self.span
        return (points if self.homography is None else projected(points, self.homography)).reshape(rows.shape)


def _quadrilateral(box: Box, upright: list[float], drawn: Drawn) -> Sequence[float]:
    """Four corners in the file's units."""
    if box.corners is None or len(box.corners) == 8:
        return box.corners or upright
    to_pixels = np.divide(drawn.size, drawn.span)
    return (rectangle_around(np.reshape(box.corners, (-1, 2)) * to_pixels) / to_pixels).ravel().tolist()


def _quadrilaterals(boxes: Sequence[Box], drawn: Drawn) -> np.ndarray:
    upright = as_kind(np.array([box.bounds for box in boxes]), "oriented")
    return np.array([_quadrilateral(box, row, drawn) for box, row in zip(boxes, upright.tolist())])


def _horizontal(boxes: Sequence[Box], drawn: Drawn, frame: Frame) -> _Shapes:
    bounds = np.array([box.bounds for box in boxes])
    placed = drawn.placed(bounds) if drawn.homography is None else enclosing(drawn.placed(as_kind(bounds, "oriented")))
    inside, outlined = np.minimum(np.maximum(placed, 0), frame.size * 2), any(box.corners for box in boxes)
    turned = is_turned(_quadrilaterals(boxes, drawn)) if outlined else np.zeros(len(boxes), bool)
    return inside, sides(inside).min(axis=1) >= _THINNEST, turned


def _oriented(boxes: Sequence[Box], drawn: Drawn, frame: Frame) -> _Shapes:
    own = _quadrilaterals(boxes, drawn)
    rows, turned = drawn.placed(own), is_turned(own)
    rows = np.where(turned[:, None], rows, rows.clip(0, frame.size * 4))
    parts, share = cropped(rows, np.tile((0, 0, *frame.size), (len(rows), 1)))
    seen = (share > 0) & (areas(parts) >= _THINNEST * sides(parts).max(axis=1))
    # A turned box stays as it was labelled, which is how it is scored. Only a blank border is cut from it.
    return parts if drawn.border else rows, seen, turned


def place_objects(
    frame: Frame, boxes: Sequence[Box], drawn: Drawn, class_map: ClassMap, kind: str
) -> tuple[Frame, list[Problem]]:
    """The empty frame with its objects and crowds, as rows of this kind, and what was left out."""
    known, labels, problems = [], [], []
    for box in boxes:
        if box.bounds is None:
            problems.append(Problem("objects that are only a point, left out", box.where))
            continue
        name = class_map.name_of(box)
        if (label := class_map.index_of(name)) is None:
            label, box = class_map.region_of(name), box._replace(crowd=True)
        if label is None:
            problems.append(Problem(f"boxes of {name!r}, which is not in the class list, left out", box.where))
        else:
            known.append(box)
            labels.append(label)
    if not known:
        return frame, problems
    shapes, seen, turned = (_horizontal if kind == "horizontal" else _oriented)(known, drawn, frame)
    objects, crowds, kept, count = [], [], [], 0
    # Lists, since a frame has too few boxes to repay a call to numpy.
    for box, label, row, is_seen, has_angle in zip(known, labels, shapes.tolist(), seen.tolist(), turned.tolist()):
        if not is_seen:
            problems.append(Problem("boxes with no area inside the image, left out", box.where))
        elif box.crowd:
            crowds.append([*row, label])
        else:
            objects.append([*row, label])
            kept.append(box)
            count += has_angle
    frame = replace(
        frame,
        objects=np.array(objects, np.float32) if objects else frame.objects,
        crowds=np.array(crowds, np.float32) if crowds else frame.crowds,
        difficult=np.array([box.difficult for box in kept], bool),
        occlusion=np.array([box.occlusion for box in kept], int),
        turned=count,
    )
    return frame, problems
