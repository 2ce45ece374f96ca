"""The Mix Transformer (MiT) of SegFormer. Tokens are kept as (B, H, W, C), so a map is a view of them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from fusedet.nets.backbones.encoder import Stream
from fusedops.nn.functional import depthwise_conv3x3

HEADS = (1, 2, 5, 8)
SPATIAL_REDUCTIONS = (8, 4, 2, 1)
MLP_RATIO = 4
DROP_PATH = 0.1


def as_map(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)


def as_tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


class ReducedAttention(nn.Module):
    """Self-attention whose keys and values come from a grid `reduction` times coarser."""

    def __init__(self, width: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.reduce = nn.Conv2d(width, width, reduction, reduction) if reduction > 1 else None
        self.norm = nn.LayerNorm(width) if reduction > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        context = x if self.reduce is None else self.norm(as_tokens(self.reduce(as_map(x))))
        q, k, v = (
            part.reshape(x.shape[0], -1, self.heads, self.head_width).transpose(1, 2)
            for part in (self.q(x), *self.kv(context).chunk(2, dim=-1))
        )
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))


class MixFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = MLP_RATIO * width
        self.fc1 = nn.Linear(width, hidden)
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = depthwise_conv3x3(as_map(self.fc1(x)), self.depthwise.weight, self.depthwise.bias, activation="gelu")
        return self.fc2(as_tokens(hidden))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = ReducedAttention(width, heads, reduction)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = MixFeedForward(width)
        self.drop_path = StochasticDepth(drop_path, "row")

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class Stage(nn.Module):
    """An overlapping patch embedding, then transformer blocks."""

    def __init__(self, index: int, inputs: int, width: int, drop_paths: Sequence[float]) -> None:
        super().__init__()
        self.embed = nn.Conv2d(inputs, width, 7, 4, 3) if index == 0 else nn.Conv2d(inputs, width, 3, 2, 1)
        self.embed_norm = nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(Block(width, HEADS[index], SPATIAL_REDUCTIONS[index], p) for p in drop_paths))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return as_map(self.norm(self.blocks(self.embed_norm(as_tokens(self.embed(x))))))


def mit_stream(channels: int, widths: Sequence[int], depths: Sequence[int]) -> Stream:
    """A stream that pauses at strides 4, 8, 16 and 32."""
    drop_paths = torch.linspace(0, DROP_PATH, sum(depths), device="cpu").split(list(depths))
    stages = [
        Stage(index, inputs, width, drop_paths[index].tolist())
        for index, (inputs, width) in enumerate(zip((channels, *widths), widths))
    ]
    return Stream(stages, widths).apply(_initialise)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
    elif isinstance(module, nn.Conv2d):
        fan_out = math.prod(module.kernel_size) * module.out_channels // module.groups
        nn.init.normal_(module.weight, std=math.sqrt(2 / fan_out))
    if isinstance(module, nn.Linear | nn.Conv2d) and module.bias is not None:
        nn.init.zeros_(module.bias)
