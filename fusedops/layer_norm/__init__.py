"""Residual plus LayerNorm, for one stream or for two that are then concatenated."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.layer_norm.autograd import AddLayerNorm
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels

# A program holds whole rows in registers.
MAX_CHANNELS = 4096


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """layer_norm(x + residual) over the last axis of (B, N, C) tokens."""
    return joined_add_layer_norms([(x, residual, weight, bias)], [eps])


def joined_add_layer_norms(streams: Sequence[Sequence[Tensor]], eps: Sequence[float]) -> Tensor:
    """`add_layer_norm` of one or two (x, residual, weight, bias), written side by side along the channels."""
    lead = arguments.activation("x", streams[0][0], "B, N, C")
    checked = [
        (
            arguments.partner("x", x, lead, lead.shape) if index else lead,
            arguments.partner("residual", residual, lead, lead.shape),
            arguments.parameter("weight", weight, lead, lead.shape[2:]),
            arguments.parameter("bias", bias, lead, lead.shape[2:]),
        )
        for index, (x, residual, weight, bias) in enumerate(streams)
    ]
    channels = int(lead.shape[2])
    limit = f"the LayerNorm kernels take at most {MAX_CHANNELS} channels" if channels > MAX_CHANNELS else None
    if runs_kernels("add_layer_norm", lead[..., None], limit):
        return AddLayerNorm.apply(list(eps), *checked[0], *(checked[1] if len(checked) > 1 else [None] * 4))
    normed = [
        F.layer_norm(x + residual, (channels,), weight.to(x.dtype), bias.to(x.dtype), epsilon).to(x.dtype)
        for (x, residual, weight, bias), epsilon in zip(checked, eps)
    ]
    return normed[0] if len(normed) == 1 else torch.cat(normed, dim=2)
