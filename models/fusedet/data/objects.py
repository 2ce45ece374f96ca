"""From the boxes of a label file to a frame's objects, in its own pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

from fusedet.boxes import areas, as_kind, corners_of, cropped, enclosing, sides
from fusedet.data.alignment import projected
from fusedet.data.classes import ClassMap
from fusedet.data.dataset import Frame
from fusedet.data.labels import Box
from fusedet.data.problems import Problem

_THINNEST = 0.01  # pixels; not 0, since float32 must keep the sides apart
_UPRIGHT_SHARE = 0.999  # of its enclosing box, which an upright one fills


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
        corners = (corners_of(rows) - self.border) * self.size / self.span
        return (corners if self.homography is None else projected(corners, self.homography)).reshape(rows.shape)


def _rectangle_around(outline: np.ndarray) -> np.ndarray:
    """The smallest one, clockwise. Points in a line give a rectangle with no area."""
    rectangle = shapely.oriented_envelope(shapely.multipoints(outline))
    if not rectangle.area:
        return outline[[0] * 4]
    corners = shapely.get_coordinates(rectangle)[:4]
    return corners if rectangle.exterior.is_ccw else corners[::-1]  # y points down


def _quadrilateral(box: Box, upright: list[float], drawn: Drawn) -> Sequence[float]:
    """Four corners in the file's units."""
    if box.corners is None or len(box.corners) == 8:
        return box.corners or upright
    to_pixels = np.divide(drawn.size, drawn.span)
    return (_rectangle_around(np.reshape(box.corners, (-1, 2)) * to_pixels) / to_pixels).ravel().tolist()


def _shapes(boxes: Sequence[Box], drawn: Drawn, frame: Frame, kind: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each box's row, whether any of it is in the frame, and whether it is turned."""
    upright = as_kind(np.array([box.bounds for box in boxes]), "oriented")
    own = np.array([_quadrilateral(box, row, drawn) for box, row in zip(boxes, upright.tolist())])
    turned = areas(own) < _UPRIGHT_SHARE * areas(enclosing(own))
    if kind == "horizontal":
        inside = enclosing(drawn.placed(upright)).clip(0, frame.size * 2)
        return inside, sides(inside).min(axis=1) >= _THINNEST, turned
    rows = drawn.placed(own)
    rows = np.where(turned[:, None], rows, rows.clip(0, frame.size * 4))
    parts, share = cropped(rows, np.tile((0, 0, *frame.size), (len(rows), 1)))
    seen = (share > 0) & (areas(parts) >= _THINNEST * sides(parts).max(axis=1))
    # A turned box stays as it was labelled, which is how it is scored. Only a blank border is cut from it.
    return parts if drawn.border else rows, seen, turned


def place_objects(
    frame: Frame, boxes: Sequence[Box], drawn: Drawn, class_map: ClassMap, kind: str
) -> tuple[Frame, list[Problem]]:
    """The frame with its objects and crowds, as rows of this kind, and what was left out."""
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
    shapes, seen, turned = _shapes(known, drawn, frame, kind)
    problems += [
        Problem("boxes with no area inside the image, left out", known[i].where) for i in np.flatnonzero(~seen)
    ]
    rows = np.column_stack([shapes, labels]).astype(np.float32)
    crowd = np.array([box.crowd for box in known])
    kept = seen & ~crowd
    frame = replace(
        frame,
        objects=rows[kept],
        crowds=rows[seen & crowd],
        difficult=np.array([box.difficult for box in known])[kept],
        occlusion=np.array([box.occlusion for box in known])[kept],
        turned=int(turned[kept].sum()),
    )
    return frame, problems
