"""A detector as a module with fixed shapes in and out, which is what gets exported."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms

from fusedet.nets.cmee import CMEEDetector
from fusedet.nets.detector import Boxes, Detector, Size, padded
from fusedet.nets.heads.anchors import NMS_CANDIDATES


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's own per-class NMS: boxes (1, N, 4) and scores (1, classes, N) give rows of (0, class, box).

    torchvision's traces to branches and to boxes shifted by class, which half precision would round.
    """

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, limit: Tensor, iou: Tensor, threshold: Tensor) -> Tensor:
        rows = (scores > threshold).nonzero()
        return rows[batched_nms(boxes[0, rows[:, 2]], scores[0, rows[:, 1], rows[:, 2]], rows[:, 1], float(iou))]

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


def _suppress(model: Detector, boxes: Tensor, scores: Tensor, size: Size) -> Boxes:
    """`anchor_head.suppress`, less the final sort and cut, in operators that TensorRT reads."""
    classes, limit = len(model.classes), model.max_detections
    scores, flat = scores.flatten().topk(min(max(NMS_CANDIDATES, limit), int(scores.numel())))
    anchors = torch.div(flat, classes, rounding_mode="trunc")
    labels = flat - anchors * classes
    boxes = boxes[anchors].relu().minimum(boxes.new_tensor([size[1], size[0]] * 2))
    has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    by_class = scores * ((labels == torch.arange(classes)[:, None]) & has_area).float()
    settings = torch.tensor([limit]), torch.tensor([float(model.nms_iou)]), torch.tensor([float(model.score_threshold)])
    kept = _NonMaxSuppression.apply(boxes[None], by_class[None], *settings)[:, 2]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def _best(found: Boxes, limit: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Exactly `limit` rows, best first and then zeros, and how many are detections."""
    boxes, scores, labels = found["boxes"], found["scores"], found["labels"].int()
    scores, order = torch.cat([scores, torch.zeros(limit)]).topk(limit)
    boxes = torch.cat([boxes, torch.zeros(limit, 4)])[order]
    labels = torch.cat([labels, torch.zeros(limit, dtype=torch.int32)])[order]
    return boxes, scores, labels, (scores > 0).float().sum().int()


class DetectorGraph(nn.Module):
    """Scaled frames of one shape in; `output_names` out, followed by `probes`, inner tensors for the check."""

    def __init__(self, model: Detector, shape: tuple[int, int, int, int], nms: bool) -> None:
        super().__init__()
        if not nms and not isinstance(model, CMEEDetector):
            raise ValueError("only CMEE-Det exports without NMS: Faster R-CNN needs it between its two stages")
        self.model, self.shape, self.nms = model, shape, nms
        self.output_names = ["boxes", "scores", "labels", "count"] if nms else ["boxes", "scores"]
        self.eval()

    def pad(self, images: Tensor) -> Tensor:
        height, width = self.shape[2:]
        if (padded(height), padded(width)) == (height, width):
            return images
        margins = [0, padded(width) - width, 0, padded(height) - height]
        return F.pad(images - self.model.mean, margins) + self.model.mean

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model, batch, count, size = self.model, self.pad(images), self.shape[0], self.shape[2:]
        probes: list[Tensor] = []
        if isinstance(model, CMEEDetector):
            probes += model.decode(batch)
            if not self.nms:
                return tuple(probes)
            results = [_suppress(model, probes[0][index], probes[1][index], size) for index in range(count)]
        else:
            backbone = model.get_submodule("backbone")
            with backbone.register_forward_hook(lambda _module, _inputs, maps: probes.extend(maps.values())):
                results = model.detect(batch, [size] * count)
        columns = zip(*(_best(found, model.max_detections) for found in results))
        return *(torch.stack(column) for column in columns), *probes
