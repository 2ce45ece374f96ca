"""Exact NMS of rectangles in tensor operations, for an exported graph: ONNX has no operator for it."""

import torch
from torch import Tensor

from fusedet.boxes import Boxes, Size, from_rows
from fusedet.nets.heads.nms import shown


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return (part / torch.where(whole.abs() < 1e-12, torch.ones_like(whole), whole)).clamp(0.0, 1.0)


def iou_with(rectangle: Tensor, others: Tensor) -> Tensor:
    """Of corners (4, 2) with each of (N, 4, 2).

    Along its own axes the rectangle is the unit square. Another's outline, clamped to that square, encloses just what
    they share, so that area is the integral of clamp(x) d clamp(y) around the outline.
    """
    axes = torch.stack([rectangle[1] - rectangle[0], rectangle[3] - rectangle[0]], dim=1)
    start = (others - rectangle[0]) @ (axes / (axes * axes).sum(0))
    end = torch.cat([start[:, 1:], start[:, :1]], dim=1)
    x, y, dx, dy = start[:, :, 0], start[:, :, 1], (end - start)[:, :, 0], (end - start)[:, :, 1]
    low, high = y.clamp(0.0, 1.0), (y + dy).clamp(0.0, 1.0)
    enters, leaves = x + dx * _share(low - y, dy), x + dx * _share(high - y, dy)
    first, last = enters.clamp(0.0, 1.0), leaves.clamp(0.0, 1.0)
    midway = (_share(first - enters, leaves - enters) + _share(last - enters, leaves - enters)) / 2
    shared = ((high - low) * (first * midway + last * (1 - midway))).sum(1).abs()
    return shared / (1 + ((x + dx / 2) * dy).sum(1).abs() - shared)


def _greedy(corners: Tensor, labels: Tensor, iou: float, limit: int) -> Tensor:
    """The places of those that stay, among candidates that come best first."""
    left = torch.arange(labels.shape[0])
    kept = left[:0]
    while left.shape[0] > 0 and kept.shape[0] < limit:
        best, rest = left[:1], left[1:]
        overlaps = iou_with(corners.index_select(0, best)[0], corners.index_select(0, left))[1:]
        stays = (overlaps <= iou) | (labels.index_select(0, rest) != labels.index_select(0, best))
        kept, left = torch.cat([kept, best]), rest.masked_select(stays)
    return kept


def suppress_oriented_for_onnx(
    boxes: Tensor, scores: Tensor, size: Size, threshold: float, iou: float, limit: int
) -> list[Boxes]:
    """`suppress`, as a loop with one turn for each detection."""
    greedy, classes = torch.jit.script(_greedy), int(scores.shape[2])
    results = []
    for own, own_scores in zip(boxes, (scores * shown(boxes, size)[..., None].float()).flatten(1)):
        best, flat = own_scores.sort(descending=True)
        flat = flat.masked_select(best > threshold)
        rows, labels = own[flat // classes], flat % classes
        kept = greedy(rows.reshape(-1, 4, 2), labels, float(iou), limit)
        results.append(from_rows(rows[kept]) | {"scores": best[kept], "labels": labels[kept]})
    return results
