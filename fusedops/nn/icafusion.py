"""ICAFusion's dual-modal feature fusion (Shen et al., 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.nn.attention import TokenAttention
from fusedops.nn.bite import Gate
from fusedops.nn.common import NormLayer, Pair, two_maps
from fusedops.nn.efem import Mix
from fusedops.nn.grid import Positions, resized
from fusedops.nn.sequential import Sequential, sequential
from fusedops.nn.transformer import checked_heads, feed_forward
from fusedops.runtime import arguments
from fusedops.runtime.layout import in_layout_of, poolable, to_map, to_tokens

POSITION_GRID = 16


class Enhancement(nn.Module):
    """One stream's own layers: before the attention, and after it with a learned factor on each branch."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = Mix(learn=True)
        self.positions = Positions(channels, POSITION_GRID)
        self.norm = nn.LayerNorm(channels)
        self.out = nn.Linear(channels, channels)
        self.feed_forward = feed_forward(channels)
        self.factors = Gate(4)

    def shrunk(self, x: Tensor, stride: int) -> Tensor:
        x = poolable(x)
        means = F.avg_pool2d(x, stride, ceil_mode=True, count_include_pad=False)
        maxima, mix = F.max_pool2d(x, stride, ceil_mode=True), self.mix()
        return mix * means + (1 - mix) * maxima + resized(self.positions(), means)

    def forward(self, tokens: Tensor, attended: Tensor) -> Tensor:
        alpha, beta, gamma, delta = self.factors.weight.unbind()
        tokens = alpha * self.out(attended) + beta * tokens
        return gamma * tokens + delta * self.feed_forward(tokens)


class ICAFusion(nn.Module):
    """Two maps in, one out: each is pooled, reweighted by the other's queries and added back; a 1x1 merges them.

    Args:
        heads: by default 8.
        iterations: how often the attention runs, with the same weights.
        stride: the maps are pooled by this much.
    """

    def __init__(
        self,
        channels: int,
        heads: int | None = None,
        iterations: int = 1,
        stride: int = 2,
        *,
        norm_layer: NormLayer = nn.BatchNorm2d,
    ) -> None:
        super().__init__()
        self.attention = TokenAttention(channels, checked_heads(channels, heads), kv_stride=1)
        arguments.positive_int("iterations", iterations)
        arguments.positive_int("stride", stride)
        self.channels, self.iterations, self.stride = channels, iterations, stride
        self.streams = nn.ModuleList(Enhancement(channels) for _ in range(2))
        self.merge = Sequential(nn.Conv2d(2 * channels, channels, 1, bias=False), norm_layer(channels), nn.SiLU())

    def forward(self, a: Pair, b: Tensor | None = None) -> Tensor:
        maps = two_maps(a, b, self.channels)
        streams: list[Enhancement] = list(self.streams)  # type: ignore[arg-type]
        small = [stream.shrunk(x, self.stride) for stream, x in zip(streams, maps)]
        tokens = [to_tokens(x) for x in small]
        for _ in range(self.iterations):
            # A stream gets its own values, as the other's queries weigh them: the two directions change places.
            attended = self.attention([stream.norm(x) for stream, x in zip(streams, tokens)], small[0])[::-1]
            tokens = [stream(x, update) for stream, x, update in zip(streams, tokens, attended)]
        joint = torch.cat([x + resized(to_map(update, small[0]), x) for x, update in zip(maps, tokens)], dim=1)
        return in_layout_of(sequential([self.merge], joint, changeable=True), maps[0])

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}, stride={self.stride}"
