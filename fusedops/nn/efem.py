"""Edge Feature Enhancement Module (CMEE-Det, Eqs. 1 to 6)."""

import torch
from torch import Tensor, nn

from fusedops.hybrid_pool import pool, pool_and_convolve
from fusedops.nn.common import NormLayer, one_map, separable
from fusedops.nn.sequential import gated, sequential, unpacked
from fusedops.runtime import arguments
from fusedops.runtime.layers import is_depthwise, is_stock
from fusedops.sigmoid_gate import three_uses, three_uses_one_subtracted


class Mix(nn.Module):
    """λ, as a logit that starts at 0. It is named `bias` so that hosts train it, and without weight decay."""

    bias: Tensor

    def __init__(self, learn: bool) -> None:
        super().__init__()
        if learn:
            self.bias = nn.Parameter(torch.zeros(1))
        else:
            self.register_buffer("bias", torch.zeros(1))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self) -> Tensor:
        return self.bias.sigmoid().reshape(())


class EFEM(nn.Module):
    """x + x * sigmoid(BN(1x1(edge))), where edge = hybrid_pool_diff_conv(separable(x), x, λ).

    Args:
        dense: use a full 3x3 for the edge, not a depthwise one.
        learn_mix: learn λ; otherwise it stays 0.5.
    """

    def __init__(
        self, channels: int, dense: bool = False, learn_mix: bool = True, *, norm_layer: NormLayer = nn.BatchNorm2d
    ) -> None:
        super().__init__()
        arguments.positive_int("channels", channels)
        arguments.flag("dense", dense)
        arguments.flag("learn_mix", learn_mix)
        self.channels = channels
        self.smooth = separable(channels, norm_layer)
        self.mix = Mix(learn_mix)
        # The BN that follows would cancel a bias.
        self.edge = nn.Conv2d(channels, channels, 3, padding=1, groups=1 if dense else channels, bias=False)
        self.gate = nn.Sequential(nn.Conv2d(channels, channels, 1, bias=False), norm_layer(channels))

    def forward(self, x: Tensor) -> Tensor:
        x = one_map("x", x, self.channels)
        layers = unpacked(self.smooth)
        rectify = is_stock(nn.ReLU, layers[-1])  # The pooling takes it, whatever kind of norm comes before.
        layers = layers[:-1] if rectify else layers
        if is_depthwise(self.edge):
            source, base, x = three_uses(x)
            smooth = sequential(layers, source)
            edge = pool_and_convolve(smooth, base, self.mix(), self.edge.weight, self.edge.bias, rectify)
        else:
            source, subtract_x, x = three_uses_one_subtracted(x)
            edge = subtract_x(self.edge(pool(sequential(layers, source), self.mix(), rectify)))
        return self.enhance(x, edge)

    def enhance(self, x: Tensor, edge: Tensor) -> Tensor:
        """Eqs. 5 and 6, for an edge map however it was made."""
        return gated([self.gate], edge, x)
