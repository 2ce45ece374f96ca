"""The anchor head: three boxes a cell at strides 8, 16, 32 and perhaps 4, and their decoding."""

import math

import torch
from torch import Tensor, nn

from fusedet.nets.heads.oriented import TURN_OUTPUTS, UPRIGHT, turned

STRIDES = (8, 16, 32, 4)  # the optional level comes last, so that the others' weights keep their names
_SIDES = (20, 56, 160, 8)
_ORIENTED_SIDES = (12, 36, 108, 6)  # such sets are seen from the air, where objects are small
ANCHORS_PER_CELL = 3
MAX_LOG_SCALE = 3.0  # a box is within e^3 of its anchor's size, which also keeps it finite in float16


def anchors_for(levels: int, oriented: bool = False) -> Tensor:
    """(level, anchor, width and height) in pixels: a tall, a square and a wide anchor at each stride."""
    sides = (_ORIENTED_SIDES if oriented else _SIDES)[:levels]
    return torch.tensor([[(side * stretch, side / stretch) for stretch in (0.67, 1.0, 1.5)] for side in sides])


class AnchorHead(nn.Module):
    """Gives a (B, H, W, anchor, outputs) tensor per level.

    The outputs are four box offsets, objectness, the class logits and, for oriented boxes, `TURN_OUTPUTS` more. Those
    have layers of their own, so weights carry over between the two kinds.
    """

    anchors: Tensor

    def __init__(self, widths: list[int], num_classes: int, oriented: bool = False) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.register_buffer("anchors", anchors_for(len(widths), oriented))
        self.predictors = nn.ModuleList(nn.Conv2d(width, ANCHORS_PER_CELL * (5 + num_classes), 1) for width in widths)
        self.turns = nn.ModuleList(nn.Conv2d(width, ANCHORS_PER_CELL * TURN_OUTPUTS, 1) for width in widths if oriented)
        # Start from the priors: an object at one anchor in a hundred, and all classes alike.
        priors = [0.0] * 4 + [-math.log(99)] + [-math.log(num_classes)] * num_classes
        for layers, biases in ((self.predictors, priors), (self.turns, UPRIGHT)):
            for name, parameter in layers.named_parameters():
                if name.endswith("bias"):
                    parameter.detach().copy_(torch.tensor(biases).repeat(ANCHORS_PER_CELL))
                else:
                    nn.init.normal_(parameter, std=0.01)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = [_by_anchor(predictor(x)) for predictor, x in zip(self.predictors, maps)]
        if not self.turns:
            return levels
        return [torch.cat([level, _by_anchor(turn(x))], dim=-1) for level, turn, x in zip(levels, self.turns, maps)]

    def decode(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Every anchor's box (B, N, 4 or 8) and class scores (B, N, classes)."""
        boxes, scores, end = [], [], 5 + self.num_classes
        for level, anchors, stride in zip(levels, self.anchors, STRIDES):
            rows, columns = (torch.arange(length, device=level.device) for length in level.shape[1:3])
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)[:, :, None]
            upright = decode_boxes(level[..., :4], cells, anchors, stride)
            boxes.append((turned(upright, level[..., end:]) if self.turns else upright).flatten(1, 3))
            scores.append((level[..., 4:5].sigmoid() * level[..., 5:end].sigmoid()).flatten(1, 3))
        return torch.cat(boxes, dim=1), torch.cat(scores, dim=1)


def _by_anchor(outputs: Tensor) -> Tensor:
    outputs = outputs.permute(0, 2, 3, 1)
    return outputs.reshape(*outputs.shape[:3], ANCHORS_PER_CELL, -1).float()


def decode_boxes(offsets: Tensor, cells: Tensor, anchors: Tensor, stride: Tensor | int) -> Tensor:
    """Turn (..., 4) offsets from an anchor in the cell (column, row) into xyxy pixels."""
    centre = (offsets[..., :2] + cells + 0.5) * stride
    half = anchors / 2 * torch.exp(MAX_LOG_SCALE * torch.tanh(offsets[..., 2:] / MAX_LOG_SCALE))
    return torch.cat([centre - half, centre + half], dim=-1)
