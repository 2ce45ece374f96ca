"""The anchor head: three boxes a cell at strides 8, 16 and 32, and their decoding."""

import math

import torch
from torch import Tensor, nn

STRIDES = (8, 16, 32)
# (width, height) in pixels: a tall, a square and a wide anchor at each stride.
ANCHORS = [[(side * stretch, side / stretch) for stretch in (0.67, 1.0, 1.5)] for side in (20, 56, 160)]
ANCHORS_PER_CELL = 3
MAX_LOG_SCALE = 3.0  # a box is within e^3 of its anchor's size, which also keeps it finite in float16


class AnchorHead(nn.Module):
    """Gives a (B, H, W, anchor, 4 + 1 + classes) tensor per level: box offsets, objectness and class logits."""

    anchors: Tensor

    def __init__(self, widths: list[int], num_classes: int) -> None:
        super().__init__()
        self.register_buffer("anchors", torch.tensor(ANCHORS))
        self.predictors = nn.ModuleList(nn.Conv2d(width, ANCHORS_PER_CELL * (5 + num_classes), 1) for width in widths)
        # Start from the priors: an object at one anchor in a hundred, and all classes alike.
        priors = torch.tensor([0.0] * 4 + [-math.log(99)] + [-math.log(num_classes)] * num_classes)
        for name, parameter in self.predictors.named_parameters():
            if name.endswith("bias"):
                parameter.detach().copy_(priors.repeat(ANCHORS_PER_CELL))
            else:
                nn.init.normal_(parameter, std=0.01)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = [predictor(x).permute(0, 2, 3, 1) for predictor, x in zip(self.predictors, maps)]
        return [level.reshape(*level.shape[:3], ANCHORS_PER_CELL, -1).float() for level in levels]

    def decode(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Every anchor's box (B, N, 4) and class scores (B, N, classes)."""
        boxes, scores = [], []
        for level, anchors, stride in zip(levels, self.anchors, STRIDES):
            rows, columns = (torch.arange(length, device=level.device) for length in level.shape[1:3])
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)[:, :, None]
            boxes.append(decode_boxes(level[..., :4], cells, anchors, stride).flatten(1, 3))
            scores.append((level[..., 4:5].sigmoid() * level[..., 5:].sigmoid()).flatten(1, 3))
        return torch.cat(boxes, dim=1), torch.cat(scores, dim=1)


def decode_boxes(offsets: Tensor, cells: Tensor, anchors: Tensor, stride: Tensor | int) -> Tensor:
    """Turn (..., 4) offsets from an anchor in the cell (column, row) into xyxy pixels."""
    centre = (offsets[..., :2] + cells + 0.5) * stride
    half = anchors / 2 * torch.exp(MAX_LOG_SCALE * torch.tanh(offsets[..., 2:] / MAX_LOG_SCALE))
    return torch.cat([centre - half, centre + half], dim=-1)
