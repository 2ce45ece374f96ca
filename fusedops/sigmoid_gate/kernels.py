"""Kernels of x + x * sigmoid(logits). A program owns one channels x pixels tile."""

import triton.language as tl
from torch import Tensor

from fusedops.frames.tiles import Tiles, find_tile, load_tile, pixel_view, store_tile, tile_kernel


@tile_kernel
def sigmoid_gate_forward(x, logits, out, channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr):
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    values = load_tile(x, tile)
    store_tile(out, tile, values + values * tl.sigmoid(load_tile(logits, tile)))


@tile_kernel
def sigmoid_gate_backward(
    grad, x, logits, grad_x, grad_logits, channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
):
    """The sigmoid is recomputed, not kept."""
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    incoming, values, gate = load_tile(grad, tile), load_tile(x, tile), tl.sigmoid(load_tile(logits, tile))
    store_tile(grad_x, tile, incoming + incoming * gate)
    store_tile(grad_logits, tile, incoming * values * gate * (1 - gate))


@tile_kernel
def add_maps(maps, sign, out, channels, pixels, width, CHANNELS: tl.constexpr, PIXELS: tl.constexpr):
    """The first + sign * the second + the third."""
    tile = find_tile(channels, pixels, width, CHANNELS, PIXELS)
    total = load_tile(maps[0], tile) + load_tile(maps[1], tile) * tl.cast(sign, tl.float32)
    store_tile(out, tile, total + load_tile(maps[2], tile))


def add(outputs: list[Tensor], grads: list[Tensor], sign: float, needs: list[bool]) -> None:
    Tiles("sigmoid_gate", outputs[0]).launch(add_maps, tuple(map(pixel_view, grads)), sign, pixel_view(outputs[0]))


def forward(outputs: list[Tensor], x: Tensor, logits: Tensor) -> None:
    Tiles("sigmoid_gate", x).launch(sigmoid_gate_forward, *map(pixel_view, (x, logits, *outputs)))


def backward(outputs: list[Tensor | None], grad: Tensor, x: Tensor, logits: Tensor, needs: list[bool]) -> None:
    Tiles("sigmoid_gate", x).launch(sigmoid_gate_backward, *map(pixel_view, (grad, x, logits, *outputs)))
