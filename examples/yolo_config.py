"""A two-stream YOLO-style model built from a config list, as the YOLO forks build theirs from YAML.

To use the blocks in such a fork, import them in the file that holds its model parser, and add the branches
that are marked below to the parser's if-chain.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.nn import CFT, CMFFM, CSSA, EFEM, GAFF, MAGE, MSFFM, BiTE, ICAFusion, Sequential

# Each row is [from, module, arguments]. `from` is an earlier row, -1 for the previous one, or a list of rows.
CONFIG: list[list[Any]] = [
    [-1, "Channels", [0, 3]],  # 0: RGB
    [-1, "Down", [64, 4]],
    [-1, "Down", [128, 2]],
    [-1, "EFEM", []],
    [-1, "MSFFM", [[1, 2, 4], True]],  # 4: stride 8, with the shortcut
    ["image", "Channels", [3, 4]],  # 5: thermal
    [-1, "Down", [64, 4]],
    [-1, "Down", [128, 2]],
    [-1, "EFEM", []],
    [-1, "MSFFM", [[1, 2, 4], True]],  # 9: stride 8
    [[4, 9], "CMFFM", [2]],  # 10: fused, with 2 heads
    [4, "Down", [256, 2]],
    [9, "Down", [256, 2]],
    [[11, 12], "MAGE", []],  # 13: a pair of maps
    [-1, "BiTE", []],  # 14: fused, stride 16. A block of two maps takes the pair whole
    [13, "Pick", [0]],  # Any other layer needs one of them.
    [-1, "Down", [512, 2]],
    [13, "Pick", [1]],
    [-1, "Down", [512, 2]],
    [[16, 18], "ICAFusion", []],  # 19: fused, stride 32
    [[10, 14, 19], "Head", [3]],
]


class Channels(nn.Module):
    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, image: Tensor) -> Tensor:
        return image[:, self.start : self.stop]


class Pick(nn.Module):
    """One map of the pair that MAGE or CFT gives."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, pair: tuple[Tensor, Tensor]) -> Tensor:
        return pair[self.index]


class Down(Sequential):
    """Stock layers under their usual keys, with the norm and SiLU fused."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        convolution = nn.Conv2d(inputs, outputs, 2 * stride - 1, stride, stride - 1, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Head(nn.ModuleList):
    """For each cell of each level: a box, its objectness and the classes' logits."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__(nn.Conv2d(width, 5 + classes, 1) for width in widths)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [predict(x) for predict, x in zip(self, maps)]


OF_TWO_MAPS = (CMFFM, MAGE, BiTE, CSSA, GAFF, CFT, ICAFusion)
MODULES = {kind.__name__: kind for kind in (Channels, Down, Head, Pick, EFEM, MSFFM, *OF_TWO_MAPS)}


def parse(config: list[list[Any]], width_multiple: float) -> nn.ModuleList:
    layers, widths = nn.ModuleList(), []
    for source, name, arguments in config:
        kind = MODULES[name]
        # ---- Add these three branches. A block keeps the width of its input, which is its first argument.
        if kind in (EFEM, MSFFM):
            width = widths[source]
            arguments = [width, *arguments]
        elif kind in OF_TWO_MAPS:
            width = widths[source[0] if isinstance(source, list) else source]
            arguments = [width, *arguments]
        elif kind is Pick:
            width = widths[source]
        # ---- The rest stands for what the fork already has.
        elif kind is Down:
            width = 8 * math.ceil(arguments[0] * width_multiple / 8)
            arguments = [widths[source], width, *arguments[1:]]
        elif kind is Channels:
            width = arguments[1] - arguments[0]
        else:
            width, arguments = 0, [[widths[row] for row in source], *arguments]
        layers.append(kind(*arguments))
        widths.append(width)
    return layers


class Model(nn.Module):
    def __init__(self, config: list[list[Any]] = CONFIG, width_multiple: float = 0.25) -> None:
        super().__init__()
        self.layers, self.sources = parse(config, width_multiple), [row[0] for row in config]
        # The forks find their strides with a forward pass on the CPU, where the blocks take their PyTorch form.
        self.strides = [64 // level.shape[2] for level in self(torch.zeros(1, 4, 64, 64))]

    def forward(self, image: Tensor) -> list[Tensor]:
        outputs: dict[Any, Any] = {"image": image, -1: image}
        for row, (layer, source) in enumerate(zip(self.layers, self.sources)):
            inputs = [outputs[index] for index in source] if isinstance(source, list) else outputs[source]
            outputs[row] = outputs[-1] = layer(inputs)
        return outputs[-1]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().to(device)
    levels = model(torch.rand(2, 4, 96, 128, device=device))
    sum(level.square().mean() for level in levels).backward()
    for stride, level in zip(model.strides, levels):
        print(f"stride {stride}: {tuple(level.shape)}")
