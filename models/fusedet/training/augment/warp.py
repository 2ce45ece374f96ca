"""From integer frames to the network's input: crop, zoom, mosaic, turns, colour, sensor faults and normalising."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from fusedet.boxes import Size
from fusedet.data.feeding import Frames
from fusedet.data.planes import white
from fusedet.devices import upload
from fusedet.training.augment.draw import Tiles
from fusedet.training.augment.table import (
    COLOUR,
    FRAME,
    INVERSE,
    LENGTH,
    LUMA,
    OFFSET,
    PER_PLANE,
    PLANES,
    REACH,
    SHOWN,
    WINDOW,
    tile_table,
)
from fusedops.runtime.backend import runs_kernels
from fusedops.selfcheck import REMEDY, TOLERANCES


def warp(frames: Frames, tiles: Tiles, canvas: Size, mean: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    """Normalised channels-last samples, zero where no frame lies. The filter is an antialiased bilinear one."""
    table = tile_table(tiles, frames)
    shape = len(table), len(mean), *canvas
    out = torch.empty(shape, dtype=dtype, device=mean.device, memory_format=torch.channels_last)
    if runs_kernels("warp", out):
        from fusedet.training.augment.kernel import warp_into  # imports Triton

        warp_into(out, frames.planes, upload(table, out.device), mean, std)
    else:
        _warp_in_pytorch(out, frames, table, mean, std)
    return out


def checked_warp(frames: Frames, tiles: Tiles, canvas: Size, mean: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    """`warp`, with the kernel held to the PyTorch form: Triton has miscompiled on real cards."""
    found = warp(frames, tiles, canvas, mean, std, dtype)
    if runs_kernels("warp", found):
        with fusedops.use_backend("torch"):
            expected = warp(frames, tiles, canvas, mean, std, torch.float32)
        if not (error := (found - expected).norm() / expected.norm().clamp(min=1)) <= TOLERANCES[dtype]:
            raise ValueError(f"the augmentation's kernel is {error:.1e} from PyTorch on {found.device}. {REMEDY}")
    return found


def _warp_in_pytorch(out: Tensor, frames: Frames, table: np.ndarray, mean: Tensor, std: Tensor) -> None:
    device, rows = out.device, upload(table, out.device)
    x, y = (torch.arange(length, device=device) + 0.5 for length in (out.shape[3], out.shape[2]))
    sources = _sources(frames, table)
    together = torch.get_num_threads() if out.is_cpu else len(out)  # one sample a core stays in its cache
    for samples, tiles in zip(out.split(together), rows.split(together)):
        field = _Fields(tiles, x, y[:, None])
        u, v = (field[at] * x + field[at + 1] * y[:, None] + field[at + 2] for at in (INVERSE, INVERSE + 3))
        image = torch.cat([_filtered(*source, field, u, v) for source in sources], dim=1)
        if "rgb" in frames.planes:
            rgb = image[:, :3]
            grey = sum(share * channel for share, channel in zip(LUMA, rgb.split(1, dim=1)))
            gains = torch.stack([field[COLOUR + 1 + channel] for channel in range(3)], dim=1)
            rgb.sub_(grey).mul_(field[COLOUR][:, None]).add_(grey).clamp_(0, 1).mul_(gains).clamp_(0, 1)
        inside = (torch.minimum(u, v) >= 0) & (torch.maximum(u, v) < 1)
        samples.copy_(image.sub_(mean).div_(std).mul_(inside[:, None]))


class _Fields:
    """A field of the table at every pixel, from the tile that it lies in."""

    def __init__(self, tiles: Tensor, x: Tensor, y: Tensor) -> None:
        self.fields = tiles[..., None, None].unbind(2)
        is_right, self.is_low = x > self.fields[WINDOW + 2][:, 0], y > self.fields[WINDOW + 3][:, 0]
        self.halves = torch.where(is_right[:, None, None], tiles[:, 1::2, :, None, None], tiles[:, ::2, :, None, None])

    def __getitem__(self, field: int) -> Tensor:
        return torch.where(self.is_low, self.halves[:, 1, field], self.halves[:, 0, field])


def _sources(frames: Frames, table: np.ndarray) -> list[tuple[Tensor, int, int]]:
    """Float planes, their place in the table and their longest reach. Neighbours that are alike are filtered as one."""
    runs: list[tuple[int, list[Tensor]]] = []
    for index, plane in enumerate(frames.planes.values()):
        at = PLANES + index * PER_PLANE
        if runs and np.array_equal(table[..., at - PER_PLANE : at], table[..., at : at + PER_PLANE]):
            runs[-1][1].append(plane)
        else:
            runs.append((at, [plane]))
    return [(_as_floats(planes), at, math.ceil(table[..., at + REACH : at + REACH + 2].max())) for at, planes in runs]


def _as_floats(planes: Sequence[Tensor]) -> Tensor:
    """(C, N, H, W) in [0, 1]."""
    counts = [plane.shape[3] for plane in planes]
    floats = torch.empty(sum(counts), *planes[0].shape[:3], device=planes[0].device)
    for channels, plane in zip(floats.split(counts), planes):
        channels.copy_(plane.permute(3, 0, 1, 2)).div_(white(plane))
    return floats


def _filtered(source: Tensor, at: int, reach: int, field: _Fields, u: Tensor, v: Tensor) -> Tensor:
    """The frames lie below each other in one image, so that one call serves all four tiles."""
    _, count, rows, columns = source.shape
    atlas = source.flatten(1, 2).expand(len(u), -1, -1, -1)
    across, down = (
        _tap_pairs((share + field[axis + OFFSET]).clamp_(0, 1), field[axis + LENGTH], field[axis + REACH], reach)
        for axis, share in enumerate((u, v), at)
    )
    top = field[FRAME] * rows
    xs, ys = [x * (2 / columns) - 1 for x, _ in across], [(y + top) * (2 / (count * rows)) - 1 for y, _ in down]
    total = u.new_zeros(len(u), len(source), *u.shape[1:])
    for x, (_, x_weight) in zip(xs, across):
        for y, (_, y_weight) in zip(ys, down):
            grid = torch.view_as_real(torch.complex(x, y))  # interleaves several times as fast as `stack`
            samples = F.grid_sample(atlas, grid, align_corners=False)
            total.addcmul_(samples, (x_weight * y_weight)[:, None])
    return total.mul_(field[at + SHOWN][:, None])


def _tap_pairs(share: Tensor, length: Tensor, reach: Tensor, pairs: int) -> list[tuple[Tensor, Tensor]]:
    """A tent filter along one axis. Two neighbouring taps are one bilinear sample, with a place and a weight."""
    centre = share * length
    first = (centre - reach).add_(0.5).floor_().clamp_(min=0).add_(0.5)
    places = first + torch.arange(2 * pairs, device=share.device)[:, None, None, None]
    weights = (reach - (places - centre).abs_()).clamp_(min=0).mul_((length - places).sign_().clamp_(min=0))
    sums = (weights[0::2] + weights[1::2]).clamp_(min=1e-12)
    return list(zip(places[0::2] + weights[1::2] / sums, sums / sums.sum(0)))
