"""A chain's last pass, held back so that what follows can join it: a residual, a gate or a concatenation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops.batch_norm.autograd import JoinedNormActs, batch_statistics, norm_act
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layers import is_stock


class Tail(NamedTuple):
    """The arguments of `norm_act`. With only x, it is a copy."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    from_batch: bool = False
    eps: float = 0.0
    activation: str = "none"


class Settings(NamedTuple):
    """`F.batch_norm`'s arguments after x."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float


class Bias:
    """A convolution's bias as a layer of its own, which is all that a folded norm leaves to do."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.values.to(x.dtype)[:, None, None]


def checked(
    x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, training: Any, momentum: Any, eps: Any
) -> Settings:
    channels = (x.shape[1],)
    arguments.flag("training", training)
    if training and not torch.jit.is_tracing() and x.shape[0] * x.shape[2] * x.shape[3] == 1:
        raise ValueError(f"x must have more than one value in each channel when training, got {tuple(x.shape)}")
    if not (training and mean is None and variance is None):
        mean = arguments.buffer("running_mean", mean, x, channels)
        variance = arguments.buffer("running_var", variance, x, channels)
        if variance.dtype != mean.dtype:
            raise TypeError(f"running_var must have running_mean's dtype {mean.dtype}, got {variance.dtype}")
    if weight is not None:
        weight = arguments.parameter("weight", weight, x, channels)
    if bias is not None:
        bias = arguments.parameter("bias", bias, x, channels)
    momentum, eps = arguments.number("momentum", momentum), arguments.number("eps", eps)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be positive, or 0 outside training, got {eps}")
    return Settings(mean, variance, weight, bias, training, momentum, eps)


def measured(x: Tensor, norm: Settings, activation: str | None, batches: Tensor | None = None) -> Tail:
    """In training, this takes x's statistics, moves the running ones, and adds one to `batches`."""
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        mean, variance = batch_statistics(x.detach(), mean, variance, norm.momentum, batches)
    return Tail(x, norm.weight, norm.bias, None, mean, variance, norm.training, norm.eps, activation or "none")


def stands_in_for(layer: Any, x: Tensor) -> bool:
    """Whether the kernels do this layer's work on x. A cumulative average needs its count on the host."""
    stock = is_stock(nn.BatchNorm2d, layer) and not (layer.momentum is None and _tracks(layer))
    fits = (stock or isinstance(layer, Bias)) and arguments.autocast_dtype(x) == x.dtype
    return fits and runs_kernels("batch_norm_act", x)


def tail_of(layer: Any, x: Tensor, activation: str | None) -> Tail:
    """activation(layer(x)), with what calling a `BatchNorm2d` does to its buffers."""
    if isinstance(layer, Bias):
        return Tail(x, bias=layer.values, activation=activation or "none")
    mean, variance = (layer.running_mean, layer.running_var) if _tracks(layer) or not layer.training else (None, None)
    training = layer.training or mean is None
    x = arguments.activation("x", x)
    norm = checked(x, mean, variance, layer.weight, layer.bias, training, layer.momentum or 0.0, layer.eps)
    return measured(x, norm, activation, layer.num_batches_tracked if _tracks(layer) else None)


def _tracks(norm: Any) -> bool:
    return norm.training and norm.track_running_stats


def finish(end: Any) -> Any:
    """A tail's result. Anything else is one already."""
    return norm_act(*end)[0] if isinstance(end, Tail) else end


def join(ends: Sequence[Tail | Tensor]) -> Tensor:
    """The results side by side along the channels, each written straight into its place."""
    tails = [end if isinstance(end, Tail) else Tail(end) for end in ends]
    if any(isinstance(end, Tail) for end in ends) and all(_fits_beside(tail.x, tails[0].x) for tail in tails):
        return JoinedNormActs.apply(*[argument for tail in tails for argument in tail])
    return torch.cat([finish(end) for end in ends], dim=1)


def _fits_beside(x: Tensor, first: Tensor) -> bool:
    same_size = x.dim() == 4 and x.shape[0] == first.shape[0] and x.shape[2:] == first.shape[2:]
    return same_size and x.shape[1] > 0 and x.dtype == first.dtype and x.device == first.device
