"""Kernels of residual plus LayerNorm. A program holds whole rows, so the statistics need no second pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.reduce import sum_into
from fusedops.frames.strips import ENOUGH_PROGRAMS
from fusedops.runtime.launch import ceil_div, launch, next_power_of_2

ELEMENTS_PER_TILE = 2048

# Backward leaves three float32 rows of partial sums for this many rows, at most.
ROWS_PER_SUM = 128


@triton.jit
def _address(view, batch, token, channel):
    return view[0] + batch * view[1] + token.to(tl.int64)[:, None] * view[2] + channel.to(tl.int64)[None, :] * view[3]


@triton.jit
def _normalised(x, residual, batch, token, channel, mask, channels, eps):
    total = tl.load(_address(x, batch, token, channel), mask, 0.0).to(tl.float32)
    total += tl.load(_address(residual, batch, token, channel), mask, 0.0).to(tl.float32)
    centred = tl.where(mask, total - (tl.sum(total, 1) / channels)[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1) / channels + tl.cast(eps, tl.float32))[:, None]
    return tl.where(mask, centred * inverse_std, 0.0), inverse_std


@triton.jit(do_not_specialize=["tokens"])
def add_layer_norm_forward(
    x, residual, out, weight, bias, eps, tokens, channels, TOKENS: tl.constexpr, CHANNELS: tl.constexpr
):
    """out = layer_norm(x + residual) * weight + bias"""
    blocks = tl.cdiv(tokens, TOKENS)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    token, channel = tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS), tl.arange(0, CHANNELS)
    mask = (token < tokens)[:, None] & (channel < channels)[None, :]
    normal, _ = _normalised(x, residual, batch, token, channel, mask, channels, eps)
    gain = tl.load(weight + channel, channel < channels, 0.0).to(tl.float32)
    shift = tl.load(bias + channel, channel < channels, 0.0).to(tl.float32)
    tl.store(_address(out, batch, token, channel), normal * gain[None, :] + shift[None, :], mask)


@triton.jit(do_not_specialize=["tokens", "run"])
def add_layer_norm_backward(
    grad,
    x,
    residual,
    grad_sum,
    weight,
    sums,
    eps,
    tokens,
    run,
    channels,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """The gradient of the sum for `run` tokens, and their partial sums towards the weight's, the bias's and its own."""
    blocks = tl.cdiv(tokens, run)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    start, channel = tl.program_id(0) % blocks * run, tl.arange(0, CHANNELS)
    gain = tl.load(weight + channel, channel < channels, 0.0).to(tl.float32)
    zeros = tl.zeros((TOKENS, CHANNELS), tl.float32)
    totals = (zeros, zeros, zeros)
    for first in range(start, tl.minimum(start + run, tokens), TOKENS):
        token = first + tl.arange(0, TOKENS)
        mask = (token < tokens)[:, None] & (channel < channels)[None, :]
        incoming = tl.load(_address(grad, batch, token, channel), mask, 0.0).to(tl.float32)
        normal, inverse_std = _normalised(x, residual, batch, token, channel, mask, channels, eps)
        scaled = incoming * gain[None, :]
        along, mean = tl.sum(scaled * normal, 1) / channels, tl.sum(scaled, 1) / channels
        result = tl.where(mask, (scaled - normal * along[:, None] - mean[:, None]) * inverse_std, 0.0)
        if grad_sum is not None:
            tl.store(_address(grad_sum, batch, token, channel), result, mask)
        totals = (totals[0] + incoming * normal, totals[1] + incoming, totals[2] + result)
    if sums is not None:
        for index in tl.static_range(3):
            row = tl.program_id(0).to(tl.int64) * 3 + index
            tl.store(sums + row * channels + channel, tl.sum(totals[index], 0), channel < channels)


def _view(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x, *x.stride())


def _tile(channels: int) -> dict[str, int]:
    padded = next_power_of_2(channels)
    return {"TOKENS": max(1, ELEMENTS_PER_TILE // padded), "CHANNELS": padded, "num_warps": 8}


def forward(outputs: list[Tensor], x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    batch, tokens, channels = x.shape
    tile = _tile(channels)
    arguments = (*map(_view, (x, residual, *outputs)), weight.contiguous(), bias.contiguous(), eps, tokens, channels)
    launch(add_layer_norm_forward, batch * ceil_div(tokens, tile["TOKENS"]), x.device, *arguments, **tile)


def joined_forward(outputs: list[Tensor], a: list[Tensor], b: list[Tensor], *eps: float) -> None:
    for half, (x, residual, weight, bias), epsilon in zip(outputs[0].chunk(2, dim=2), (a, b), eps):
        forward([half], x, residual, weight, bias, epsilon)


def backward(
    outputs: list[Tensor | None],
    grad: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    needs: list[bool],
) -> None:
    grad_sum, *by_channel = outputs
    batch, tokens, channels = x.shape
    tile = _tile(channels)
    run = max(1, min(ROWS_PER_SUM, batch * tokens // ENOUGH_PROGRAMS) // tile["TOKENS"]) * tile["TOKENS"]
    programs = batch * ceil_div(tokens, run)
    sums = x.new_empty((programs, 3, channels), dtype=torch.float32) if any(needs[1:]) else None
    arguments = (*map(_view, (grad, x, residual, grad_sum)), weight.contiguous(), sums, eps, tokens, run, channels)
    launch(add_layer_norm_backward, programs, x.device, *arguments, **tile)
    if sums is not None:
        sum_into(*zip(sums.unbind(1), by_channel))
