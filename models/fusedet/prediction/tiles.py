"""Cutting a large frame into overlapping tiles, and merging what is found in them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
import torch

from fusedet.boxes import Boxes, Size, corners_of, enclosing, from_rows, is_oriented, joined, rows_of
from fusedet.polygons import rectangle_around
from fusedet.prediction.scenes import Window

OVERLAP = 0.25
_SAME_OBJECT = 0.5  # IoU of two detections' parts in the area that both their tiles show
_TOUCHING = 2  # pixels from a tile's edge, and a hundredth of the tile more


@dataclass(frozen=True)
class Tiling:
    side: int
    overlap: float = OVERLAP
    """The least share of a side that neighbours have in common."""
    batch: int = 8

    def __post_init__(self) -> None:
        if not 0.1 <= self.overlap <= 0.75:
            raise ValueError(f"the tiles' overlap must be from 0.1 to 0.75, got {self.overlap}")

    @classmethod
    def of(cls, model: Any, overlap: float = OVERLAP, batch: int = 8) -> "Tiling":
        """Tiles that the model takes without scaling them."""
        side = getattr(getattr(model, "config", None), "short_side", None) or getattr(model, "size", None)
        if not side:
            raise ValueError("this model takes frames at their own size; give --size as the tiles' side")
        return cls(side, overlap, batch)

    def _starts(self, length: int) -> list[int]:
        spare = max(length - self.side, 0)
        return np.linspace(0, spare, math.ceil(spare / int(self.side * (1 - self.overlap))) + 1).astype(int).tolist()

    def windows(self, size: Size) -> list[Window]:
        """Evenly spread, and all of one size."""
        height, width = (min(length, self.side) for length in size)
        return [Window(x, y, x + width, y + height) for y in self._starts(size[0]) for x in self._starts(size[1])]

    def merged(self, by_tile: Sequence[Boxes], size: Size) -> Boxes:
        """One detection for each object, best first, from each window's detections in its own pixels.

        A detection that touches its tile's edge is a fragment. It is dropped if another tile shows all of it and
        more. The rest are matched between tiles by their parts in the area that both show. An object then takes its
        best whole detection, or, if it is too large to have one, the box around its fragments.
        """
        if len(by_tile) == 1:
            return by_tile[0]
        pieces = _Pieces(by_tile, np.array(self.windows(size), float), size)
        touching = _TOUCHING + self.side / 100
        clear = max(self.side * self.overlap / 4, 2 * touching)
        fragment = pieces.clearance <= touching
        trust = np.where(fragment, -1, pieces.scores * np.minimum(pieces.clearance / clear, 1))
        groups = pieces.objects(~pieces.shown_elsewhere(fragment, clear), fragment)
        best = np.array([group[trust[group].argmax()] for group in groups], int)
        rows, scores = pieces.rows[best], np.array([pieces.scores[group].max() for group in groups])
        for place, group in enumerate(groups):
            if len(group) > 1 and fragment[best[place]]:
                rows[place] = pieces.around(group)
        order = np.argsort(-scores, kind="stable")
        labels, scores = pieces.labels[best][order], scores[order].astype(np.float32)
        return from_rows(torch.tensor(rows[order]).float()) | {
            "labels": torch.tensor(labels),
            "scores": torch.tensor(scores),
        }


def _clearance(boxes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How far horizontal boxes lie inside these left, top, right and bottom edges."""
    return ((boxes - edges) * [1, 1, -1, -1]).min(axis=-1)


class _Pieces:
    """All tiles' detections, in the frame's pixels."""

    def __init__(self, by_tile: Sequence[Boxes], windows: np.ndarray, size: Size) -> None:
        found, counts = joined(by_tile)
        self.windows, self.tile = windows, np.repeat(np.arange(len(windows)), counts)
        self.starts = np.cumsum([0, *counts])
        self.labels, self.scores = found["labels"].numpy(), found["scores"].numpy()
        rows = rows_of(found).double().numpy()
        self.rows = rows + np.tile(windows[self.tile, :2], rows.shape[1] // 2)
        # The frame's own edges cut nothing that another tile could show.
        self.edges = np.where(windows == [0, 0, size[1], size[0]], [-np.inf, -np.inf, np.inf, np.inf], windows)
        self.bounds = enclosing(self.rows)
        self.clearance = _clearance(self.bounds, self.edges[self.tile])

    def _of_tile(self, tile: int, chosen: np.ndarray) -> np.ndarray:
        return self.starts[tile] + np.flatnonzero(chosen[self.starts[tile] : self.starts[tile + 1]])

    def _neighbours(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each two tiles that overlap, and their common window."""
        for first, window in enumerate(self.windows):
            common = np.hstack([self.windows[:, :2].clip(min=window[:2]), self.windows[:, 2:].clip(max=window[2:])])
            for second in np.flatnonzero((common[:, 2:] > common[:, :2]).all(axis=1)).tolist():
                if first < second:
                    yield first, second, common[second]

    def shown_elsewhere(self, fragment: np.ndarray, clear: float) -> np.ndarray:
        shown = np.zeros_like(fragment)
        for first, second, _ in self._neighbours():
            for own, other in ((first, second), (second, first)):
                indices = self._of_tile(own, fragment)
                shown[indices] |= _clearance(self.bounds[indices], self.edges[other]) > clear
        return shown

    def _parts(self, indices: np.ndarray, windows: np.ndarray) -> np.ndarray:
        return shapely.intersection(shapely.polygons(corners_of(self.rows[indices])), shapely.box(*windows.T))

    def _links(self, kept: np.ndarray) -> Iterator[tuple[float, int, int]]:
        """Pairs that may be one object, each with how sure that is."""
        for first, second, common in self._neighbours():
            a, b = (self._of_tile(tile, kept) for tile in (first, second))
            a, b = (own[_clearance(self.bounds[own][:, [2, 3, 0, 1]], common) > 0] for own in (a, b))
            ours, theirs = self._parts(a, common), self._parts(b, common)
            i, j = shapely.STRtree(theirs).query(ours)
            alike = self.labels[a[i]] == self.labels[b[j]]
            ours, theirs, a, b = ours[i[alike]], theirs[j[alike]], a[i[alike]], b[j[alike]]
            shared = shapely.area(shapely.intersection(ours, theirs))
            iou = shared / (shapely.area(ours) + shapely.area(theirs) - shared).clip(min=1e-12)
            same = iou > _SAME_OBJECT
            yield from zip((iou * self.scores[a] * self.scores[b])[same].tolist(), a[same].tolist(), b[same].tolist())

    def objects(self, kept: np.ndarray, fragment: np.ndarray) -> list[list[int]]:
        """The kept detections in groups. Two that one tile told apart are never joined."""
        groups, spare = {index: [index] for index in np.flatnonzero(kept).tolist()}, set()
        for _, a, b in sorted(self._links(kept), reverse=True):
            if set(self.tile[groups[a]]).isdisjoint(self.tile[groups[b]]):
                both = groups[a] + groups[b]
                groups.update(dict.fromkeys(both, both))
            else:  # a fragment that is left over is of an object that its tile has given already
                spare |= {index for index in (a, b) if fragment[index]}
        return [group for index, group in groups.items() if index == group[0] and (group[1:] or index not in spare)]

    def around(self, group: list[int]) -> np.ndarray:
        """The least box around these fragments."""
        points = shapely.get_coordinates(self._parts(np.array(group), self.windows[self.tile[group]]))
        if is_oriented(self.rows):
            return rectangle_around(points).ravel()
        return np.concatenate([points.min(axis=0), points.max(axis=0)])
