"""Exact geometry of quadrilaterals, on the host. Each is a (4, 2) float64 array of corners, either way round."""

import numpy as np
import shapely

BLOCK = 512  # of NMS: this many candidates at a time meet each other and those that stayed


def _shapes(corners: np.ndarray) -> np.ndarray:
    shapes = shapely.polygons(corners)
    crossed = ~shapely.is_valid(shapes)
    shapes[crossed] = shapely.convex_hull(shapes[crossed])
    return shapes


class _Polygons:
    def __init__(self, corners: np.ndarray) -> None:
        self.shapes = _shapes(corners)
        self.areas, self.low, self.high = shapely.area(self.shapes), corners.min(axis=1), corners.max(axis=1)

    def pairs_over(self, first: np.ndarray, second: np.ndarray, iou: float) -> tuple[np.ndarray, np.ndarray]:
        """The pairs from these two lists of indices whose enclosing boxes leave room for an IoU over `iou`."""
        width, height = (
            np.minimum.outer(high[first], high[second]) - np.maximum.outer(low[first], low[second])
            for low, high in zip(self.low.T, self.high.T)
        )
        rows, columns = np.nonzero((width > 0) & (height > 0))
        a, b = first[rows], second[columns]
        most = np.minimum(width[rows, columns] * height[rows, columns], np.minimum(self.areas[a], self.areas[b]))
        possible = most > iou * (self.areas[a] + self.areas[b] - most)
        return a[possible], b[possible]

    def iou(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        shared = shapely.area(shapely.intersection(self.shapes[a], self.shapes[b]))
        return shared / (self.areas[a] + self.areas[b] - shared)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of each of `first` with each of `second`."""
    both, result = _Polygons(np.concatenate([first, second])), np.zeros((len(first), len(second)))
    a, b = both.pairs_over(np.arange(len(first)), len(first) + np.arange(len(second)), 0.0)
    result[a, b - len(first)] = both.iou(a, b)
    return result


def stays(corners: np.ndarray, threshold: float) -> np.ndarray:
    """Greedy NMS of candidates that come best first, as a mask. Only one that stays is intersected with others."""
    polygons, alive = _Polygons(corners), np.ones(len(corners), bool)
    for start in range(0, len(corners), BLOCK):
        block = np.arange(start, min(start + BLOCK, len(corners)))
        better, worse = polygons.pairs_over(np.flatnonzero(alive[: block[-1]]), block, threshold)
        better, worse = better[better < worse], worse[better < worse]
        while len(better):
            settled = ~np.isin(better, worse)  # nothing is left that could suppress these
            alive[worse[settled][polygons.iou(better[settled], worse[settled]) > threshold]] = False
            pending = ~settled & alive[better] & alive[worse]
            better, worse = better[pending], worse[pending]
    return alive


def rectangle_around(points: np.ndarray) -> np.ndarray:
    """The smallest one around (N, 2) points, clockwise. Points in a line give a rectangle with no area."""
    rectangle = shapely.oriented_envelope(shapely.multipoints(points))
    if not rectangle.area:
        return points[[0] * 4]
    corners = shapely.get_coordinates(rectangle)[:4]
    return corners if rectangle.exterior.is_ccw else corners[::-1]  # y points down


def cropped(corners: np.ndarray, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Move each one's sides inwards until they touch its part within its window. Also gives that part's share."""
    whole = _shapes(corners)
    part = shapely.intersection(whole, shapely.box(*windows.T))
    share = shapely.area(part) / np.maximum(shapely.area(whole), np.finfo(float).tiny)
    seen, result = np.flatnonzero(share > 0), corners.copy()
    a, b, c, d = corners[seen].swapaxes(0, 1)
    to_own_axes = np.linalg.pinv(np.stack([b - a + c - d, d - a + c - b], axis=1))
    own = corners[seen] @ to_own_axes
    points, owner = shapely.get_coordinates(part[seen], return_index=True)
    along = ((points[:, None] @ to_own_axes[owner])[:, 0] - own.min(axis=1)[owner]) / np.ptp(own, axis=1)[owner]
    firsts = np.searchsorted(owner, np.arange(len(seen)))
    (left, top), (right, bottom) = np.minimum.reduceat(along, firsts).T, np.maximum.reduceat(along, firsts).T
    for corner, (u, v) in enumerate([(left, top), (right, top), (right, bottom), (left, bottom)]):
        u, v = u[:, None], v[:, None]
        result[seen, corner] = (1 - v) * ((1 - u) * a + u * b) + v * ((1 - u) * d + u * c)
    return result, share
