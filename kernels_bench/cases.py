"""What the audit and the benchmarks add to `fusedops.cases`: the detectors' shapes, plain forms and blocks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops import nn
from fusedops.cases import ATTENTION, LAYOUTS, Setting, as_tuple
from kernels_bench import plain

__all__ = ["Setting", "as_tuple"]

BATCH = 16

# (C, H, W) at strides 8 to 32 of a 640 x 640 image, and at strides 4 to 32 of a padded 301 x 391 one.
CMEE_PAPER_MAPS = ((256, 80, 80), (512, 40, 40), (1024, 20, 20))
CMEE_N_MAPS = ((64, 80, 80), (128, 40, 40), (256, 20, 20))
TRIMODAL_B1_MAPS = ((64, 80, 104), (128, 40, 52), (320, 20, 26), (512, 10, 13))

# (tokens, heads, head width)
CMEE_PAPER_ATTENTION = ((6400, 8, 8), (1600, 8, 16), (400, 8, 32))
CMEE_N_ATTENTION = ((6400, 1, 16), (1600, 1, 32), (400, 2, 32))
TRIMODAL_B1_ATTENTION = ((8320, 1, 64), (2080, 2, 64), (520, 5, 64), (130, 8, 64))
# Where the narrow heads have their targets.
NARROW_ATTENTION = ((6400, 8, 8), (6400, 8, 16), (6400, 8, 32))

# The ops that are counted and timed, each beside the papers' equations.
PLAIN: dict[str, Callable[..., Any]] = {
    "hybrid_pool_diff_conv": plain.hybrid_pool_diff_conv,
    "hybrid_pool_diff_conv (dense)": plain.hybrid_pool_diff_conv,
    "dynamic_dilated_conv": plain.dynamic_dilated_conv,
    "gated_exchange": plain.gated_exchange,
    ATTENTION: lambda *qkv, attend=plain.written_out: plain.cross_attention(qkv[:3], qkv[3:], attend),
    "batch_norm_act": plain.batch_norm_act,
}

# The detector that each fusion is taken from.
FUSIONS = {"cmee": "cmee-n", "cmee-paper": "cmee-paper", "mage-bite": "trimodal-b1"}


def _fusion_of(model: str, channels: int) -> torch.nn.Module:
    from fusedet.nets.fusions import build_fusion
    from fusedet.nets.zoo import model_config

    config = model_config(model, classes=("any",))
    width = TRIMODAL_B1_ATTENTION[0][2]  # That detector's fusions take its backbone's heads.
    heads = channels // width if model.startswith("trimodal") and channels % width == 0 else config.heads
    return build_fusion(config, channels, heads)


# Each block's constructor, given the channels, and how many maps it takes.
BLOCKS: dict[str, tuple[Callable[[int], torch.nn.Module], int]] = {
    "EFEM": (nn.EFEM, 1),
    "MSFFM": (nn.MSFFM, 1),
    "CMFFM": (nn.CMFFM, 2),
    "CMFFM (context)": (lambda channels: nn.CMFFM(channels, reduction=1, attention="context"), 2),
    "MAGE": (nn.MAGE, 2),
    "BiTE": (nn.BiTE, 2),
    **{name: (functools.partial(_fusion_of, model), 2) for name, model in FUSIONS.items()},
}


def build_block(name: str, setting: Setting) -> tuple[torch.nn.Module, tuple[Tensor, ...]]:
    make, maps = BLOCKS[name]
    with torch.device(setting.device):
        block = make(setting.shape[1]).to(setting.dtype).to(memory_format=LAYOUTS[setting.layout])  # type: ignore[call-overload]
    return block, tuple(setting.map() for _ in range(maps))
