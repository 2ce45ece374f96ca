"""CSPDarknet and the PAN neck."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.nets.backbones.encoder import Stream
from fusedops.nn import Sequential
from fusedops.nn.functional import Branch, concatenated, forked, sequential
from fusedops.runtime.backend import is_exporting
from fusedops.runtime.layout import poolable
from fusedops.runtime.precision import without_autocast


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


def stage_widths(width: float) -> list[int]:
    """The widths at strides 2, 4, 8, 16 and 32."""
    return [round(64 * width) * 2**level for level in range(5)]


def scaled_depth(blocks: int, depth: float) -> int:
    return max(1, round(blocks * depth))


class CSPBlock(nn.Module):
    """Half of the width goes through a chain of bottlenecks and half goes round it (the C3 block).

    A bottleneck is a convolution of `kernel`, and then a 3x3.
    """

    def __init__(self, inputs: int, outputs: int, blocks: int, residual: bool = True, kernel: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.enter = conv(inputs, half)
        self.bypass = conv(inputs, half)
        self.chain = nn.ModuleList(nn.Sequential(conv(half, half, kernel), conv(half, half, 3)) for _ in range(blocks))
        self.merge = conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        deep, bypass = forked([self.enter, self.bypass], x)
        for bottleneck in self.chain:
            x = sequential(*deep)
            deep = Branch([bottleneck], x, x if self.residual else None)
        return self.merge(concatenated(deep, bypass))


class PyramidPooling(nn.Module):
    """Maxima over windows of 1, 5, 9 and 13 cells, each made from the one before (SPPF)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = conv(channels, channels // 2)
        self.merge = conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.reduce(x)]
        for _ in range(3):
            pyramid.append(F.max_pool2d(poolable(pyramid[-1]), 5, stride=1, padding=2))
        return self.merge(torch.cat(pyramid, dim=1))


def darknet_stream(channels: int, width: float, depth: float, double_3x3: bool) -> Stream:
    """A stream that pauses at strides 8, 16 and 32."""
    widths = stage_widths(width)
    # A second 3x3 would be costliest in weights at stride 32, where a cell already sees far.
    depths, kernels = ((3, 6, 6, 3), (3, 3, 3, 1)) if double_3x3 else ((3, 6, 9, 3), (1, 1, 1, 1))
    down = [
        [conv(inputs, outputs, 3, 2), CSPBlock(outputs, outputs, scaled_depth(blocks, depth), kernel=kernel)]
        for inputs, outputs, blocks, kernel in zip(widths, widths[1:], depths, kernels)
    ]
    stages = [
        nn.Sequential(conv(channels, widths[0], 6, 2), *down[0], *down[1]),
        nn.Sequential(*down[2]),
        nn.Sequential(*down[3], PyramidPooling(widths[4])),
    ]
    return Stream(stages, widths[2:])


def neck_block(inputs: int, outputs: int, depth: float, double_3x3: bool, kernel: int = 3) -> CSPBlock:
    return CSPBlock(inputs, outputs, scaled_depth(3, depth), residual=double_3x3, kernel=kernel if double_3x3 else 1)


class PAN(nn.Module):
    """Passes context from stride 32 down to 8, then detail back up."""

    def __init__(self, inputs: list[int], width: float, depth: float, double_3x3: bool) -> None:
        super().__init__()
        self.widths = fine, middle, coarse = stage_widths(width)[2:]
        block = partial(neck_block, depth=depth, double_3x3=double_3x3)
        self.narrow_32 = conv(inputs[2], middle)
        self.top_down_16 = block(middle + inputs[1], middle)
        self.narrow_16 = conv(middle, fine)
        self.top_down_8 = block(fine + inputs[0], fine)
        self.halve_8 = conv(fine, fine, 3, 2)
        self.bottom_up_16 = block(2 * fine, middle)
        self.halve_16 = conv(middle, middle, 3, 2)
        self.bottom_up_32 = block(2 * middle, coarse, kernel=1)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        context_32 = self.narrow_32(maps[2])
        context_16 = self.narrow_16(self.top_down_16(_doubled_beside(context_32, maps[1])))
        out_8 = self.top_down_8(_doubled_beside(context_16, maps[0]))
        out_16 = self.bottom_up_16(concatenated(Branch([self.halve_8], out_8), Branch([], context_16)))
        out_32 = self.bottom_up_32(concatenated(Branch([self.halve_16], out_16), Branch([], context_32)))
        return [out_8, out_16, out_32]


def _doubled_beside(coarse: Tensor, fine: Tensor) -> Tensor:
    # CUDA's autocast would widen these copies to float32, and the whole concatenation with them.
    with nullcontext() if is_exporting() else without_autocast(coarse):
        doubled = F.interpolate(coarse, scale_factor=2.0)
    return torch.cat([doubled, fine], dim=1)
