"""CMEE-Det: CSPDarknet streams, fused at strides 8, 16, 32 and perhaps 4, under a PAN neck and an anchor head."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fusedet.batch import Batch
from fusedet.boxes import Boxes, Size
from fusedet.nets.backbones.darknet import PAN, darknet_stream
from fusedet.nets.backbones.encoder import Encoder
from fusedet.nets.backbones.fine import FinePAN, fine_stream
from fusedet.nets.backbones.timm_stream import TimmStream
from fusedet.nets.config import ModelConfig
from fusedet.nets.detector import Detector
from fusedet.nets.heads.anchor_loss import anchor_loss
from fusedet.nets.heads.anchors import ANCHORS_PER_CELL, STRIDES, AnchorHead
from fusedet.nets.heads.nms import suppress, suppress_for_onnx
from fusedet.nets.heads.oriented_nms import suppress_oriented_for_onnx

STAGES = (2, 3, 4)
FINE_STAGES = (1, *STAGES)


class CMEEDetector(Detector):
    one_stage = True
    output_layers = ("head.",)

    def __init__(self, config: ModelConfig, width: float, depth: float, pretrained: bool = False) -> None:
        super().__init__(config, score_threshold=0.001, nms_iou=0.6)
        width = config.width or width
        fine = 1 in config.stages
        stages, stream, neck = (FINE_STAGES, fine_stream, FinePAN) if fine else (STAGES, darknet_stream, PAN)
        if config.backbone:
            self.backbone = Encoder(config, partial(TimmStream, config.backbone, stages, pretrained), stages)
        else:
            own = partial(stream, width=width, depth=depth, double_3x3=config.double_3x3)
            self.backbone = Encoder(config, own, stages)
        self.neck = neck(self.backbone.widths, width, depth, config.double_3x3)
        self.head = AnchorHead(self.neck.widths, len(config.classes), config.boxes == "oriented")

    @property
    def fusions(self) -> dict[int, nn.Module]:
        return {int(stage): fusion for stage, fusion in self.backbone.fusions.items()}

    def output_rows(self, key: str, classes: Sequence[str]) -> list[Hashable]:
        if key == "head.anchors":
            return list(STRIDES[: len(self.head.anchors)])
        if not key.startswith("head.predictors."):
            return []
        return [(anchor, field) for anchor in range(ANCHORS_PER_CELL) for field in (*range(5), *classes)]

    def features(self, pixels: Tensor) -> list[Tensor]:
        return self.head(self.neck(self.backbone(pixels)))

    def losses(self, features: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        kind = "printed" if self.config.printed_eq20 else "aligned" if self.config.aligned_loss else "focal"
        return anchor_loss(features, self.head.anchors, batch, kind)

    def decode(self, pixels: Tensor) -> Sequence[Tensor]:
        """xyxy boxes (B, N, 4), or oriented ones (B, N, 8), and scores (B, N, classes)."""
        return self.head.decode(self.features(pixels))

    def detections(self, decoded: Sequence[Tensor], pixels: Tensor, size: Size) -> list[Boxes]:
        for_onnx = suppress_oriented_for_onnx if self.config.boxes == "oriented" else suppress_for_onnx
        nms = for_onnx if torch.jit.is_tracing() else suppress
        return nms(decoded[0], decoded[1], size, self.score_threshold, self.nms_iou, self.max_detections)
