"""Any timm feature extractor as a stream."""

import math
from collections.abc import Sequence
from typing import Any

import timm
import torch.nn.functional as F
from timm.models import FeatureListNet
from torch import Tensor, nn

from fusedet.nets.backbones.encoder import Step, Stream
from fusedet.nets.config import STAGE_STRIDES
from fusedops.nn.functional import sequential

SUGGESTED = "resnet18.a1_in1k, cs3darknet_focus_m or pvt_v2_b1"


class TimmStream(Stream):
    """timm adapts the stem to `channels`, pretrained weights included.

    A model that is a plain chain of stages at our strides is paused after each, like our own streams. Any other
    runs whole, and its nearest maps are resampled to our strides; rectified maps then do not flow back into it.
    """

    def __init__(self, name: str, stages: Sequence[int], pretrained: bool, channels: int) -> None:
        if not timm.is_model(name):
            raise ValueError(f"unknown backbone {name!r}; choose from timm.list_models(), such as {SUGGESTED}")
        try:
            net: Any = timm.create_model(name, features_only=True, pretrained=pretrained, in_chans=channels)
        except (RuntimeError, AssertionError, NotImplementedError) as error:
            raise ValueError(f"timm cannot make a backbone of {name!r} ({error}); try {SUGGESTED}") from error
        info = net.feature_info
        strides = [STAGE_STRIDES[stage] for stage in stages]
        picks = [_nearest(info.reduction(), stride) for stride in strides]
        super().__init__([], [info.channels()[pick] for pick in picks])
        self.net, self.strides, self.picks = net, strides, picks
        self.channels_at_end = getattr(net, "output_fmt", None) == "NHWC"
        self.fixed_size = net.pretrained_cfg["input_size"][1:] if net.pretrained_cfg.get("fixed_input_size") else None
        self.is_chain = (
            isinstance(net, FeatureListNet)
            and not (net.concat or self.channels_at_end or self.fixed_size)
            and [info.reduction()[pick] for pick in picks] == strides
        )
        self.pauses = [list(net.return_layers)[pick] for pick in picks if self.is_chain]

    def steps(self, images: Tensor) -> Sequence[Step]:
        sizes = [(images.shape[2] // stride, images.shape[3] // stride) for stride in self.strides]
        if self.is_chain:
            names, modules = list(self.net.keys()), list(self.net.values())
            ends = [names.index(name) + 1 for name in self.pauses]
            return [_through(modules[start:end], size) for start, end, size in zip([0, *ends], ends, sizes)]
        maps = self.net(_resampled(images, self.fixed_size) if self.fixed_size else images)
        picked = [maps[pick].permute(0, 3, 1, 2) if self.channels_at_end else maps[pick] for pick in self.picks]
        return [_constant(_resampled(x, size)) for x, size in zip(picked, sizes)]


def _through(modules: Sequence[nn.Module], size: Sequence[int]) -> Step:
    return lambda x: _resampled(sequential(modules, x), size)


def _constant(x: Tensor) -> Step:
    return lambda _: x


def _nearest(reductions: Sequence[int], stride: int) -> int:
    """The index of the deepest map among those nearest to `stride`."""
    return min(reversed(range(len(reductions))), key=lambda index: abs(math.log(reductions[index] / stride)))


def _resampled(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if tuple(x.shape[2:]) == tuple(size) else F.interpolate(x, tuple(size), mode="bilinear")
