"""Boxes: their one type, and all that depends on how many numbers describe one.

A box is a row of x, y points in pixels. A horizontal one has two: its top left and bottom right corners. An oriented
one has its four corners, in turn either way round. The functions here take rows of either kind.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from fusedet import polygons

Boxes = dict[str, Tensor]
"""One image's targets or detections: "boxes", "labels" from 0 and, for detections, "scores".

Oriented ones also have "corners" (N, 4, 2), which "boxes" then enclose."""
Size = tuple[int, int]  # height, width
COORDINATES = 4
ORIENTED_COORDINATES = 8
BOX_KINDS = {"horizontal": COORDINATES, "oriented": ORIENTED_COORDINATES}
_UPRIGHT_SHARE = 0.999  # of its enclosing box, which an upright one fills
Array = TypeVar("Array", Tensor, np.ndarray)


def is_oriented(boxes: Array) -> bool:
    return int(boxes.shape[-1]) == ORIENTED_COORDINATES


def corners_of(boxes: Array) -> Array:
    """(..., 4, 2)."""
    rows = boxes if is_oriented(boxes) else boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]]
    return rows.reshape(*rows.shape[:-1], 4, 2)


def enclosing(boxes: Array) -> Array:
    """The horizontal box around each."""
    if not is_oriented(boxes):
        return boxes
    corners = corners_of(boxes)
    if isinstance(corners, Tensor):
        return torch.cat([corners.amin(-2), corners.amax(-2)], dim=-1)
    return np.concatenate([corners.min(-2), corners.max(-2)], axis=-1)


def as_kind(boxes: Array, kind: str) -> Array:
    """Rows of one of `BOX_KINDS`."""
    if kind == "horizontal":
        return enclosing(boxes)
    return corners_of(boxes).reshape(*boxes.shape[:-1], ORIENTED_COORDINATES)


def rows_of(objects: Boxes) -> Tensor:
    """The rows of a target's or a prediction's boxes: oriented if it has corners."""
    if "corners" in objects:
        return objects["corners"].reshape(-1, ORIENTED_COORDINATES)
    return objects["boxes"].reshape(-1, COORDINATES)


def from_rows(boxes: Tensor) -> Boxes:
    """The "boxes" and any "corners" of a target or a prediction."""
    return {"boxes": enclosing(boxes), "corners": corners_of(boxes)} if is_oriented(boxes) else {"boxes": boxes}


def scaled(boxes: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """The boxes of an image that goes from one size to another."""
    if tuple(old) == tuple(new):
        return boxes
    x, y = boxes[..., 0::2] * (new[1] / old[1]), boxes[..., 1::2] * (new[0] / old[0])
    return torch.stack([x, y], dim=-1).flatten(-2)


def clipped(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """An oriented box stays as it is: with its corners clamped it would be no rectangle."""
    if is_oriented(boxes):
        return boxes
    x, y = boxes[..., 0::2].clamp(0, size[1]), boxes[..., 1::2].clamp(0, size[0])
    return torch.stack([x, y], dim=-1).flatten(-2)


def sides(boxes: Array) -> Array:
    """Width and height; of an oriented box, the lengths of its first two edges."""
    if is_oriented(boxes):
        corners = corners_of(boxes)
        return ((corners[..., 1:3, :] - corners[..., :2, :]) ** 2).sum(-1) ** 0.5
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Array) -> Array:
    return corners_of(boxes).mean(-2) if is_oriented(boxes) else (boxes[..., :2] + boxes[..., 2:]) / 2


def areas(boxes: Array) -> Array:
    if not is_oriented(boxes):
        return _area(sides(boxes))
    diagonals = boxes[..., 4:] - boxes[..., :4]
    return abs(diagonals[..., 0] * diagonals[..., 3] - diagonals[..., 1] * diagonals[..., 2]) / 2


def has_area(boxes: Array) -> Array:
    if is_oriented(boxes):
        return areas(boxes) > 0
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def is_turned(boxes: Array) -> Array:
    return areas(boxes) < _UPRIGHT_SHARE * areas(enclosing(boxes))


def mapped(boxes: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """On the host: each box under its own (2, 3) affine map. A horizontal one becomes the box around its corners."""
    corners = corners_of(boxes) @ matrices[:, :, :2].swapaxes(1, 2) + matrices[:, None, :, 2]
    rows = corners.reshape(-1, ORIENTED_COORDINATES)
    return rows if is_oriented(boxes) else enclosing(rows)


def cropped(boxes: np.ndarray, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On the host: each box's part within its own left, top, right and bottom, and that part's share of its area.

    An oriented box keeps its angle and shrinks to fit that part, so a corner may still lie outside.
    """
    around = enclosing(boxes)
    part = around.clip(np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2))
    if not is_oriented(boxes):
        return part, areas(part) / areas(boxes)
    seen = has_area(part) & has_area(boxes)
    cut, result, share = seen & (part != around).any(axis=1), boxes.copy(), seen.astype(float)
    if cut.any():
        corners, share[cut] = polygons.cropped(_host_corners(boxes[cut]), windows[cut])
        result[cut] = corners.reshape(-1, ORIENTED_COORDINATES)
    return result, share


