"""A detector as a module with fixed shapes in and out, which is what gets exported."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.boxes import COORDINATES, Boxes
from fusedet.nets.detector import Detector


def _best(found: Boxes, limit: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Exactly `limit` rows, best first and then zeros, and how many are detections."""
    boxes, scores, labels = found["boxes"], found["scores"], found["labels"].int()
    scores, order = torch.cat([scores, torch.zeros(limit)]).topk(limit)
    boxes = torch.cat([boxes, torch.zeros(limit, COORDINATES)])[order]
    labels = torch.cat([labels, torch.zeros(limit, dtype=torch.int32)])[order]
    return boxes, scores, labels, (scores > 0).float().sum().int()


class DetectorGraph(nn.Module):
    """Scaled frames of one shape in; `output_names` out, followed by `probes`, inner tensors for the check."""

    def __init__(self, model: Detector, shape: tuple[int, int, int, int], nms: bool) -> None:
        super().__init__()
        if not nms and not model.one_stage:
            raise ValueError("only CMEE-Det exports without NMS: Faster R-CNN needs it between its two stages")
        self.model, self.shape, self.nms = model, shape, nms
        self.output_names = ["boxes", "scores", "labels", "count"] if nms else ["boxes", "scores"]
        self.eval()

    def pixels(self, images: Tensor) -> Tensor:
        height, width = self.shape[2:]
        bottom, right = self.model.config.padded_size(height, width)
        margins = [0, right - width, 0, bottom - height]
        return F.pad(self.model.normalise(images), margins) if any(margins) else self.model.normalise(images)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model, pixels = self.model, self.pixels(images)
        probes = model.decode(pixels)
        if not self.nms:
            return tuple(probes)
        results = model.detections(probes, pixels, self.shape[2:])
        columns = zip(*(_best(found, model.max_detections) for found in results))
        return *(torch.stack(column) for column in columns), *probes
