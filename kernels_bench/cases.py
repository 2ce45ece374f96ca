"""The ops and fusions at the detectors' shapes. The audit counts these cases, and the benchmarks time them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedops import nn
from kernels_bench import plain

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

BATCH = 16

# (C, H, W) at strides 8 to 32 of a 640 x 640 image, and at strides 4 to 32 of a padded 301 x 391 one.
CMEE_PAPER_MAPS = ((256, 80, 80), (512, 40, 40), (1024, 20, 20))
CMEE_N_MAPS = ((64, 80, 80), (128, 40, 40), (256, 20, 20))
TRIMODAL_B1_MAPS = ((64, 80, 104), (128, 40, 52), (320, 20, 26), (512, 10, 13))

# (tokens, heads, head width)
CMEE_PAPER_ATTENTION = ((6400, 8, 8), (1600, 8, 16), (400, 8, 32))
CMEE_N_ATTENTION = ((6400, 1, 16), (1600, 1, 32), (400, 2, 32))
TRIMODAL_B1_ATTENTION = ((8320, 1, 64), (2080, 2, 64), (520, 5, 64), (130, 8, 64))


@dataclass(frozen=True)
class Setting:
    shape: tuple[int, ...]
    """(B, C, H, W), or (B, tokens, heads, head width) for attention."""
    dtype: torch.dtype = torch.bfloat16
    layout: str = "contiguous"
    device: str = "meta"

    def leaf(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).uniform_(low, high).requires_grad_()

    def map(self) -> Tensor:
        return self.leaf(*self.shape).detach().contiguous(memory_format=LAYOUTS[self.layout]).requires_grad_()

    @property
    def map_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class Op:
    inputs: Callable[[Setting], tuple[Tensor, ...]]
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    floor: int
    """The least passes that forward and backward can make: each reads its inputs and writes its results once."""


def _pool_inputs(setting: Setting, dense: bool = False) -> tuple[Tensor, ...]:
    channels = setting.shape[1]
    fan_in = channels if dense else 1
    weight = setting.leaf(channels, fan_in, 3, 3, low=-(fan_in**-0.5), high=fan_in**-0.5)
    return setting.map(), setting.map(), setting.leaf(low=0.3, high=0.7), weight


def _exchange_inputs(setting: Setting) -> tuple[Tensor, ...]:
    batch, channels, height, width = setting.shape
    return (
        setting.map(),
        setting.map(),
        setting.leaf(batch, 2, channels, low=0),
        setting.leaf(batch, 2, height, width, low=0),
    )


OPS = {
    "hybrid_pool_diff_conv": Op(_pool_inputs, fusedops.hybrid_pool_diff_conv, plain.hybrid_pool_diff_conv, 7),
    "hybrid_pool_diff_conv (dense)": Op(
        lambda setting: _pool_inputs(setting, dense=True),
        fusedops.hybrid_pool_diff_conv,
        plain.hybrid_pool_diff_conv,
        7,
    ),
    "dynamic_dilated_conv": Op(
        lambda setting: (setting.map(),),
        lambda x: fusedops.dynamic_dilated_conv(x, scale=1 / 75),
        plain.dynamic_dilated_conv,
        5,
    ),
    "gated_exchange": Op(_exchange_inputs, fusedops.gated_exchange, plain.gated_exchange, 10),
    "bidirectional_cross_attention": Op(
        lambda setting: tuple(setting.leaf(*setting.shape) for _ in range(6)),
        lambda *qkv: fusedops.bidirectional_cross_attention(qkv[:3], qkv[3:]),
        lambda *qkv, attend=plain.written_out: plain.cross_attention(qkv[:3], qkv[3:], attend),
        24,
    ),
    "batch_norm_act": Op(
        lambda setting: (setting.map(), setting.leaf(setting.shape[1], low=0.5), setting.leaf(setting.shape[1])),
        lambda x, weight, bias: fusedops.batch_norm_act(x, None, None, weight, bias, training=True),
        plain.batch_norm_act,
        5,
    ),
}


def gated_attention_inputs(setting: Setting) -> tuple[Tensor, ...]:
    """Each stream's q, k and v, then two residuals and two per-channel gates."""
    return *(setting.leaf(*setting.shape) for _ in range(8)), *(setting.leaf(*setting.shape[2:]) for _ in range(2))


def gated_attention(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    return fusedops.bidirectional_cross_attention(inputs[:3], inputs[3:6], residuals=inputs[6:8], gates=inputs[8:])


class CmeeFusion(torch.nn.Module):
    def __init__(self, channels: int, heads: int | None = None) -> None:
        super().__init__()
        streams = (torch.nn.Sequential(nn.EFEM(channels), nn.MSFFM(channels)) for _ in range(2))
        self.streams = torch.nn.ModuleList(streams)
        self.fuse = nn.CMFFM(channels, heads)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.fuse(self.streams[0](a), self.streams[1](b))


class MageBiteFusion(torch.nn.Module):
    def __init__(self, channels: int, heads: int | None = None) -> None:
        super().__init__()
        self.rectify, self.fuse = nn.MAGE(channels), nn.BiTE(channels, heads)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.fuse(*self.rectify(a, b))


# Each block's constructor, given the channels, and how many maps it takes.
BLOCKS: dict[str, tuple[Callable[[int], torch.nn.Module], int]] = {
    "EFEM": (nn.EFEM, 1),
    "MSFFM": (nn.MSFFM, 1),
    "CMFFM": (nn.CMFFM, 2),
    "CMFFM (context)": (lambda channels: nn.CMFFM(channels, reduction=1, attention="context"), 2),
    "MAGE": (nn.MAGE, 2),
    "BiTE": (nn.BiTE, 2),
    "cmee": (CmeeFusion, 2),
    "mage-bite": (MageBiteFusion, 2),
}


def build_block(name: str, setting: Setting) -> tuple[torch.nn.Module, tuple[Tensor, ...]]:
    make, maps = BLOCKS[name]
    with torch.device(setting.device):
        block = make(setting.shape[1]).to(setting.dtype).to(memory_format=LAYOUTS[setting.layout])  # type: ignore[call-overload]
    return block, tuple(setting.map() for _ in range(maps))


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
