"""What the two transformer baselines share."""

import math

from torch import nn

from fusedops.attention import MAX_HEAD_WIDTH
from fusedops.runtime import arguments

USUAL_HEADS, EXPANSION = 8, 4


def checked_heads(channels: int, heads: int | None) -> int:
    """By default 8, or the nearest count that gives heads the kernels can take."""
    arguments.positive_int("channels", channels)
    valid = [count for count in range(math.ceil(channels / MAX_HEAD_WIDTH), channels + 1) if channels % count == 0]
    if heads is None:
        return min(valid, key=lambda count: abs(count - USUAL_HEADS))
    arguments.positive_int("heads", heads)
    arguments.choice(f"heads, for an attention width of {channels},", heads, valid)
    return heads


def feed_forward(channels: int) -> nn.Sequential:
    hidden = EXPANSION * channels
    return nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, hidden), nn.GELU(), nn.Linear(hidden, channels))
