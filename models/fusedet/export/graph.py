"""A detector as a module with fixed shapes in and out, which is what gets exported."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.boxes import BOX_KINDS, Boxes, from_rows, rows_of
from fusedet.nets.detector import Detector


def _best(found: Boxes, limit: int, coordinates: int) -> Boxes:
    """Exactly `limit` rows, best first and then zeros, and how many are detections."""
    scores, order = torch.cat([found["scores"], torch.zeros(limit)]).topk(limit)
    boxes = torch.cat([rows_of(found), torch.zeros(limit, coordinates)])[order]
    labels = torch.cat([found["labels"].int(), torch.zeros(limit, dtype=torch.int32)])[order]
    return from_rows(boxes) | {"scores": scores, "labels": labels, "count": (scores > 0).float().sum().int()}


class DetectorGraph(nn.Module):
    """Scaled frames of one shape in; `output_names` out, followed after NMS by inner tensors for the check."""

    def __init__(self, model: Detector, shape: tuple[int, int, int, int], nms: bool) -> None:
        super().__init__()
        if not nms and not model.one_stage:
            raise ValueError("only CMEE-Det exports without NMS: Faster R-CNN needs it between its two stages")
        self.model, self.shape, self.nms = model, shape, nms
        self.output_names = ["boxes", "scores", "labels", "count"] if nms else ["boxes", "scores"]
        self.output_names += ["corners"] if model.config.boxes == "oriented" else []
        self.eval()

    def pixels(self, images: Tensor) -> Tensor:
        height, width = self.shape[2:]
        bottom, right = self.model.config.padded_size(height, width)
        margins = [0, right - width, 0, bottom - height]
        return F.pad(self.model.normalise(images), margins) if any(margins) else self.model.normalise(images)

    def before_nms(self, decoded: Sequence[Tensor]) -> list[Tensor]:
        """The last tensors that the graph gives."""
        if self.nms:
            return list(decoded)
        outputs = from_rows(decoded[0]) | {"scores": decoded[1]}
        return [outputs[name] for name in self.output_names]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model, pixels = self.model, self.pixels(images)
        decoded = model.decode(pixels)
        if not self.nms:
            return tuple(self.before_nms(decoded))
        results = model.detections(decoded, pixels, self.shape[2:])
        padded = [_best(found, model.max_detections, BOX_KINDS[model.config.boxes]) for found in results]
        return *(torch.stack([each[name] for each in padded]) for name in self.output_names), *decoded
