"""Kernels of the gated exchange. A program owns one channels x pixels tile of both streams."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.reduce import sum_into
from fusedops.frames.tiles import Tiles, find_tile, load_channels, load_tile, pixel_view, store_tile, tile_kernel


@triton.jit
def _load_gates(channel_gates, spatial_gates, tile, SIDE: tl.constexpr):
    by_channel = load_channels(channel_gates, tile.batch * 2 + SIDE, tile)
    start = spatial_gates.pointer + tile.batch * spatial_gates.batch + tl.cast(spatial_gates.channel, tl.int64) * SIDE
    by_pixel = tl.load(start + tile.pixel.to(tl.int64) * spatial_gates.pixel, tile.pixel < tile.pixels, 0.0)
    return by_channel[:, None], by_pixel.to(tl.float32)[None, :]


@triton.jit
def _combined(by_channel, by_pixel, MEAN: tl.constexpr):
    return 0.5 * by_channel + 0.5 * by_pixel if MEAN else by_channel * by_pixel


@tile_kernel
def exchange_forward(
    maps, outputs, channel_gates, spatial_gates, channels, pixels, width,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, MEAN: tl.constexpr,
):  # fmt: skip
    """outputs[i] = maps[i] + gate[i] * maps[1 - i]. Both results come from one read of each map."""
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    values = (load_tile(maps[0], tile), load_tile(maps[1], tile))
    for side in tl.static_range(2):
        by_channel, by_pixel = _load_gates(channel_gates, spatial_gates, tile, side)
        store_tile(outputs[side], tile, values[side] + _combined(by_channel, by_pixel, MEAN) * values[1 - side])


@tile_kernel
def exchange_backward(
    grads, maps, map_grads, channel_gates, spatial_gates, channel_sums, spatial_sums, channels, pixels, width,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, MEAN: tl.constexpr,
):  # fmt: skip
    """Both maps' gradients, and the tile's row and column sums towards the gates'.

    The tile is long both ways, which keeps each of those two sets of partial sums small.
    """
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    incoming = (load_tile(grads[0], tile), load_tile(grads[1], tile))
    for side in tl.static_range(2):
        by_channel, by_pixel = _load_gates(channel_gates, spatial_gates, tile, side)
        store_tile(
            map_grads[1 - side], tile, incoming[1 - side] + _combined(by_channel, by_pixel, MEAN) * incoming[side]
        )
        if maps is not None:
            to_gate = incoming[side] * load_tile(maps[1 - side], tile)
            if channel_sums is not None:
                total = tl.sum(to_gate, 1) * 0.5 if MEAN else tl.sum(to_gate * by_pixel, 1)
                row = (tile.batch * tl.cdiv(pixels, PIXELS) + tile.pixel_block) * 2 + side
                tl.store(channel_sums + row * channels + tile.channel, total, tile.channel < channels)
            if spatial_sums is not None:
                total = tl.sum(to_gate, 0) * 0.5 if MEAN else tl.sum(to_gate * by_channel, 0)
                row = (tile.batch * tl.cdiv(channels, CHANNELS) + tile.channel_block) * 2 + side
                tl.store(spatial_sums + row * pixels + tile.pixel, total, tile.pixel < pixels)


def _gates(channel_gates: Tensor, spatial_gates: Tensor) -> tuple[object, ...]:
    view = pixel_view(spatial_gates)
    assert view is not None
    return channel_gates.contiguous(), view if view.flat else pixel_view(spatial_gates.contiguous())


def forward(
    outputs: list[Tensor], a: Tensor, b: Tensor, channel_gates: Tensor, spatial_gates: Tensor, mean: bool
) -> None:
    maps, results = (pixel_view(a), pixel_view(b)), (pixel_view(outputs[0]), pixel_view(outputs[1]))
    Tiles("exchange_forward", a).launch(
        exchange_forward, maps, results, *_gates(channel_gates, spatial_gates), MEAN=mean
    )


def backward(
    outputs: list[Tensor | None],
    grads: list[Tensor],
    a: Tensor,
    b: Tensor,
    channel_gates: Tensor,
    spatial_gates: Tensor,
    mean: bool,
    needs: list[bool],
) -> None:
    tiles = Tiles("exchange_backward", a)
    sums = [
        a.new_empty((len(a), blocks, *gate.shape[1:]), dtype=torch.float32) if needed else None
        for gate, blocks, needed in zip(
            (channel_gates, spatial_gates), (tiles.across_pixels, tiles.across_channels), needs[2:]
        )
    ]
    tiles.launch(
        exchange_backward,
        (pixel_view(grads[0]), pixel_view(grads[1])),
        (pixel_view(a), pixel_view(b)) if any(needs[2:]) else None,
        (pixel_view(outputs[0]), pixel_view(outputs[1])),
        *_gates(channel_gates, spatial_gates),
        *sums,
        MEAN=mean,
    )
    sum_into(*[(partials, grad[:, None]) for partials, grad in zip(sums, outputs[2:]) if grad is not None])
