"""From every anchor's box (B, N, 4 or 8) and class scores (B, N, classes) to detections, by per-class NMS."""

from typing import Any

import torch
from torch import Tensor

from fusedet.boxes import Boxes, Size, clipped, enclosing, from_rows, has_area, is_oriented, parted, survivors

FIRST_CANDIDATES = 2048
FIRST_ORIENTED_CANDIDATES = 512  # each costs an intersection of polygons or two


def shown(boxes: Tensor, size: Size) -> Tensor:
    """Which boxes reach into the image, and not only its padding."""
    return has_area(clipped(enclosing(boxes), size))


def suppress(boxes: Tensor, scores: Tensor, size: Size, threshold: float, iou: float, limit: int) -> list[Boxes]:
    """Best first, for the whole batch at once.

    Only a better box can suppress one, so the best candidates settle the result as soon as `limit` of them stay.
    Until then, or until none is left over the threshold, ever more are taken.
    """
    classes, boxes = scores.shape[2], clipped(boxes, size)
    scores = scores.masked_fill(~shown(boxes, size)[..., None], -torch.inf).flatten(1)
    taken = FIRST_ORIENTED_CANDIDATES if is_oriented(boxes) else FIRST_CANDIDATES
    while True:
        best, flat = scores.topk(min(taken, scores.shape[1]))
        labels, candidates = flat % classes, boxes.take_along_dim((flat // classes)[..., None], dim=1)
        image, rank = (best > threshold).nonzero(as_tuple=True)
        kept = survivors(candidates[image, rank], best[image, rank], image * classes + labels[image, rank], iou)
        stays = torch.zeros_like(best, dtype=torch.bool)
        stays[image[kept], rank[kept]] = True
        if taken >= scores.shape[1] or ((stays.sum(1) >= limit) | (best[:, -1] <= threshold)).all():
            break
        taken *= 4
    stays &= stays.cumsum(1) <= limit
    chosen = stays.nonzero(as_tuple=True)
    found = from_rows(candidates[chosen]) | {"labels": labels[chosen], "scores": best[chosen]}
    return parted(found, stays.sum(1).tolist())


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's own per-class NMS: boxes (1, N, 4) and scores (1, classes, N) give rows of (0, class, box).

    torchvision's traces to branches and to boxes shifted by class, which half precision would round.
    """

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, limit: Tensor, iou: Tensor, threshold: Tensor) -> Tensor:
        rows = (scores > threshold).nonzero()
        return rows[survivors(boxes[0, rows[:, 2]], scores[0, rows[:, 1], rows[:, 2]], rows[:, 1], float(iou))]

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


def suppress_for_onnx(
    boxes: Tensor, scores: Tensor, size: Size, threshold: float, iou: float, limit: int
) -> list[Boxes]:
    """`suppress`, less the final sort and cut, in operators that TensorRT reads."""
    boxes = clipped(boxes, size)
    by_class = (scores * has_area(boxes)[..., None].float()).transpose(1, 2)
    settings = torch.tensor([limit]), torch.tensor([float(iou)]), torch.tensor([float(threshold)])
    results = []
    for index in range(int(boxes.shape[0])):
        rows = _NonMaxSuppression.apply(boxes[index : index + 1], by_class[index : index + 1], *settings)
        labels, anchors = rows[:, 1], rows[:, 2]
        own_scores = by_class[index].flatten()[labels * int(boxes.shape[1]) + anchors]
        results.append({"boxes": boxes[index][anchors], "scores": own_scores, "labels": labels})
    return results
