"""CMEE-Det's loss: BCE on objectness, focal loss on the class and 0.05 · CIoU, for all boxes at once."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import complete_box_iou_loss, sigmoid_focal_loss

from fusedet.nets.detector import Boxes
from fusedet.nets.heads.anchors import STRIDES, decode_boxes

# Each term is a sum divided by the number of matches. GAIN gives SGD at the paper's 0.01 steps of a useful size.
WEIGHTS = {"box": 0.05, "objectness": 0.015, "class": 0.03}
GAIN = 100.0
MAX_MISFIT = 3.0  # a box matches the anchors whose width and height are both within this factor of its own


def anchor_loss(levels: list[Tensor], anchors: Tensor, targets: list[Boxes]) -> dict[str, Tensor]:
    """`levels` and `anchors` are those of `AnchorHead`."""
    boxes, labels = (torch.cat([target[key] for target in targets]) for key in ("boxes", "labels"))
    counts = torch.tensor([len(target["boxes"]) for target in targets])
    images = torch.repeat_interleave(counts).to(boxes.device)
    anchors = anchors.float()
    fits = fitting_anchors(boxes, anchors)

    terms: dict[str, list[Tensor]] = {name: [] for name in WEIGHTS}
    matches = 0
    for index, (level, stride) in enumerate(zip(levels, STRIDES)):
        _, height, width, per_cell, _ = level.shape
        box, anchor, cell = match(boxes, fits[:, index], stride, height, width)
        slots = ((images[box] * height + cell[:, 1]) * width + cell[:, 0]) * per_cell + anchor
        outputs = level.flatten(0, 3)
        matched = outputs.index_select(0, slots)
        misfit = complete_box_iou_loss(decode_boxes(matched[:, :4], cell, anchors[index, anchor], stride), boxes[box])
        # Objectness learns how well its box fits, so that NMS keeps the best of neighbouring anchors.
        quality = outputs.new_zeros(len(outputs)).scatter_reduce_(0, slots, 1 - misfit.detach(), "amax")
        one_hot = F.one_hot(labels[box].long(), matched.shape[1] - 5).float()
        terms["box"].append(misfit.sum())
        terms["objectness"].append(F.binary_cross_entropy_with_logits(outputs[:, 4], quality, reduction="sum"))
        terms["class"].append(sigmoid_focal_loss(matched[:, 5:], one_hot, alpha=-1, reduction="sum"))
        matches += len(box)
    # The floor keeps a batch of background frames from weighing more than one with objects.
    scale = GAIN / max(matches, 8 * len(targets))
    return {name: torch.stack(terms[name]).sum() * (weight * scale) for name, weight in WEIGHTS.items()}


def fitting_anchors(boxes: Tensor, anchors: Tensor) -> Tensor:
    """A (box, level, anchor) mask. However small, large or thin a box is, its nearest anchor fits."""
    sizes = (boxes[:, 2:] - boxes[:, :2])[:, None, None]
    misfit = torch.maximum(sizes / anchors, anchors / sizes).amax(dim=-1)
    return (misfit <= misfit.amin(dim=(1, 2), keepdim=True).clamp(min=MAX_MISFIT)) & (sizes > 0).all(dim=-1)


def match(boxes: Tensor, fits: Tensor, stride: int, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pair each box with its fitting anchors, in the cells whose centres are within one stride of its own.

    Returns each match's box index, anchor index and cell as (column, row).
    """
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / (2 * stride) - 0.5
    cells = centres.floor() + boxes.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    inside = ((cells >= 0) & (cells < boxes.new_tensor([width, height]))).all(dim=-1)
    near = inside & ((cells - centres).norm(dim=-1) < 1)
    box, anchor, corner = (fits[:, :, None] & near[:, None, :]).nonzero(as_tuple=True)
    return box, anchor, cells[box, corner].long()
