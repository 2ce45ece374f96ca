"""Kernels of the joint mean and max of two maps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.tiles import Tiles, find_tile, load_channels, load_tile, pixel_view, store_tile, tile_kernel
from fusedops.runtime.launch import ceil_div, launch

# Tiles that a program folds together before it reduces across threads, which costs far more than a tile does.
TILES_PER_PROGRAM = 8
CHANNELS_PER_FINISH = 128


@tile_kernel
def mean_max_partial(
    maps,
    sums,
    maxima,
    peaks,
    channels,
    pixels,
    width,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    REPEATS: tl.constexpr,
):
    """The sum, max and first index of the max over a run of pixels, for some channels of both maps.

    A NaN reaches the summary through the sum.
    """
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS, REPEATS)
    left = pixels - tile.pixel_block * (PIXELS * REPEATS)
    for side in tl.static_range(2):
        total = tl.zeros((CHANNELS, PIXELS), tl.float32)
        best, best_skip = total - float("inf"), tl.zeros((CHANNELS, PIXELS), tl.int32)
        for skip in tl.range(0, tl.minimum(left, PIXELS * REPEATS), PIXELS, num_stages=3):
            values = load_tile(maps[side], tile, tl.multiple_of(skip, PIXELS))
            better = (values > best) & (tile.pixel + skip < pixels)[None, :]
            total += values
            best, best_skip = tl.where(better, values, best), tl.where(better, skip, best_skip)
        top = tl.max(best, 1)
        first = tl.min(tl.where(best == top[:, None], best_skip + tile.pixel[None, :], pixels), 1)
        row = (tile.batch * tl.cdiv(pixels, PIXELS * REPEATS) + tile.pixel_block) * 2 + side
        offsets, mask = row * channels + tile.channel, tile.channel < channels
        tl.store(sums + offsets, tl.sum(total, 1), mask)
        tl.store(maxima + offsets, top, mask)
        tl.store(peaks + offsets, first, mask)


@triton.jit(do_not_specialize=["runs", "pixels"])
def mean_max_finish(sums, maxima, run_peaks, summary, peaks, joint_channels, runs, pixels, BLOCK: tl.constexpr):
    """Folds the runs of some channels of one sample, in order."""
    blocks = tl.cdiv(joint_channels, BLOCK)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = channel < joint_channels
    total = tl.zeros((BLOCK,), tl.float32)
    best, peak = total - float("inf"), tl.zeros((BLOCK,), tl.int32)
    for run in range(runs):
        offsets = (batch * runs + run) * joint_channels + channel
        total += tl.load(sums + offsets, mask, 0.0)
        top = tl.load(maxima + offsets, mask, 0.0)
        peak = tl.where(top > best, tl.load(run_peaks + offsets, mask, 0), peak)
        best = tl.maximum(best, top)
    tl.store(summary + 2 * batch * joint_channels + channel, total / pixels, mask)
    tl.store(summary + (2 * batch + 1) * joint_channels + channel, best, mask)
    tl.store(peaks + batch * joint_channels + channel, peak, mask)


@tile_kernel
def mean_max_backward(
    grads, projected, totals, grad_summary, peaks, channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
):
    """totals = grads + projected + the mean's gradient + the max's at its pixel, for a tile of each map."""
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    mask = tile.channel < channels
    for side in tl.static_range(2):
        to_mean = load_channels(grad_summary, 4 * tile.batch + side, tile)
        to_max = load_channels(grad_summary, 4 * tile.batch + 2 + side, tile)
        peak = tl.load(peaks + (2 * tile.batch + side) * channels + tile.channel, mask, 0)
        at_peak = tl.where(peak[:, None] == tile.pixel[None, :], to_max[:, None], 0.0)
        incoming = load_tile(grads[side], tile) + load_tile(projected[side], tile)
        store_tile(totals[side], tile, incoming + (to_mean / pixels)[:, None] + at_peak)


def forward(outputs: list[Tensor], a: Tensor, b: Tensor) -> None:
    batch, channels, height, width = a.shape
    tiles = Tiles("mean_max_forward", a, TILES_PER_PROGRAM)
    shape = (batch, tiles.across_pixels, 2 * channels)
    partials = [a.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    tiles.launch(mean_max_partial, (pixel_view(a), pixel_view(b)), *partials, REPEATS=TILES_PER_PROGRAM)
    programs = batch * ceil_div(2 * channels, CHANNELS_PER_FINISH)
    sizes = (2 * channels, tiles.across_pixels, height * width)
    launch(mean_max_finish, programs, a.device, *partials, *outputs, *sizes, BLOCK=CHANNELS_PER_FINISH, num_warps=4)


def backward(
    outputs: list[Tensor | None],
    grads: list[Tensor],
    grad_joint: Tensor,
    grad_summary: Tensor,
    peaks: Tensor,
    needs: list[bool],
) -> None:
    halves = grad_joint.chunk(2, dim=1)
    views = (tuple(map(pixel_view, pair)) for pair in (grads, halves, outputs))
    Tiles("mean_max_backward", halves[0]).launch(mean_max_backward, *views, grad_summary.contiguous(), peaks)
