"""Modality-Aware Gated Exchange."""

import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.exchange import COMBINATIONS, gated_exchange
from fusedops.gate_inputs import gate_inputs
from fusedops.nn.common import Pair, reduced, two_maps
from fusedops.runtime import arguments


class MAGE(nn.Module):
    """Two maps in, two out: each gains the other through a channel gate and a spatial gate made from both.

    Args:
        reduction: narrows the hidden layer of both gates.
        combine: the gates' "product", as in the paper, or their "mean", as in its authors' code.
    """

    def __init__(self, channels: int, reduction: int = 1, combine: str = "product") -> None:
        super().__init__()
        arguments.choice("combine", combine, COMBINATIONS)
        hidden = reduced(channels, reduction)
        self.channels, self.combine = channels, combine
        self.channel_hidden = nn.Linear(4 * channels, 4 * channels // reduction)
        self.channel_out = nn.Linear(4 * channels // reduction, 2 * channels)
        self.spatial_hidden = nn.Conv2d(2 * channels, hidden, 1)
        self.spatial_out = nn.Conv2d(hidden, 2, 1)

    def forward(self, a: Pair, b: Tensor | None = None) -> tuple[Tensor, Tensor]:
        a, b, summary, spatial_logits = gate_inputs(
            *two_maps(a, b, self.channels), self.spatial_hidden, self.spatial_out
        )
        channel_gates = self.channel_out(F.relu(self.channel_hidden(summary))).sigmoid()
        spatial_gates = spatial_logits.sigmoid()
        return gated_exchange(a, b, channel_gates.reshape(-1, 2, self.channels), spatial_gates, combine=self.combine)

    def extra_repr(self) -> str:
        return f"combine={self.combine!r}"
