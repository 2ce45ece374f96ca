"""Residual plus LayerNorm, alone or as the end of CMFFM's two streams."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.layer_norm.autograd import JoinedUpdates, residual_norm
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layers import is_linear, is_stock

# A program holds whole rows in registers.
MAX_CHANNELS = 4096


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """layer_norm(x + residual) over the last axis of (B, N, C) tokens."""
    x = arguments.activation("x", x, "B, N, C")
    residual = arguments.partner("residual", residual, x, x.shape)
    weight = arguments.parameter("weight", weight, x, x.shape[2:])
    bias = arguments.parameter("bias", bias, x, x.shape[2:])
    eps = arguments.number("eps", eps)
    if runs_norm_kernels(x):
        return residual_norm(x, residual, weight, bias, eps)[0]
    return F.layer_norm(x + residual, (int(x.shape[2]),), weight.to(x.dtype), bias.to(x.dtype), eps).to(x.dtype)


def joined_updates(tokens: Sequence[Tensor], hidden: Sequence[Tensor], linears: Any, norms: Any) -> Tensor:
    """norm(tokens + linear(hidden)) for two streams, side by side along the channels."""
    streams = list(zip(tokens, hidden, linears, norms))
    stock = all(is_linear(linear, biased=True) for linear in linears) and is_stock(nn.LayerNorm, *norms)
    if not (stock and all(norm.bias is not None for norm in norms) and runs_norm_kernels(tokens[0])):
        return torch.cat([norm(linear(h) + x).to(x.dtype) for x, h, linear, norm in streams], dim=2)
    a, b = [
        (x, h, linear.weight.to(x.dtype), linear.bias.to(x.dtype), norm.weight, norm.bias)
        for x, h, linear, norm in streams
    ]
    return JoinedUpdates.apply(*a, *b, norms[0].eps, norms[1].eps)


def runs_norm_kernels(x: Tensor) -> bool:
    limit = f"the LayerNorm kernels take at most {MAX_CHANNELS} channels" if int(x.shape[2]) > MAX_CHANNELS else None
    return runs_kernels("add_layer_norm", x[..., None], limit)
