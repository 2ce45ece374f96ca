"""The adaptive 5x5 average that makes a map its own kernel."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.dynamic_conv import taps
from fusedops.frames.strips import map_view
from fusedops.runtime import configs
from fusedops.runtime.launch import ceil_div, launch, next_power_of_2, register_limit

BINS = tl.constexpr(taps.POOLED_SIZE)


@triton.jit
def bin_span(index, length):
    """Where a bin starts and how long it is. Bins overlap unless 5 divides the length."""
    start = (tl.cast(length, tl.int64) * index // BINS).to(tl.int32)
    return start, ((tl.cast(length, tl.int64) * (index + 1) + BINS - 1) // BINS).to(tl.int32) - start


@triton.jit
def in_span(position, span):
    return (position - span[0]).to(tl.uint32) < span[1].to(tl.uint32)


@triton.jit
def bin_weight(position, index, length):
    """What a position counts for in a bin's average along one axis."""
    span = bin_span(index, length)
    return tl.where(in_span(position, span), 1 / span[1].to(tl.float32), 0.0)


@triton.jit(do_not_specialize=["height", "width"])
def dynamic_conv_pool(
    x, pooled, channels, height, width, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr
):
    """A program owns one row of bins for some channels. It adds whole rows, and only then reduces across threads."""
    blocks = tl.cdiv(channels, CHANNELS)
    program = tl.program_id(0)
    bin_row, batch = program // blocks % BINS, (program // blocks // BINS).to(tl.int64)
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)
    first_row, row_count = bin_span(bin_row, height)
    planes = x.pointer + (batch * x.batch + channel.to(tl.int64) * x.channel) // x.align * x.align
    bins = tl.arange(0, 8)

    means = tl.zeros((CHANNELS, 8), tl.float32)
    for first_column in range(0, width, COLUMNS):
        column = tl.multiple_of(first_column, COLUMNS) + tl.arange(0, COLUMNS)
        mask = (channel < channels)[:, None] & (column < width // x.align * x.align)[None, :]
        pointers = planes[:, None] + column.to(tl.int64)[None, :] * x.column
        total = tl.zeros((CHANNELS, COLUMNS), tl.float32)
        for row in tl.range(first_row, first_row + row_count, loop_unroll_factor=UNROLL):
            total += tl.load(pointers + tl.cast(row, tl.int64) * (x.row // x.align * x.align), mask, 0.0).to(tl.float32)
        for j in tl.static_range(BINS):
            span = bin_span(j, width)
            if (span[0] < first_column + COLUMNS) & (span[0] + span[1] > first_column):
                share = tl.sum(tl.where(in_span(column, span)[None, :], total, 0.0), 1) / (span[1] * row_count)
                means += tl.where(bins[None, :] == j, share[:, None], 0.0)
    offsets = ((batch * channels + channel[:, None]) * BINS + bin_row) * BINS + bins[None, :]
    tl.store(pooled + offsets, means, (channel < channels)[:, None] & (bins < BINS)[None, :])


def pool(outputs: list[Tensor], x: Tensor) -> None:
    config = configs.config(configs.map_key("dynamic_conv_pool", x), x)
    columns = min(config["columns"], max(16, next_power_of_2(x.shape[3])))
    channels = config["channels"] * config["columns"] // columns
    programs = len(x) * taps.POOLED_SIZE * ceil_div(x.shape[1], channels)
    options = {"CHANNELS": channels, "COLUMNS": columns, "UNROLL": config["unroll"], "num_warps": config["warps"]}
    options |= register_limit(x.device, config["warps"])
    launch(dynamic_conv_pool, programs, x.device, map_view(x), *outputs, *x.shape[1:], **options)
