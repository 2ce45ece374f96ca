"""Kernels of the end of MAGE's spatial gate: bias, ReLU and a 1x1 with two outputs, too few for a matrix product.

A program owns one channels x pixels tile, and leaves partial sums along whichever axis is summed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.reduce import sum_into
from fusedops.frames.tiles import (
    Tiles,
    find_tile,
    load_channels,
    load_tile,
    moves_vectors,
    pixel_view,
    store_tile,
    tile_kernel,
)


@triton.jit
def _rectified(hidden, bias, tile):
    values = load_tile(hidden, tile) + load_channels(bias, 0, tile)[:, None]
    return tl.where(values < 0, 0.0, values)


@tile_kernel
def pixel_head_forward(
    hidden, bias, weight, sums, channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
):
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    active = _rectified(hidden, bias, tile)
    for side in tl.static_range(2):
        row = (tile.batch * tl.cdiv(channels, CHANNELS) + tile.channel_block) * 2 + side
        total = tl.sum(active * load_channels(weight, side, tile)[:, None], 0)
        tl.store(sums + row * pixels + tile.pixel, total, tile.pixel < pixels)


@tile_kernel
def pixel_head_backward(
    hidden, grad, bias, weight, grad_hidden, sums, channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
):
    """`sums` gets three rows from each block of pixels: two towards the weight's gradient, one towards the bias's."""
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    active = _rectified(hidden, bias, tile)
    to_active, totals = tl.zeros(active.shape, tl.float32), ()
    for side in tl.static_range(2):
        incoming = tl.load(grad + (tile.batch * 2 + side) * pixels + tile.pixel, tile.pixel < pixels, 0.0)[None, :]
        to_active += incoming * load_channels(weight, side, tile)[:, None]
        totals += (tl.sum(incoming * active, 1),)
    to_hidden = tl.where(active <= 0, 0.0, to_active)
    store_tile(grad_hidden, tile, to_hidden)
    if sums is not None:
        totals += (tl.sum(to_hidden, 1),)
        for index in tl.static_range(3):
            row = (tile.batch * tl.cdiv(pixels, PIXELS) + tile.pixel_block) * 3 + index
            tl.store(sums + row * channels + tile.channel, totals[index], tile.channel < channels)


def forward(outputs: list[Tensor], hidden: Tensor, bias: Tensor, weight: Tensor) -> None:
    tiles, out = Tiles("pixel_head_forward", hidden), outputs[0][:, None]
    sums = out if tiles.across_channels == 1 else out.new_empty((len(out), tiles.across_channels, *out.shape[2:]))
    tiles.launch(pixel_head_forward, pixel_view(hidden), bias.contiguous(), weight.contiguous(), sums)
    if sums is not out:
        sum_into((sums, out))


def backward(
    outputs: list[Tensor | None], grad: Tensor, hidden: Tensor, bias: Tensor, weight: Tensor, needs: list[bool]
) -> None:
    grad_hidden, grad_bias, grad_weight = outputs
    tiles = Tiles("pixel_head_backward", hidden).spread(1 if moves_vectors(hidden) else 2)
    shape = (len(hidden) * tiles.across_pixels, 3, hidden.shape[1])
    sums = hidden.new_empty(shape, dtype=torch.float32) if any(needs[1:]) else None
    parameters = (bias.contiguous(), weight.contiguous())
    tiles.launch(pixel_head_backward, pixel_view(hidden), grad.contiguous(), *parameters, pixel_view(grad_hidden), sums)
    if sums is not None:
        sum_into((sums[:, :2], grad_weight), (sums[:, 2], grad_bias))
