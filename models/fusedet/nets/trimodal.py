"""The tri-modal detector: MiT streams, fused at any of four stages, under torchvision's FPN and Faster R-CNN."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from fusedet.batch import Batch
from fusedet.boxes import Boxes, Size, has_area, parted
from fusedet.nets.backbones.encoder import Encoder
from fusedet.nets.backbones.mit import HEADS, mit_stream
from fusedet.nets.backbones.timm_stream import TimmStream
from fusedet.nets.config import ModelConfig
from fusedet.nets.detector import Detector

STAGES = (1, 2, 3, 4)
LEVELS = ["0", "1", "2", "3", "pool"]


class PyramidBackbone(nn.Module):
    """Maps a normalised batch to five 256-wide maps, finest first."""

    out_channels = 256

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.fpn = FeaturePyramidNetwork(encoder.widths, self.out_channels, LastLevelMaxPool())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict(zip(LEVELS, self.encoder(images))))


class TriModalDetector(Detector):
    one_stage = False
    output_layers = ("roi_heads.", "rpn.head.cls_logits.", "rpn.head.bbox_pred.")

    def __init__(
        self, config: ModelConfig, widths: Sequence[int], depths: Sequence[int], pretrained: bool = False
    ) -> None:
        super().__init__(config, score_threshold=0.05, nms_iou=0.5)
        if config.backbone:
            encoder = Encoder(config, partial(TimmStream, config.backbone, STAGES, pretrained), STAGES)
        else:
            encoder = Encoder(config, partial(mit_stream, widths=widths, depths=depths), STAGES, HEADS)
        self.backbone = PyramidBackbone(encoder)
        pooler = MultiScaleRoIAlign(LEVELS, output_size=7, sampling_ratio=2)
        # Left unset, these are guessed once from the first batch, wrongly if its frames are small.
        pooler.scales, pooler.map_levels = [2.0**-level for level in range(2, 7)], LevelMapper(2, 6)
        anchors = AnchorGenerator(((32,), (64,), (128,), (256,), (512,)), ((0.5, 1.0, 2.0),) * 5)
        heads = FasterRCNN(self.backbone, len(config.classes) + 1, rpn_anchor_generator=anchors, box_roi_pool=pooler)
        self.rpn, self.roi_heads = heads.rpn, heads.roi_heads
        for regressor in (self.rpn.head.bbox_pred, self.roi_heads.box_predictor.bbox_pred):
            regressor.register_forward_hook(_undo_autocast)

    @property
    def fusions(self) -> dict[int, nn.Module]:
        return {int(stage): fusion for stage, fusion in self.backbone.encoder.fusions.items()}

    def sample_rois(self, per_image: int) -> None:
        self.roi_heads.fg_bg_sampler.batch_size_per_image = per_image

    def output_rows(self, key: str, classes: Sequence[str]) -> list[Hashable]:
        if not key.startswith("roi_heads.box_predictor."):
            return []
        return [(name, part) for name in (None, *classes) for part in range(4 if "bbox_pred" in key else 1)]

    def features(self, pixels: Tensor) -> list[Tensor]:
        # Anchors take the maps' dtype; see `_undo_autocast`.
        return [x.to(self.mean.dtype) for x in self.backbone(pixels).values()]

    def losses(self, features: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        if not self.training:
            raise ValueError("Faster R-CNN gives losses only in training mode; call model.train()")
        maps, sizes, targets = dict(zip(LEVELS, features)), list(batch.sizes), _for_torchvision(batch)
        proposals, rpn = self.rpn(ImageList(batch.pixels, sizes), maps, targets)
        _, head = self.roi_heads(maps, proposals, sizes, targets)
        return {
            "box": head["loss_box_reg"],
            "class": head["loss_classifier"],
            "rpn_box": rpn["loss_rpn_box_reg"],
            "objectness": rpn["loss_objectness"],
        }

    def detections(self, decoded: Sequence[Tensor], pixels: Tensor, size: Size) -> list[Boxes]:
        self.roi_heads.score_thresh = self.score_threshold
        self.roi_heads.nms_thresh = self.nms_iou
        self.roi_heads.detections_per_img = self.max_detections
        maps, sizes = dict(zip(LEVELS, decoded)), [size] * int(pixels.shape[0])
        proposals, _ = self.rpn(ImageList(pixels, sizes), maps)
        detections, _ = self.roi_heads(maps, proposals, sizes)
        return [found | {"labels": found["labels"] - 1} for found in detections]


def _undo_autocast(layer: Any, inputs: Any, offsets: Tensor) -> Tensor:
    """torchvision decodes boxes in the offsets' dtype, and bfloat16 would round them to several pixels."""
    return offsets.to(layer.weight.dtype)


def _for_torchvision(batch: Batch) -> list[Boxes]:
    """It keeps label 0 for the background, and a box with no area would make its loss infinite."""
    present = batch.mask & has_area(batch.boxes)
    return parted({"boxes": batch.boxes[present], "labels": batch.labels[present] + 1}, present.sum(1).tolist())
