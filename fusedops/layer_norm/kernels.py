"""Kernels of residual plus LayerNorm. A program holds whole rows, so the statistics need no second pass."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.reduce import sum_into
from fusedops.frames.strips import ENOUGH_PROGRAMS
from fusedops.runtime.launch import ceil_div, launch, next_power_of_2
from fusedops.runtime.layout import dense

ELEMENTS_PER_TILE = 2048

# Backward leaves up to three float32 rows of partial sums for this many rows, at most.
ROWS_PER_SUM = 128


@triton.jit
def _address(view, batch, token, channel):
    return view[0] + batch * view[1] + token.to(tl.int64)[:, None] * view[2] + channel.to(tl.int64)[None, :] * view[3]


@triton.jit
def _load(view, batch, token, channel, mask):
    return tl.load(_address(view, batch, token, channel), mask, 0.0).to(tl.float32)


@triton.jit
def _times_factor(values, factors, batch):
    if factors is not None:
        values *= tl.load(factors + batch).to(tl.float32)
    return values


@triton.jit
def _normalised(total, mask, channels, eps):
    centred = tl.where(mask, total - (tl.sum(total, 1) / channels)[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1) / channels + tl.cast(eps, tl.float32))[:, None]
    return tl.where(mask, centred * inverse_std, 0.0), inverse_std


@triton.jit(do_not_specialize=["tokens"])
def add_layer_norm_forward(
    x, residual, out, out_sum, factors, weight, bias, eps, tokens, channels,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """out = layer_norm(sum) * weight + bias, where sum = x + residual * its sample's factor."""
    blocks = tl.cdiv(tokens, TOKENS)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    token, channel = tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS), tl.arange(0, CHANNELS)
    mask = (token < tokens)[:, None] & (channel < channels)[None, :]
    total = _load(x, batch, token, channel, mask)
    if residual is not None:
        total += _times_factor(_load(residual, batch, token, channel, mask), factors, batch)
    if out_sum is not None:
        rounded = total.to(out_sum[0].dtype.element_ty)  # As backward will read it.
        tl.store(_address(out_sum, batch, token, channel), rounded, mask)
        total = rounded.to(tl.float32)
    normal, _ = _normalised(total, mask, channels, eps)
    gain = tl.load(weight + channel, channel < channels, 0.0).to(tl.float32)
    shift = tl.load(bias + channel, channel < channels, 0.0).to(tl.float32)
    tl.store(_address(out, batch, token, channel), normal * gain[None, :] + shift[None, :], mask)


@triton.jit(do_not_specialize=["tokens", "run"])
def add_layer_norm_backward(
    grad, x, residual, onward, grad_sum, grad_update, factors, weight, sums, eps, tokens, run, channels,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr, SUMS: tl.constexpr,
):  # fmt: skip
    """The gradient of the sum for `run` tokens, and their partial sums towards the weight's, the bias's and its own.

    `onward` is the gradient from the sum's other uses. `grad_update` is the sum's, times its sample's factor.
    """
    blocks = tl.cdiv(tokens, run)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    start, channel = tl.program_id(0) % blocks * run, tl.arange(0, CHANNELS)
    gain = tl.load(weight + channel, channel < channels, 0.0).to(tl.float32)
    zeros = tl.zeros((TOKENS, CHANNELS), tl.float32)
    totals = (zeros, zeros, zeros)
    for first in range(start, tl.minimum(start + run, tokens), TOKENS):
        token = first + tl.arange(0, TOKENS)
        mask = (token < tokens)[:, None] & (channel < channels)[None, :]
        incoming, total = _load(grad, batch, token, channel, mask), _load(x, batch, token, channel, mask)
        if residual is not None:
            total += _load(residual, batch, token, channel, mask)
        passing = zeros if onward is None else _load(onward, batch, token, channel, mask)
        normal, inverse_std = _normalised(total, mask, channels, eps)
        scaled = incoming * gain[None, :]
        along, mean = tl.sum(scaled * normal, 1) / channels, tl.sum(scaled, 1) / channels
        result = tl.where(mask, (scaled - normal * along[:, None] - mean[:, None]) * inverse_std + passing, 0.0)
        if grad_sum is not None:
            tl.store(_address(grad_sum, batch, token, channel), result, mask)
        if grad_update is not None:
            tl.store(_address(grad_update, batch, token, channel), _times_factor(result, factors, batch), mask)
        totals = (totals[0] + incoming * normal, totals[1] + incoming, totals[2] + result)
    for index in tl.static_range(SUMS):
        row = tl.program_id(0).to(tl.int64) * SUMS + index
        tl.store(sums + row * channels + channel, tl.sum(totals[index], 0), channel < channels)


def _view(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x, *x.stride())


def _tile(channels: int) -> dict[str, int]:
    padded = next_power_of_2(channels)
    return {"TOKENS": max(1, ELEMENTS_PER_TILE // padded), "CHANNELS": padded, "num_warps": 8}


def _normalise(
    views: Sequence[Tensor | None], factors: Tensor | None, weight: Tensor, bias: Tensor, eps: float, like: Tensor
) -> None:
    batch, tokens, channels = like.shape
    tile = _tile(channels)
    arguments = (*map(_view, views), *map(dense, (factors, weight, bias)), eps, tokens, channels)
    launch(add_layer_norm_forward, batch * ceil_div(tokens, tile["TOKENS"]), like.device, *arguments, **tile)


def _differentiate(
    views: Sequence[Tensor | None],
    factors: Tensor | None,
    weight: Tensor,
    eps: float,
    by_channel: Sequence[Tensor | None],
    like: Tensor,
) -> None:
    batch, tokens, channels = like.shape
    tile = _tile(channels)
    run = max(1, min(ROWS_PER_SUM, batch * tokens // ENOUGH_PROGRAMS) // tile["TOKENS"]) * tile["TOKENS"]
    programs = batch * ceil_div(tokens, run)
    count = len(by_channel) if any(gradient is not None for gradient in by_channel) else 0
    sums = like.new_empty((programs, count, channels), dtype=torch.float32) if count else None
    arguments = (*map(_view, views), dense(factors), dense(weight), sums, eps, tokens, run, channels)
    launch(add_layer_norm_backward, programs, like.device, *arguments, **tile, SUMS=count)
    if sums is not None:
        sum_into(*zip(sums.unbind(1), by_channel))


def forward(outputs: list[Tensor], x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    _normalise((x, residual, outputs[0], None), None, weight, bias, eps, x)


def joined_forward(outputs: list[Tensor], a: list[Tensor], b: list[Tensor], *eps: float) -> None:
    for half, (x, residual, weight, bias), epsilon in zip(outputs[0].chunk(2, dim=2), (a, b), eps):
        forward([half], x, residual, weight, bias, epsilon)


def backward(
    outputs: list[Tensor | None],
    grad: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    _: Tensor,
    eps: float,
    *__: Any,
) -> None:
    _differentiate((grad, x, residual, None, outputs[0], None), None, weight, eps, outputs[1:], x)


def stream_forward(
    outputs: list[Tensor | None],
    x: Tensor,
    update: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    factors: Tensor | None,
    eps: float,
    *_: Any,
) -> None:
    _normalise((x, update, *outputs), factors, weight, bias, eps, x)


def stream_backward(
    outputs: list[Tensor | None],
    grad: Tensor,
    onward: Tensor | None,
    total: Tensor,
    weight: Tensor,
    _: Tensor,
    factors: Tensor | None,
    eps: float,
    *__: Any,
) -> None:
    _differentiate((grad, total, None, onward, *outputs[:2]), factors, weight, eps, outputs[2:], total)
