"""Boxes: their one type, and all that depends on how many numbers describe one.

A box is a row of x, y points in pixels. A horizontal one has two: its top left and bottom right corners.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

Boxes = dict[str, Tensor]
"""One image's targets or detections: "boxes", "labels" from 0 and, for detections, "scores"."""
Size = tuple[int, int]  # height, width
COORDINATES = 4
Array = TypeVar("Array", Tensor, np.ndarray)


def scaled(boxes: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """The boxes of an image that goes from one size to another."""
    if tuple(old) == tuple(new):
        return boxes
    x, y = boxes[..., 0::2] * (new[1] / old[1]), boxes[..., 1::2] * (new[0] / old[0])
    return torch.stack([x, y], dim=-1).flatten(-2)


def clipped(boxes: Tensor, size: Sequence[int]) -> Tensor:
    x, y = boxes[..., 0::2].clamp(0, size[1]), boxes[..., 1::2].clamp(0, size[0])
    return torch.stack([x, y], dim=-1).flatten(-2)


def sides(boxes: Array) -> Array:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Array) -> Array:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def mapped(boxes: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """On the host: each box under its own (2, 3) affine map, as the box that encloses its corners."""
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ matrices[:, :, :2].swapaxes(1, 2) + matrices[:, None, :, 2]
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def cropped(boxes: np.ndarray, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On the host: each box's part within its own left, top, right and bottom, and that part's share of its area."""
    part = boxes.clip(np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2))
    return part, _area(sides(part)) / _area(sides(boxes))


def joined(images: Sequence[Boxes]) -> tuple[Boxes, list[int]]:
    """Several images' boxes as one, so that one call serves them all, and how many each has."""
    return {key: torch.cat([each[key] for each in images]) for key in images[0]}, [len(e["labels"]) for e in images]


def parted(whole: Boxes, counts: list[int]) -> list[Boxes]:
    return [dict(zip(whole, parts)) for parts in zip(*(values.split(counts) for values in whole.values()))]


def survivors(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float) -> Tensor:
    """NMS within each group: the indices of the boxes that stay."""
    # torchvision moves the groups apart, which in float32 would make a result depend on its group's number.
    wide = torch.float32 if boxes.is_mps else torch.float64
    return batched_nms(boxes.detach().to(wide), scores.detach().to(wide), groups, iou)


def ciou_loss(found: Tensor, wanted: Tensor, eps: float = 1e-7) -> Tensor:
    """1 - complete IoU (Zheng et al., 2020). torchvision's indexes by mask, which waits on the host."""
    found_sides, wanted_sides = sides(found), sides(wanted)
    overlap = torch.minimum(found[..., 2:], wanted[..., 2:]) - torch.maximum(found[..., :2], wanted[..., :2])
    hull = torch.maximum(found[..., 2:], wanted[..., 2:]) - torch.minimum(found[..., :2], wanted[..., :2])
    shared = _area(overlap.clamp(min=0))
    miss = 1 - shared / (_area(found_sides) + _area(wanted_sides) - shared + eps)
    apart = (centres(found) - centres(wanted)).square().sum(-1) / (hull.square().sum(-1) + eps)
    shape = 4 / math.pi**2 * (_slant(wanted_sides) - _slant(found_sides)).square()
    return miss + apart + (shape / (miss + shape + eps)).detach() * shape


def _area(lengths: Array) -> Array:
    return lengths[..., 0] * lengths[..., 1]  # the backward pass of `prod` waits on the host


def _slant(lengths: Tensor) -> Tensor:
    return torch.atan(lengths[..., 0] / lengths[..., 1])
