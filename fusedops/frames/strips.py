"""The frame that every stencil kernel runs in.

Triton can't shift a tile by a pixel without going through shared memory, so the stencils don't use tiles. A *lane*
is a strip of a few columns in one plane, walked down a band of rows. Each column is a separate vector over the
lanes, so a pixel's neighbours are other registers of the same thread, and each input row is loaded once per strip.

The layout decides only how lanes are numbered: channels first for a channels-last map, so that a warp reads
adjacent channels, and strips first for a contiguous one, where each thread reads its columns as one vector.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime import configs
from fusedops.runtime.launch import ceil_div, launch, register_limit
from fusedops.runtime.layout import is_channels_last

# Twice an H100's multiprocessors. Bands are shortened until there are this many programs.
ENOUGH_PROGRAMS = 264
SHORTEST_BAND = 4
WIDEST_ODD_STRIP = 4

# Sizes that change with the image are run-time values, so that a new size compiles nothing.
stencil_kernel = triton.jit(do_not_specialize=["height", "width", "rows"])


class MapView(NamedTuple):
    pointer: Any
    batch: Any
    channel: Any
    row: Any
    column: Any  # Compile-time, so that neighbours are constant offsets from one address.
    align: Any  # Compile-time: this many adjacent columns can be moved as one vector.


def map_view(x: Tensor | None) -> MapView | None:
    if x is None:
        return None
    batch, channel, row, column = x.stride()
    align = math.gcd(8, x.shape[3], batch, channel, row) if column == 1 and x.storage_offset() % 8 == 0 else 1
    return MapView(x, batch, channel, row, tl.constexpr(column), tl.constexpr(align))


class Strips:
    """How the maps shaped like x are divided among the lanes of the kernel `name`."""

    def __init__(self, name: str, x: Tensor, narrow: bool = False, crowded: bool = False) -> None:
        """`narrow` asks for the least registers: one column of one channel for each thread.

        A `crowded` kernel has none to spare for an odd width, at which every column needs a mask of its own.
        """
        is_paired = x.dtype == torch.int32  # See `frames.bfloat16`.
        config = configs.config(f"{name}_pairs/channels_last/16" if is_paired else configs.map_key(name, x), x)
        self.x, self.channels_last = x, is_channels_last(x)
        batch, channels, height, width = x.shape
        columns = 1 if narrow else config["columns"]
        # Only if Triton can tell that a thread's channels are adjacent do they share one address and mask.
        per_thread = config.get("channels", 1) if channels % 16 == 0 and not narrow else 1
        if crowded and width % 2:
            columns, per_thread = min(columns * per_thread, WIDEST_ODD_STRIP), 1
        block = 32 * config["warps"] * per_thread

        bands = ceil_div(height, config["rows"])
        band_lanes = channels * ceil_div(width, columns)
        while batch * ceil_div(bands * band_lanes, block) < ENOUGH_PROGRAMS and height >= 2 * bands * SHORTEST_BAND:
            bands *= 2
        self.rows = ceil_div(height, bands)
        self.lanes = ceil_div(height, self.rows) * band_lanes
        self.programs = batch * ceil_div(self.lanes, block)
        self.options = {
            "LANES": block,
            "COLUMNS": columns,
            "GRAIN": math.gcd(width, columns),
            "CHANNELS_LAST": self.channels_last,
            "UNROLL": 1 if narrow else config["unroll"],
            "num_warps": config["warps"],
        } | register_limit(x.device, config["warps"], config.get("registers"))

    def launch(self, kernel: Any, *args: Any, **options: Any) -> None:
        launch(kernel, self.programs, self.x.device, *args, *self.x.shape[1:], self.rows, **self.options, **options)

    def partial_sums(self, count: int) -> Tensor:
        """Room for `count` sums from every lane, as (B, lanes of a plane, C, count). See `store_sums`."""
        batch, channels = self.x.shape[:2]
        per_plane = self.lanes // channels
        strides = (channels, 1) if self.channels_last else (1, per_plane)
        return torch.empty_strided(
            (batch, per_plane, channels, count),
            (count * self.lanes, *strides, self.lanes),
            dtype=torch.float32,
            device=self.x.device,
        )


class Lanes(NamedTuple):
    batch: Any
    index: Any
    count: Any
    channel: Any
    height: Any
    first_row: Any
    owned_rows: Any
    first_column: Any
    inside: Any  # For each column of the strip and its halo, whether it is in the map.


@triton.jit
def find_lanes(
    channels,
    height,
    width,
    rows,
    HALO: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    GRAIN: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
):
    """GRAIN divides both the width and COLUMNS, so that many columns share a mask: a thread has only seven."""
    strips = (width + COLUMNS - 1) // COLUMNS
    per_plane = strips * ((height + rows - 1) // rows)
    count = per_plane * channels
    blocks = (count + LANES - 1) // LANES
    index = tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)
    if CHANNELS_LAST:
        channel, place = index % channels, index // channels
    else:
        channel, place = index // per_plane % channels, index % per_plane
    first_row = place // strips * rows
    first_column = place % strips * COLUMNS
    # Lanes past the last are given a map of no width.
    limit = tl.where(index < count, width, 0).to(tl.uint32)
    inside = ()
    for j in tl.static_range(-HALO, COLUMNS + HALO):
        inside += ((first_column + (j + HALO * GRAIN) // GRAIN * GRAIN - HALO * GRAIN).to(tl.uint32) < limit,)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    return Lanes(
        batch, index, count, channel, height, first_row, tl.minimum(rows, height - first_row), first_column, inside
    )


@triton.jit
def in_map(lanes, step):
    """Whether the row `step` below each lane's first is in the map."""
    return (lanes.first_row + step).to(tl.uint32) < lanes.height.to(tl.uint32)


@triton.jit
def owns(lanes, step):
    return tl.cast(step, tl.uint32) < lanes.owned_rows.to(tl.uint32)


@triton.jit
def strip_start(view, lanes):
    """Each lane's offset of the first pixel it owns."""
    offsets = (
        lanes.batch * view.batch + lanes.channel.to(tl.int64) * view.channel + lanes.first_row.to(tl.int64) * view.row
    )
    if view.align > 1:
        offsets = offsets // view.align * view.align
    return view.pointer + (offsets + lanes.first_column.to(tl.int64) * view.column)


@triton.jit
def store_sums(partials, lanes, sums):
    for index in tl.static_range(len(sums)):
        tl.store(
            partials + (lanes.batch * len(sums) + index) * lanes.count + lanes.index,
            sums[index],
            lanes.index < lanes.count,
        )


@triton.jit
def load_taps(weight, lanes, COUNT: tl.constexpr):
    """Each lane's COUNT entries of a contiguous (C, COUNT) parameter, in float32."""
    taps = ()
    for index in tl.static_range(COUNT):
        taps += (tl.load(weight + lanes.channel * COUNT + index).to(tl.float32),)
    return taps
