"""CSPDarknet and PAN with a level at stride 4. Their other layers keep their names, so weights carry over."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.nets.backbones.darknet import PAN, conv, darknet_stream, neck_block, stage_widths
from fusedet.nets.backbones.encoder import Step, Stream

_LAYERS_TO_STRIDE_4 = 3  # the stem, a halving convolution and its block


class _PausedEarly(Stream):
    def steps(self, images: Tensor) -> Sequence[Step]:
        first, *rest = self.stages
        layers = list(first.children())
        return [nn.Sequential(*layers[:_LAYERS_TO_STRIDE_4]), nn.Sequential(*layers[_LAYERS_TO_STRIDE_4:]), *rest]


def fine_stream(channels: int, width: float, depth: float, double_3x3: bool) -> Stream:
    """A stream that pauses at strides 4, 8, 16 and 32."""
    return _PausedEarly(list(darknet_stream(channels, width, depth, double_3x3).stages), stage_widths(width)[1:])


class FinePAN(PAN):
    """Passes context on from stride 8 to 4, and gives that map last."""

    def __init__(self, inputs: list[int], width: float, depth: float, double_3x3: bool) -> None:
        super().__init__(inputs[1:], width, depth, double_3x3)
        finest = stage_widths(width)[1]
        self.narrow_8 = conv(self.widths[0], finest)
        self.top_down_4 = neck_block(finest + inputs[0], finest, depth, double_3x3)
        self.widths = [*self.widths, finest]

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        outputs = super().forward(maps[1:])
        context = F.interpolate(self.narrow_8(outputs[0]), scale_factor=2.0)
        return [*outputs, self.top_down_4(torch.cat([context, maps[0]], dim=1))]
