"""Kernels of activation(z) + residual, where z = weight * unit + bias and unit = (x - mean) / √(variance + eps).

A gate's activation is sigmoid(z) * residual. Only then does backward get the residual, as `gated`.
"""

from typing import Any, NamedTuple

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
    run_kernel,
    run_length,
    store_run,
    store_tile,
    tile_kernel,
)
from fusedops.runtime.layout import dense


class Norm(NamedTuple):
    mean: Any
    variance: Any
    weight: Any
    bias: Any
    eps: Any


@triton.jit
def _load_norm(norm, tile):
    """As columns: the mean, 1 / deviation, and z's gain and shift. The mean goes first, or a large one would cancel."""
    shift = tl.zeros((tile.channel.shape[0], 1), tl.float32)
    mean, inverse = shift, shift + 1
    if norm.mean is not None:
        mean = load_channels(norm.mean, 0, tile)[:, None]
        inverse = tl.rsqrt(load_channels(norm.variance, 0, tile) + norm.eps)[:, None]
    gain = inverse
    if norm.weight is not None:
        gain *= load_channels(norm.weight, 0, tile)[:, None]
    if norm.bias is not None:
        shift = load_channels(norm.bias, 0, tile)[:, None]
    return mean, inverse, gain, shift


@triton.jit
def _gradient_of_z(grad, z, gated, tile, skip, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        gate = tl.sigmoid(z)
        grad *= gate * (1 + z * (1 - gate))
    elif ACTIVATION == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif ACTIVATION == "gate":
        gate = tl.sigmoid(z)
        grad *= load_tile(gated, tile, skip) * gate * (1 - gate)
    return grad


@tile_kernel
def batch_norm_forward(
    x,
    norm,
    residual,
    out,
    channels,
    pixels,
    width,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """out = activation(z) + residual. A program owns one tile, long enough to repay loading its channels' numbers."""
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    values = load_tile(x, tile)
    mean, _, gain, shift = _load_norm(norm, tile)
    z = (values - mean) * gain + shift
    if ACTIVATION == "silu":
        z *= tl.sigmoid(z)
    elif ACTIVATION == "relu":
        z = tl.where(z <= 0, 0.0, z)  # A NaN stays.
    if residual is not None:
        added = load_tile(residual, tile)
        z = added + (added * tl.sigmoid(z) if ACTIVATION == "gate" else z)
    store_tile(out, tile, z)


@run_kernel
def batch_norm_sums(
    grad,
    x,
    gated,
    norm,
    to_weight,
    to_bias,
    repeats,
    channels,
    pixels,
    width,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """to_weight = Σ dz * unit and to_bias = Σ dz over a run of pixels, with z recomputed.

    A program owns the run for some channels of one sample, and reduces across its threads only once, at the end.
    """
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS, repeats)
    mean, inverse, gain, shift = _load_norm(norm, tile)
    weighted, plain = tl.zeros((CHANNELS, PIXELS), tl.float32), tl.zeros((CHANNELS, PIXELS), tl.float32)
    for first in tl.range(0, run_length(tile, PIXELS * repeats), PIXELS, num_stages=3):
        skip = tl.multiple_of(first, PIXELS)
        centred = load_tile(x, tile, skip) - mean
        to_z = _gradient_of_z(load_tile(grad, tile, skip), centred * gain + shift, gated, tile, skip, ACTIVATION)
        weighted += to_z * centred
        plain += to_z
    store_run(to_weight, tile, PIXELS * repeats, tl.sum(weighted * inverse, 1))
    store_run(to_bias, tile, PIXELS * repeats, tl.sum(plain, 1))


@tile_kernel
def batch_norm_backward(
    grad,
    x,
    gated,
    norm,
    sums,
    grad_x,
    grad_gated,
    share,
    channels,
    pixels,
    width,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """dx = weight / deviation * (dz - mean(dz * unit) * unit - mean(dz)). A program owns one tile, as in forward.

    The means are `share` of the `sums`, which are None where the statistics don't depend on x.
    """
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    incoming, values = load_tile(grad, tile), load_tile(x, tile)
    mean, inverse, gain, shift = _load_norm(norm, tile)
    centred = values - mean
    z = centred * gain + shift
    to_z = _gradient_of_z(incoming, z, gated, tile, 0, ACTIVATION)
    if grad_gated is not None:
        store_tile(grad_gated, tile, incoming + incoming * tl.sigmoid(z))
    if sums is not None:
        slope = load_channels(sums[0], 0, tile)[:, None] * share * inverse
        to_z -= centred * slope + load_channels(sums[1], 0, tile)[:, None] * share
    store_tile(grad_x, tile, to_z * gain)


def _tiles(name: str, x: Tensor, *others: Tensor | None) -> Tiles:
    """The configs are as large as fits in registers when whole vectors move."""
    return Tiles(name, x).spread(1 if all(moves_vectors(map_) for map_ in (x, *others) if map_ is not None) else 4)


def forward(
    outputs: list[Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    from_batch: bool,
    eps: float,
    activation: str,
) -> None:
    norm = Norm(dense(mean), dense(variance), dense(weight), dense(bias), eps)
    arguments = (pixel_view(x), norm, pixel_view(residual), pixel_view(outputs[0]))
    _tiles("batch_norm_forward", x, residual, *outputs).launch(batch_norm_forward, *arguments, ACTIVATION=activation)


def joined_forward(outputs: list[Tensor], x: list[Tensor], *others: list[Any]) -> None:
    for place, *arguments in zip(outputs[0].split([part.shape[1] for part in x], dim=1), x, *others):
        forward([place], *arguments)


def backward(
    outputs: list[Tensor | None],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gated: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    from_batch: bool,
    eps: float,
    activation: str,
    needs: list[bool],
) -> None:
    grad_x, *affine, grad_gated = outputs
    norm = Norm(dense(mean), dense(variance), dense(weight), dense(bias), eps)
    inputs = (*map(pixel_view, (grad, x, gated)), norm)
    sums = None
    if needs[1] or needs[2] or (needs[0] and from_batch):
        tiles = _tiles("batch_norm_sums", x, grad, gated)
        partials = [tiles.empty_runs() for _ in affine]
        tiles.launch(batch_norm_sums, *inputs, *partials, tiles.repeats, ACTIVATION=activation)
        sums = _add_up(partials, affine)
    if needs[0] or needs[3]:
        share = x.shape[1] / max(x.numel(), 1)
        arguments = (*inputs, sums if from_batch else None, pixel_view(grad_x), pixel_view(grad_gated), share)
        tiles = _tiles("batch_norm_backward", x, grad, gated).spread(1 if gated is None else 2)
        tiles.launch(batch_norm_backward, *arguments, ACTIVATION=activation)


def _add_up(partials: list[Tensor], gradients: list[Tensor | None]) -> tuple[Tensor, ...]:
    """Fill the gradients, and return the same sums in float32."""
    sums, pairs = [], []
    for partial, gradient in zip(partials, gradients):
        if gradient is None or gradient.dtype != torch.float32:
            pairs.append((partial, gradient))
            gradient = partial.new_empty(partial.shape[1])
        sums.append(gradient)
    sum_into(*zip(partials, sums), *pairs)
    return tuple(sums)
