"""Between a map and a coarse grid of tokens, by matrix products, which are deterministic and export at any size."""

import torch
from torch import Tensor, nn


class Positions(nn.Module):
    """A learned vector for each cell of a grid, as the `weight` of a module so that hosts train it."""

    def __init__(self, channels: int, grid: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, channels, grid, grid))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def forward(self) -> Tensor:
        return self.weight


def pooled(x: Tensor, grid: int) -> Tensor:
    """`adaptive_avg_pool2d(x, grid)`."""
    return _along_both(x, *(_bin_weights(length, grid, x.device) for length in x.shape[2:]))


def resized(x: Tensor, like: Tensor) -> Tensor:
    """Bilinear `interpolate` to the height and width of `like`."""
    return _along_both(x, *(_tent_weights(x.shape[axis], like.shape[axis], x.device) for axis in (2, 3)))


def _along_both(x: Tensor, down: Tensor, across: Tensor) -> Tensor:
    rows = down.to(x.dtype) @ x.permute(0, 2, 3, 1).flatten(2)
    rows = rows.reshape(x.shape[0], down.shape[0], x.shape[3], x.shape[1])
    return (across.to(x.dtype) @ rows).permute(0, 3, 1, 2)


def _bin_weights(length: int, bins: int, device: torch.device) -> Tensor:
    edge, position = torch.arange(bins, device=device)[:, None] * length, torch.arange(length, device=device) * bins
    inside = ((position + bins > edge) & (position < edge + length)).float()
    return inside / inside.sum(1, keepdim=True)


def _tent_weights(old: int, new: int, device: torch.device) -> Tensor:
    sources, places = ((torch.arange(length, device=device).float() + 0.5) for length in (old, new))
    weights = (1 - (places[:, None] * old / new - sources).abs()).relu()
    return weights / weights.sum(1, keepdim=True)
