"""The frame of the kernels that treat a map as channels x pixels. Triton lays threads along the contiguous axis."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime import configs
from fusedops.runtime.launch import ceil_div, launch, next_power_of_2, register_limit

tile_kernel = triton.jit(do_not_specialize=["pixels", "width"])
run_kernel = triton.jit(do_not_specialize=["pixels", "width", "repeats"])

# A shorter run would spend more on reducing across threads, and on its partial result, than on reading.
SHORTEST_RUN = 4
MOST_WARPS = 16


class PixelView(NamedTuple):
    pointer: Any
    batch: Any
    channel: Any
    row: Any
    flat: Any  # Compile-time: the rows follow on from each other.
    pixel: Any  # Compile-time.
    align: Any  # Compile-time: this many adjacent pixels can be moved as one vector.
    group: Any  # Compile-time: and this many adjacent channels, where their count is no multiple of 16 to say so.


def pixel_view(x: Tensor | None) -> PixelView | None:
    if x is None:
        return None
    batch, channel, row, column = x.stride()
    channels, height, width = x.shape[1:]
    column = row if width == 1 else column
    flat = height == 1 or row == width * column
    align = math.gcd(8, height * width, batch, channel) if flat and column == 1 else 1
    group = math.gcd(8, channels, batch) if flat and channel == 1 and channels % 16 else 1
    return PixelView(x, batch, channel, 0 if flat else row, *map(tl.constexpr, (flat, column, align, group)))


def moves_vectors(x: Tensor) -> bool:
    """Whether a thread can take x's elements eight at a time. If not, it holds an address for each."""
    batch, channel, row, column = x.stride()
    channels, height, width = x.shape[1:]
    if channel == 1:
        return math.gcd(8, channels, batch, row, column) == 8
    return column == 1 and row == width and math.gcd(8, height * width, batch, channel) == 8


class Tiles:
    """How the maps shaped like x are divided among the programs of the kernel `name`."""

    def __init__(self, name: str, x: Tensor, repeats: int = 1) -> None:
        """Each program takes a run of `repeats` tiles along the pixels. A config that asks for `programs` sets that."""
        config = configs.config(configs.map_key(name, x), x)
        self.x = x
        batch, channels, height, width = x.shape
        tile_channels = min(config["channels"], next_power_of_2(channels))
        tile_pixels = config["channels"] * config["pixels"] // tile_channels
        self.across_channels = ceil_div(channels, tile_channels)
        if "programs" in config:
            # Rounded down, since a few programs too many would take a wave of their own.
            runs = max(config["programs"] // (max(batch, 1) * self.across_channels), 1)
            repeats = max(ceil_div(height * width, tile_pixels * runs), SHORTEST_RUN)
        self.repeats = repeats
        self.across_pixels = ceil_div(height * width, tile_pixels * repeats)
        self.programs = batch * self.across_channels * self.across_pixels
        self.options = {"CHANNELS": tile_channels, "PIXELS": tile_pixels, "num_warps": config["warps"]}
        self.options |= register_limit(x.device, config["warps"])

    def spread(self, factor: int) -> "Tiles":
        """Share each tile among `factor` times the threads, for a launch that needs more registers an element."""
        warps = min(factor * self.options["num_warps"], MOST_WARPS)
        self.options |= {"num_warps": warps} | register_limit(self.x.device, warps)
        return self

    def empty_runs(self) -> Tensor:
        """A float32 (runs, C) table for `store_run`."""
        return self.x.new_empty((len(self.x) * self.across_pixels, self.x.shape[1]), dtype=torch.float32)

    def launch(self, kernel: Any, *args: Any, **options: Any) -> None:
        _, channels, height, width = self.x.shape
        launch(kernel, self.programs, self.x.device, *args, channels, height * width, width, **self.options, **options)


class Tile(NamedTuple):
    batch: Any
    channel_block: Any
    pixel_block: Any
    channel: Any
    pixel: Any
    channels: Any
    pixels: Any
    width: Any


@triton.jit
def find_tile(channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, repeats=1):
    across_channels = (channels + CHANNELS - 1) // CHANNELS
    across_pixels = (pixels + PIXELS * repeats - 1) // (PIXELS * repeats)
    program = tl.program_id(0)
    channel_block, pixel_block = program % across_channels, program // across_channels % across_pixels
    batch = (program // across_channels // across_pixels).to(tl.int64)
    channel = channel_block * CHANNELS + tl.arange(0, CHANNELS)
    pixel = pixel_block * (PIXELS * repeats) + tl.arange(0, PIXELS)
    return Tile(batch, channel_block, pixel_block, channel, pixel, channels, pixels, width)


@triton.jit
def _address(view, tile, pixel):
    planes = tile.batch * (view.batch // view.group * view.group) + tile.channel.to(tl.int64) * view.channel
    if view.align > 1:
        planes = planes // view.align * view.align
    if view.flat:
        within = pixel.to(tl.int64) * view.pixel
    else:
        within = (pixel // tile.width).to(tl.int64) * view.row + (pixel % tile.width).to(tl.int64) * view.pixel
    channels = tile.channels // view.group * view.group
    mask = (tile.channel < channels)[:, None] & (pixel < tile.pixels // view.align * view.align)[None, :]
    return view.pointer + planes[:, None] + within[None, :], mask


@triton.jit
def load_tile(view, tile, skip=0):
    """The tile `skip` pixels further on, in float32, with zeros outside the map."""
    pointers, mask = _address(view, tile, tile.pixel + skip)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(view, tile, values):
    if view is not None:
        pointers, mask = _address(view, tile, tile.pixel)
        tl.store(pointers, values, mask)


@triton.jit
def load_channels(table, row, tile):
    """The tile's channels from one row of a contiguous (rows, C) tensor, in float32."""
    return tl.load(table + row * tile.channels + tile.channel, tile.channel < tile.channels, 0.0).to(tl.float32)


@triton.jit
def run_length(tile, span):
    """The pixels in this program's run, which is `span` long unless the map ends first."""
    return tl.minimum(tile.pixels - tile.pixel_block * span, span)


@triton.jit
def store_run(table, tile, span, values):
    """One value for each of the tile's channels, into its run's row."""
    row = tile.batch * tl.cdiv(tile.pixels, span) + tile.pixel_block
    tl.store(table + row * tile.channels + tile.channel, values, tile.channel < tile.channels)
