"""Cross-Modality Fusion Transformer (Fang et al., 2021)."""

import torch
from torch import Tensor, nn

from fusedops.attention import bidirectional_cross_attention
from fusedops.nn.common import Pair, two_maps
from fusedops.nn.grid import Positions, pooled, resized
from fusedops.nn.transformer import checked_heads, feed_forward
from fusedops.runtime import arguments
from fusedops.runtime.layout import in_layout_of, to_map, to_tokens


class JointLayer(nn.Module):
    """A transformer layer over both streams' tokens, which lie one after the other."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, channels // heads
        self.norm = nn.LayerNorm(channels)
        self.project = nn.Linear(channels, 3 * channels, bias=False)
        self.out = nn.Linear(channels, channels)
        self.feed_forward = feed_forward(channels)

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.project(self.norm(tokens))
        q, k, v = projected.reshape(*tokens.shape[:2], 3, self.heads, self.head_width).unbind(2)
        # Self-attention is the two directions with the same keys and values.
        halves = bidirectional_cross_attention(*((half, k, v) for half in q.chunk(2, dim=1)))
        tokens = tokens + self.out(torch.cat(halves, dim=1).flatten(2))
        return tokens + self.feed_forward(tokens)


class CFT(nn.Module):
    """Two maps in, two out: both are pooled to a grid, pass one transformer together, and are added back.

    Args:
        heads: by default 8.
        depth: the number of transformer layers.
        grid: each map becomes grid x grid tokens.
    """

    def __init__(self, channels: int, heads: int | None = None, depth: int = 8, grid: int = 8) -> None:
        super().__init__()
        self.channels, self.heads, self.grid = channels, checked_heads(channels, heads), grid
        arguments.positive_int("depth", depth)
        arguments.positive_int("grid", grid)
        self.positions = nn.ModuleList(Positions(channels, grid) for _ in range(2))
        self.layers = nn.Sequential(*(JointLayer(channels, self.heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(channels)

    def forward(self, a: Pair, b: Tensor | None = None) -> tuple[Tensor, Tensor]:
        maps = two_maps(a, b, self.channels)
        grids = [pooled(x, self.grid) + place() for x, place in zip(maps, self.positions)]
        updates = self.norm(self.layers(torch.cat([to_tokens(x) for x in grids], dim=1))).chunk(2, dim=1)
        new_a, new_b = (
            in_layout_of(x + resized(to_map(update, grids[0]), x), maps[0]) for x, update in zip(maps, updates)
        )
        return new_a, new_b

    def extra_repr(self) -> str:
        return f"heads={self.heads}, grid={self.grid}"
