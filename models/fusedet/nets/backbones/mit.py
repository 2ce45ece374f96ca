"""The Mix Transformer (MiT) of SegFormer. Tokens are kept as (B, H, W, C), so a map is a view of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from fusedet.nets.backbones.encoder import Stream
from fusedops.layer_norm.stream import add_then_norm, stands_in_for
from fusedops.nn.functional import depthwise_conv3x3
from fusedops.runtime.layers import is_stock

HEADS = (1, 2, 5, 8)
SPATIAL_REDUCTIONS = (8, 4, 2, 1)
MLP_RATIO = 4
DROP_PATH = 0.1


def as_map(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)


def as_tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _normalised(norm: nn.Module, tokens: Tensor) -> Tensor:
    flat = tokens.flatten(1, 2)
    return add_then_norm(norm, flat)[1].view(tokens.shape) if stands_in_for(norm, flat) else norm(tokens)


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
        context = x if self.reduce is None else _normalised(self.norm, as_tokens(self.reduce(as_map(x))))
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

    def draw_factors(self, update: Tensor) -> Tensor | None:
        """What `drop_path` would multiply each sample by."""
        drops = self.drop_path.training and self.drop_path.p > 0
        return self.drop_path(update.new_ones(update.shape[0])) if drops else None


class Stage(nn.Module):
    """An overlapping patch embedding, then transformer blocks."""

    def __init__(self, index: int, inputs: int, width: int, drop_paths: Sequence[float]) -> None:
        super().__init__()
        self.embed = nn.Conv2d(inputs, width, 7, 4, 3) if index == 0 else nn.Conv2d(inputs, width, 3, 2, 1)
        self.embed_norm = nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(Block(width, HEADS[index], SPATIAL_REDUCTIONS[index], p) for p in drop_paths))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        tokens = as_tokens(self.embed(x))
        if self._is_fusable(tokens.flatten(1, 2)):
            return as_map(self._fused(tokens.flatten(1, 2), tokens.shape))
        return as_map(self.norm(self.blocks(self.embed_norm(tokens))))

    def _is_fusable(self, flat: Tensor) -> bool:
        if not (is_stock(nn.Sequential, self.blocks) and is_stock(Block, *self.blocks)):
            return False
        blocks: list[Any] = list(self.blocks)
        norms = [self.embed_norm, self.norm, *(norm for block in blocks for norm in (block.norm1, block.norm2))]
        by_sample = all(
            is_stock(StochasticDepth, block.drop_path) and block.drop_path.mode == "row" for block in blocks
        )
        return by_sample and all(stands_in_for(norm, flat) for norm in norms)

    def _fused(self, flat: Tensor, shape: torch.Size) -> Tensor:
        """Each branch's drop path and residual are left to the next norm, which may be another block's."""
        # Under autocast the stream is float32, as LayerNorm makes it on a GPU.
        _, stream = add_then_norm(self.embed_norm, flat, dtype=self.embed_norm.weight.dtype)
        update = factors = None
        blocks: list[Any] = list(self.blocks)
        for block in blocks:
            for norm, branch in ((block.norm1, block.attn), (block.norm2, block.mlp)):
                stream, normed = add_then_norm(norm, stream, update, factors)
                update = branch(normed.view(shape)).flatten(1, 2)
                factors = block.draw_factors(update)
        return add_then_norm(self.norm, stream, update, factors)[1].view(shape)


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
