"""Pieces that several blocks share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.nn.sequential import Sequential
from fusedops.runtime import arguments

NormLayer = Callable[[int], nn.Module]
Pair = Tensor | Sequence[Tensor]


def separable(channels: int, norm_layer: NormLayer) -> Sequential:
    return Sequential(
        nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False),
        norm_layer(channels),
        nn.ReLU(),
        nn.Conv2d(channels, channels, 1, bias=False),
        norm_layer(channels),
        nn.ReLU(),
    )


def reduced(channels: int, reduction: int) -> int:
    arguments.positive_int("channels", channels)
    arguments.positive_int("reduction", reduction)
    if reduction > channels:
        raise ValueError(f"reduction must be at most channels ({channels}), got {reduction}")
    return channels // reduction


def one_map(name: str, x: Any, channels: int) -> Tensor:
    x = arguments.activation(name, x)
    if not torch.jit.is_tracing() and x.shape[1] != channels:
        raise ValueError(f"{name} must have the block's {channels} channels, got shape {tuple(x.shape)}")
    return x


def two_maps(a: Pair, b: Tensor | None, channels: int) -> tuple[Tensor, Tensor]:
    """Accept `block(a, b)` and `block([a, b])`."""
    first, second = arguments.items("a block's input", a, 2, "or list of two maps") if b is None else (a, b)
    first = one_map("a", first, channels)
    return first, arguments.partner("b", second, first, first.shape)
