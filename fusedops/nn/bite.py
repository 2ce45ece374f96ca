"""Bidirectional Token Exchange."""

import torch
from torch import Tensor, nn

from fusedops.depthwise import depthwise_merge
from fusedops.nn.attention import TokenAttention
from fusedops.nn.common import Pair, two_maps
from fusedops.runtime import arguments
from fusedops.runtime.layout import in_layout_of, to_map, to_tokens


class Gate(nn.Module):
    """Per-channel factors that start at 1, in a module of their own so that hosts find a `weight` to train."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)


class BiTE(nn.Module):
    """Two maps in, one out: each stream adds its attention over the other; a depthwise 3x3 and a 1x1 merge them.

    Args:
        heads: by default the fewest that are at most 32 wide.
        gated: pass the attention through a learned per-channel gate.
        kv_stride: average-pool the keys and values by this much.
    """

    def __init__(self, channels: int, heads: int | None = None, gated: bool = False, kv_stride: int = 1) -> None:
        super().__init__()
        arguments.positive_int("channels", channels)
        arguments.flag("gated", gated)
        self.channels = channels
        self.attention = TokenAttention(channels, heads, kv_stride)
        self.gate = Gate(2 * channels) if gated else None
        self.depthwise = nn.Conv2d(2 * channels, 2 * channels, 3, padding=1, groups=2 * channels)
        self.merge = nn.Conv2d(2 * channels, channels, 1)

    def forward(self, a: Pair, b: Tensor | None = None) -> Tensor:
        a, b = two_maps(a, b, self.channels)
        gates = None if self.gate is None else self.gate.weight
        new_a, new_b = self.attention([to_tokens(a), to_tokens(b)], a, residual=True, gates=gates)
        return in_layout_of(depthwise_merge(to_map(new_a, a), to_map(new_b, a), self.depthwise, self.merge), a)
