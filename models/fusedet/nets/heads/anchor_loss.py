"""CMEE-Det's loss: CIoU on the box, a term for an oriented box's angle, and the paper's or our terms for the scores.

Every (image, box slot, level, anchor, corner) is computed, and a mask picks the matches. So the shapes are fixed, and
nothing is read from the device or copied to it: even the constants are made there.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from fusedet.batch import Batch
from fusedet.boxes import centres, ciou_loss, has_area, is_oriented, sides
from fusedet.nets.heads import aligned
from fusedet.nets.heads.anchors import ANCHORS_PER_CELL, STRIDES, decode_boxes
from fusedet.nets.heads.oriented import TURN_OUTPUTS, Rectangles, oriented_losses

# Each term is a sum divided by the number of matches.
WEIGHTS = {
    "aligned": {"box": 5.0, "score": 2.5, "angle": 1.0},
    "focal": {"box": 5.0, "objectness": 1.5, "class": 3.0, "angle": 1.0},
    "printed": {"box": 0.05, "objectness": 1.0, "class": 1.0, "angle": 0.01},  # Eq. 20
}
MAX_MISFIT = 3.0  # a box matches the anchors whose width and height are both within this factor of its own


def anchor_loss(levels: list[Tensor], anchors: Tensor, batch: Batch, kind: str = "aligned") -> dict[str, Tensor]:
    """`levels` and `anchors` are those of `AnchorHead`, and `kind` is one of `WEIGHTS`."""
    outputs = torch.cat([level.flatten(1, 3) for level in levels], dim=1)
    anchors, device = anchors.float(), outputs.device
    strides = torch.stack([torch.full((1, 1, 1), stride, device=device) for stride in STRIDES[: len(levels)]])
    present, oriented = batch.mask & has_area(batch.boxes), is_oriented(batch.boxes)
    stand_in = torch.arange(batch.boxes.shape[2], device=device) ** 2  # any box with an area keeps empty slots finite
    boxes = torch.where(present[..., None], batch.boxes, stand_in)[:, :, None, None, None]
    if oriented:
        rectangles = Rectangles.of(boxes)
        boxes = rectangles.upright

    cells, near, places = nearest_cells(boxes, strides, *batch.pixels.shape[2:])
    mask = present[:, :, None, None, None] & fitting_anchors(boxes[:, :, 0, 0, 0], anchors)[..., None] & near
    places = (places * mask).flatten(1)
    matched = outputs.gather(1, places[..., None].expand(-1, -1, outputs.shape[2])).view(*mask.shape, -1)
    found, logits = decode_boxes(matched[..., :4], cells, anchors[:, :, None], strides), matched[..., 5:]
    if oriented:
        logits, turns = logits[..., :-TURN_OUTPUTS], logits[..., -TURN_OUTPUTS:]
        misfit, angle = oriented_losses(found, turns, rectangles)
    else:
        misfit = ciou_loss(found, boxes)
    one_hot = (batch.labels[:, :, None, None, None, None] == torch.arange(logits.shape[-1], device=device)).float()
    if kind == "aligned":
        mask = aligned.uncontested(mask, misfit.detach(), places, outputs.shape[1])
    fit = (1 - misfit.detach()).clamp(min=0) * mask
    # The floor keeps a batch of background frames from weighing more than one with objects.
    matches = mask.sum().clamp(min=8 * len(outputs))
    if kind == "aligned":
        joint = aligned.score_logits(outputs, logits.shape[-1])
        own = (aligned.score_logits(matched.detach(), logits.shape[-1]) * one_hot).sum(-1)
        share = aligned.shares(mask, fit, own)
        weight = share * mask.sum() / share.sum().clamp(min=1)
        scores = {"score": aligned.score_loss(joint, share, fit, one_hot, places)}
    else:
        # Objectness learns how well its box fits, so that NMS keeps the best of neighbouring anchors.
        quality = torch.zeros_like(outputs[..., 4]).scatter_reduce_(1, places, fit.flatten(1), "amax")
        weight = mask
        scores = {
            "objectness": F.binary_cross_entropy_with_logits(outputs[..., 4], quality, reduction="sum"),
            "class": (sigmoid_focal_loss(logits, one_hot.expand_as(logits), alpha=-1).sum(-1) * mask).sum(),
        }
    terms = {"box": (misfit * weight).sum()} | scores | ({"angle": (angle * weight).sum()} if oriented else {})
    return {name: term * WEIGHTS[kind][name] / matches for name, term in terms.items()}


def fitting_anchors(boxes: Tensor, anchors: Tensor) -> Tensor:
    """A (..., level, anchor) mask. However small, large or thin a box is, its nearest anchor fits."""
    sizes = sides(boxes)[..., None, None, :]
    misfit = torch.maximum(sizes / anchors, anchors / sizes).amax(dim=-1)
    return misfit <= misfit.amin(dim=(-2, -1), keepdim=True).clamp(min=MAX_MISFIT)


def nearest_cells(boxes: Tensor, strides: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The four cells around each box's centre, over the axes (..., level, anchor, corner).

    Returns each as (column, row), whether its centre is within one stride of the box's, and its anchors' places among
    all the outputs of an image of this size.
    """
    corner, anchor = (torch.arange(count, device=boxes.device) for count in (4, ANCHORS_PER_CELL))
    middles = centres(boxes) / strides - 0.5
    cells = middles.floor() + torch.stack([corner // 2, corner % 2], dim=1)
    (column, row), columns, rows = cells.long().unbind(-1), width // strides[..., 0], height // strides[..., 0]
    near = (cells >= 0).all(-1) & (column < columns) & (row < rows) & ((cells - middles).norm(dim=-1) < 1)
    first = (rows * columns).cumsum(0) - rows * columns
    return cells, near, (first + row * columns + column) * ANCHORS_PER_CELL + anchor[:, None]