def iou(first: Array, second: Array) -> Array:
    """The exact (N, M) IoU of N boxes with M. It is 0 for a box with no area."""
    if isinstance(first, np.ndarray):
        return iou(torch.tensor(first, dtype=torch.float64), torch.tensor(second, dtype=torch.float64)).numpy()
    if not is_oriented(first) and not is_oriented(second):
        return box_iou(first, second).nan_to_num()
    exact = polygons.iou(_host_corners(first), _host_corners(second))
    return torch.as_tensor(exact, dtype=torch.promote_types(first.dtype, torch.float32), device=first.device)


def joined(images: Sequence[Boxes]) -> tuple[Boxes, list[int]]:
    """Several images' boxes as one, so that one call serves them all, and how many each has."""
    return {key: torch.cat([each[key] for each in images]) for key in images[0]}, [len(e["labels"]) for e in images]


def parted(whole: Boxes, counts: list[int]) -> list[Boxes]:
    return [dict(zip(whole, parts)) for parts in zip(*(values.split(counts) for values in whole.values()))]


def survivors(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float) -> Tensor:
    """NMS within each group: the indices of the boxes that stay, best first."""
    if is_oriented(boxes):
        order = scores.argsort(descending=True, stable=True)
        corners, owners, stays = _host_corners(boxes[order]), groups[order].cpu().numpy(), np.zeros(len(order), bool)
        for group in np.unique(owners):
            stays[owners == group] = polygons.stays(corners[owners == group], iou)
        return order[torch.from_numpy(stays)]
    # torchvision moves the groups apart, which in float32 would make a result depend on its group's number.
    wide = torch.float32 if boxes.is_mps else torch.float64
    return batched_nms(boxes.detach().to(wide), scores.detach().to(wide), groups, iou)


def ciou_loss(found: Tensor, wanted: Tensor, eps: float = 1e-7) -> Tensor:
    """1 - complete IoU (Zheng et al., 2020) of horizontal boxes. torchvision's waits on the host."""
    found_sides, wanted_sides = sides(found), sides(wanted)
    overlap = torch.minimum(found[..., 2:], wanted[..., 2:]) - torch.maximum(found[..., :2], wanted[..., :2])
    hull = torch.maximum(found[..., 2:], wanted[..., 2:]) - torch.minimum(found[..., :2], wanted[..., :2])
    shared = _area(overlap.clamp(min=0))
    miss = 1 - shared / (_area(found_sides) + _area(wanted_sides) - shared + eps)
    apart = (centres(found) - centres(wanted)).square().sum(-1) / (hull.square().sum(-1) + eps)
    shape = 4 / math.pi**2 * (_slant(wanted_sides) - _slant(found_sides)).square()
    return miss + apart + (shape / (miss + shape + eps)).detach() * shape


def _host_corners(boxes: Array) -> np.ndarray:
    rows = boxes.detach().cpu().double().numpy() if isinstance(boxes, Tensor) else boxes
    return corners_of(rows).astype(np.float64)


def _area(lengths: Array) -> Array:
    return lengths[..., 0] * lengths[..., 1]  # the backward pass of `prod` waits on the host


def _slant(lengths: Tensor) -> Tensor:
    return torch.atan(lengths[..., 0] / lengths[..., 1])
