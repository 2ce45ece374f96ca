"""CMEE-Det: CSPDarknet streams, fused at strides 8, 16 and 32, under a PAN neck and an anchor head."""

from functools import partial

from torch import Tensor, nn

from fusedet.nets.backbones.darknet import PAN, darknet_stream
from fusedet.nets.backbones.encoder import Encoder
from fusedet.nets.backbones.timm_stream import TimmStream
from fusedet.nets.config import ModelConfig
from fusedet.nets.detector import Boxes, Detector, Size
from fusedet.nets.heads.anchor_loss import anchor_loss
from fusedet.nets.heads.anchors import AnchorHead, suppress

STAGES = (2, 3, 4)


class CMEEDetector(Detector):
    def __init__(self, config: ModelConfig, width: float, depth: float, pretrained: bool = False) -> None:
        super().__init__(config, score_threshold=0.001, nms_iou=0.6)
        width = config.width or width
        if config.backbone:
            self.backbone = Encoder(config, partial(TimmStream, config.backbone, STAGES, pretrained), STAGES)
        else:
            self.backbone = Encoder(config, partial(darknet_stream, width=width, depth=depth), STAGES)
        self.neck = PAN(self.backbone.widths, width, depth)
        self.head = AnchorHead(self.neck.widths, len(config.classes))

    @property
    def fusions(self) -> dict[int, nn.Module]:
        return {int(stage): fusion for stage, fusion in self.backbone.fusions.items()}

    def network(self, batch: Tensor) -> list[Tensor]:
        """The head's raw outputs for a padded batch. It never waits on the host, forward or backward."""
        return self.head(self.neck(self.backbone(self.normalise(batch))))

    def decode(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """From a padded batch to xyxy boxes (B, N, 4) and scores (B, N, classes) before NMS. Traceable."""
        return self.head.decode(self.network(batch))

    def losses(self, batch: Tensor, sizes: list[Size], targets: list[Boxes]) -> dict[str, Tensor]:
        return anchor_loss(self.network(batch), self.head.anchors, targets)

    def detect(self, batch: Tensor, sizes: list[Size]) -> list[Boxes]:
        return [
            suppress(boxes, scores, size, self.score_threshold, self.nms_iou, self.max_detections)
            for boxes, scores, size in zip(*self.decode(batch), sizes)
        ]
