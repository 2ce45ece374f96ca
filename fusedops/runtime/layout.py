"""Contiguous and channels-last maps, and their views as tokens."""

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Whether channels vary faster than columns, which also holds for a slice of a channels-last map."""
    return bool(0 < x.stride(1) < x.stride(3))


def memory_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def empty_map(like: Tensor, channels: int | None = None) -> Tensor:
    """A fresh, dense map with the size and layout of `like`."""
    batch, own_channels, height, width = like.shape
    shape = (batch, own_channels if channels is None else channels, height, width)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format(like))


def in_layout_of(x: Tensor, like: Tensor) -> Tensor:
    return x.contiguous(memory_format=memory_format(like))


def dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def to_tokens(x: Tensor) -> Tensor:
    """(B, C, H, W) as (B, H * W, C): a view, if the map is dense in either layout."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def to_map(tokens: Tensor, like: Tensor) -> Tensor:
    """(B, H * W, C) as a channels-last map with the height and width of `like`."""
    return tokens.reshape(tokens.shape[0], like.shape[2], like.shape[3], tokens.shape[2]).permute(0, 3, 1, 2)


def poolable(x: Tensor) -> Tensor:
    """On MPS, a pool's backward aborts the process or is wrong for a channels-last map (pytorch#175190)."""
    return x.contiguous() if x.is_mps else x
