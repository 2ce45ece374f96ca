"""Guided Attentive Feature Fusion."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.nn.common import NormLayer, Pair, reduced, two_maps
from fusedops.runtime.layout import in_layout_of


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, hidden, bias=False)
        self.excite = nn.Linear(hidden, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(F.relu(self.squeeze(x.mean((2, 3))))).sigmoid()[..., None, None]


class GAFF(nn.Module):
    """Two maps in, one out: each is reweighted by squeeze-excitation and gains a gated share of the other."""

    def __init__(self, channels: int, reduction: int = 4, *, norm_layer: NormLayer = nn.BatchNorm2d) -> None:
        super().__init__()
        hidden = reduced(channels, reduction)
        self.channels = channels
        self.reweigh = nn.ModuleList(SqueezeExcite(channels, hidden) for _ in range(2))
        self.guide = nn.ModuleList(nn.Conv2d(2 * channels, channels, 1, bias=False) for _ in range(2))
        self.merge = nn.Conv2d(2 * channels, channels, 1, bias=False)
        self.norm = norm_layer(channels)

    def forward(self, a: Pair, b: Tensor | None = None) -> Tensor:
        a, b = two_maps(a, b, self.channels)
        joint = torch.cat([a, b], dim=1)
        guided = [
            reweigh(own) + guide(joint).sigmoid() * other
            for reweigh, guide, own, other in zip(self.reweigh, self.guide, (a, b), (b, a))
        ]
        return in_layout_of(self.norm(self.merge(torch.cat(guided, dim=1))), a)
