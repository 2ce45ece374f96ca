"""Kernels of each channel's mean and variance.

A group of values is its count, its mean and its spread: the sum of squares about that mean. No square is taken about
zero or about one chosen pixel, so neither a large mean nor an outlier cancels the variance away.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.tiles import Tiles, find_tile, load_tile, pixel_view, run_kernel, run_length, store_run
from fusedops.runtime.launch import ceil_div, launch

# The second pass's tile. A run's 8 channels fill a 32-byte sector, and narrow tiles make more programs.
FINISH_CHANNELS, FINISH_RUNS = 8, 128


@triton.jit
def _no_groups(CHANNELS: tl.constexpr, LANES: tl.constexpr):
    nothing = tl.zeros((CHANNELS, LANES), tl.float32)
    return tl.zeros((1, LANES), tl.float32), nothing, nothing


@triton.jit
def _merge(groups, count, mean, spread):
    """Each lane's group joined with one more (Chan, Golub and LeVeque)."""
    total = groups[0] + count
    gap = mean - groups[1]
    step = gap * (count / tl.maximum(total, 1.0))
    return total, groups[1] + step, groups[2] + spread + gap * (step * groups[0])


@triton.jit
def _pool(groups, total):
    """The mean and spread of all lanes together, which hold `total` values."""
    count, mean, spread = groups
    share = count / total
    centre = tl.sum(share * mean, 1)
    centre += tl.sum(share * (mean - centre[:, None]), 1)  # What rounding lost.
    gap = mean - centre[:, None]
    return centre, tl.sum(spread + count * gap * gap, 1)


@run_kernel
def batch_norm_statistics(
    x, means, spreads, repeats, channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
):
    """mean = Σx / n and spread = Σ(x - mean)², over a run of n pixels.

    A program owns the run for some channels of one sample. Each lane keeps a group of its own to the end, since
    reducing across threads costs far more than a tile does.
    """
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS, repeats)
    length = run_length(tile, PIXELS * repeats)
    groups = _no_groups(CHANNELS, PIXELS)
    for skip in tl.range(0, length, PIXELS, num_stages=3):
        present = (tile.pixel + skip < pixels).to(tl.float32)[None, :]
        groups = _merge(groups, present, load_tile(x, tile, tl.multiple_of(skip, PIXELS)), 0.0)
    mean, spread = _pool(groups, length.to(tl.float32))
    store_run(means, tile, PIXELS * repeats, mean)
    store_run(spreads, tile, PIXELS * repeats, spread)


@triton.jit
def _blend(running, channel, mask, value, momentum):
    if running is not None:
        pointers = running[0] + channel * running[1]
        tl.store(pointers, (1 - momentum) * tl.load(pointers, mask, 0.0).to(tl.float32) + momentum * value, mask)


@triton.jit(do_not_specialize=["runs", "span", "pixels"])
def batch_norm_finish(
    means,
    spreads,
    mean,
    variance,
    running_mean,
    running_var,
    batches,
    momentum,
    total,
    channels,
    runs,
    span,
    pixels,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
):
    """variance = spread / total, and the running statistics move toward the mean and spread / (total - 1).

    A program owns some channels and merges all their runs, so the order is fixed. A run is `span` pixels long, unless
    its sample ends first. Counting the batch here saves a launch.
    """
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < channels
    groups = _no_groups(BLOCK, RUNS)
    for first in range(0, runs, RUNS):
        run = first + tl.arange(0, RUNS)[None, :]
        count = tl.where(run < runs, tl.minimum(span, pixels - run % tl.cdiv(pixels, span) * span), 0)
        offsets, present = run.to(tl.int64) * channels + channel[:, None], mask[:, None] & (run < runs)
        run_mean, run_spread = tl.load(means + offsets, present, 0.0), tl.load(spreads + offsets, present, 0.0)
        groups = _merge(groups, count.to(tl.float32), run_mean, run_spread)
    centre, spread = _pool(groups, total)
    tl.store(mean + channel, centre, mask)
    tl.store(variance + channel, spread / total, mask)
    _blend(running_mean, channel, mask, centre, momentum)
    _blend(running_var, channel, mask, spread / (total - 1), momentum)
    if batches is not None:
        first_program = tl.program_id(0) == 0
        tl.store(batches, tl.load(batches, first_program, 0) + 1, first_program)


def measure(
    outputs: list[Tensor],
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    batches: Tensor | None = None,
) -> None:
    batch, channels, height, width = x.shape
    if batch == 0:  # As in PyTorch, the running statistics stay.
        torch._foreach_zero_(outputs)
        if batches is not None:
            batches.add_(1)
        return
    tiles = Tiles("batch_norm_statistics", x)
    partials = [tiles.empty_runs() for _ in range(2)]
    tiles.launch(batch_norm_statistics, pixel_view(x), *partials, tiles.repeats)
    running = [None if buffer is None else (buffer, buffer.stride(0)) for buffer in (running_mean, running_var)]
    sizes = (channels, len(partials[0]), tiles.options["PIXELS"] * tiles.repeats, height * width)
    arguments = (*partials, *outputs, *running, batches, momentum, float(batch * height * width), *sizes)
    options = {"BLOCK": FINISH_CHANNELS, "RUNS": FINISH_RUNS, "num_warps": 4}
    launch(batch_norm_finish, ceil_div(channels, FINISH_CHANNELS), x.device, *arguments, **options)
