"""Batch norm fused with the activation and the residual after it."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.batch_norm import torch_form
from fusedops.batch_norm.autograd import batch_statistics, norm_act
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layers import is_stock


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = "silu",
    residual: Tensor | None = None,
) -> Tensor:
    """activation(F.batch_norm(x, ...)) + residual, in the layout of x.

    Args:
        x, residual: (B, C, H, W).
        running_mean, running_var: (C,). Training updates them in place, and may leave both out.
        weight, bias: (C,).
        activation: "silu", "relu" or None.
    """
    x = arguments.activation("x", x)
    arguments.flag("training", training)
    _check_statistics(x, running_mean, running_var, training)
    if weight is not None:
        weight = arguments.parameter("weight", weight, x, (x.shape[1],))
    if bias is not None:
        bias = arguments.parameter("bias", bias, x, (x.shape[1],))
    if residual is not None:
        residual = arguments.partner("residual", residual, x, x.shape)
    momentum, eps = arguments.number("momentum", momentum), arguments.number("eps", eps)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be positive, or 0 outside training, got {eps}")
    arguments.choice("activation", activation, ("silu", "relu", None))

    if not runs_kernels("batch_norm_act", x):
        return torch_form.norm_act(
            x, running_mean, running_var, weight, bias, training, momentum, eps, activation, residual
        )
    statistics = (running_mean, running_var)
    if training:
        statistics = batch_statistics(x.detach(), running_mean, running_var, momentum)
    return norm_act(x, weight, bias, residual, *statistics, training, eps, activation or "none")[0]


def _check_statistics(x: Tensor, mean: Tensor | None, variance: Tensor | None, training: bool) -> None:
    if training and not torch.jit.is_tracing() and x.shape[0] * x.shape[2] * x.shape[3] == 1:
        raise ValueError(f"x must have more than one value in each channel when training, got {tuple(x.shape)}")
    if training and mean is None and variance is None:
        return
    mean = arguments.buffer("running_mean", mean, x, (x.shape[1],))
    variance = arguments.buffer("running_var", variance, x, (x.shape[1],))
    if variance.dtype != mean.dtype:
        raise TypeError(f"running_var must have running_mean's dtype {mean.dtype}, got {variance.dtype}")


def stands_in_for(norm: Any, x: Tensor) -> bool:
    """Whether the kernels do this layer's work on x. A cumulative average needs its count on the host."""
    stock = is_stock(nn.BatchNorm2d, norm) and norm.momentum is not None
    return stock and arguments.autocast_dtype(x) == x.dtype and runs_kernels("batch_norm_act", x)


def norm_then(x: Tensor, norm: Any, activation: str | None, residual: Tensor | None) -> Tensor:
    """activation(norm(x)) + residual, with what calling a `BatchNorm2d` does to its buffers."""
    tracks = norm.training and norm.track_running_stats
    if tracks and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    mean, variance = (norm.running_mean, norm.running_var) if tracks or not norm.training else (None, None)
    settings = (norm.training or mean is None, norm.momentum, norm.eps)
    return batch_norm_act(
        x, mean, variance, norm.weight, norm.bias, *settings, activation=activation, residual=residual
    )


def bias_then(x: Tensor, bias: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    """activation(x + bias) + residual, which is all that a folded norm leaves to do."""
    if runs_kernels("batch_norm_act", x):
        return norm_act(x, None, bias, residual, None, None, False, 0.0, activation or "none")[0]
    return torch_form.activate(x + bias.to(x.dtype)[:, None, None], activation, residual)
