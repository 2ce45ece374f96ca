"""Stock layers in a row, with the kernels standing in for those that they can."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import batch_norm, depthwise
from fusedops.batch_norm.torch_form import changeable_relu
from fusedops.runtime.backend import is_exporting, runs_kernels
from fusedops.runtime.layers import is_stock
from fusedops.runtime.registry import needs_backward


class Sequential(nn.Sequential):
    """`torch.nn.Sequential`, with the same children and keys, that runs them through `sequential`."""

    def forward(self, input: Any) -> Any:
        return sequential(self, input)


def sequential(layers: Iterable[Any], x: Any, residual: Tensor | None = None, *, changeable: bool = False) -> Any:
    """The layers applied to x in turn, plus `residual`.

    The kernels run a `BatchNorm2d` with the SiLU, ReLU or residual after it, and a depthwise 3x3 with the ReLUs
    beside it. In inference, they take a convolution's bias as they would a norm.
    All other layers are called, and so is one that is hooked or subclassed.

    Args:
        changeable: the result may be changed in place, even if the last layer keeps its own for backward.
    """
    rest, given = list(layers), x
    protect = changeable and residual is None and torch.is_grad_enabled() and not is_exporting()
    if rest and (protect or residual is not None):
        rest = rest[:-1] + unpacked(rest[-1])
    rest = [layer for layer in rest if not is_stock(nn.Identity, layer)]
    while rest:
        if _starts_with_norm(rest, x, residual):
            activation = _activation_at(rest, 1)
            norm, rest = rest[0], rest[2 if activation else 1 :]
            if not rest and (residual is None or _is_like(residual, x)):
                return batch_norm.norm_then(x, norm, activation, residual)
            x = batch_norm.norm_then(x, norm, activation, None)
        elif (place := _depthwise_place(rest, x, x is given)) is not None:
            conv, activation = rest[place], "relu" if _activation_at(rest, place + 1) == "relu" else None
            x = depthwise.rectify_and_convolve(x, conv.weight, conv.bias, place == 1, activation)
            rest = rest[place + (2 if activation else 1) :]
        elif _starts_with_bias(rest, x, residual):
            activation = _activation_at(rest, 1)
            conv, rest = rest[0], rest[2 if activation else 1 :]
            x = conv._conv_forward(x, conv.weight, None)
            if not rest and _is_like(residual, x):
                return batch_norm.bias_then(x, conv.bias, activation, residual)
            x = batch_norm.bias_then(x, conv.bias, activation, None)
        elif protect and len(rest) == 1 and is_stock(nn.ReLU, rest[0]):
            return changeable_relu(x)
        else:
            x, rest = rest[0](x), rest[1:]
    if residual is not None:
        return residual + x
    return x.clone() if protect else x


def unpacked(layer: Any) -> list[Any]:
    """A stock Sequential's layers, down to the very last one, so that they can fuse with what follows."""
    if not (is_stock(Sequential, layer) or is_stock(nn.Sequential, layer)) or len(layer) == 0:
        return [layer]
    *before, last = layer
    return before + unpacked(last)


def _activation_at(layers: list[Any], place: int) -> str | None:
    if place >= len(layers):
        return None
    return "silu" if is_stock(nn.SiLU, layers[place]) else "relu" if is_stock(nn.ReLU, layers[place]) else None


def _starts_with_norm(layers: list[Any], x: Any, residual: Tensor | None) -> bool:
    """A norm alone is left to PyTorch, which makes as few passes."""
    if not (_is_map(x) and batch_norm.stands_in_for(layers[0], x)):
        return False
    return _activation_at(layers, 1) is not None or (len(layers) == 1 and _is_like(residual, x))


def _starts_with_bias(layers: list[Any], x: Any, residual: Tensor | None) -> bool:
    """cuDNN adds a bias in a pass of its own. In training, fusing it would keep one more map."""
    conv = layers[0]
    if not (_is_map(x) and is_stock(nn.Conv2d, conv) and conv.bias is not None):
        return False
    followed = _activation_at(layers, 1) is not None or (len(layers) == 1 and residual is not None)
    return followed and not needs_backward((x, conv.weight, conv.bias)) and runs_kernels("batch_norm_act", x)


def _depthwise_place(layers: list[Any], x: Any, is_callers: bool) -> int | None:
    """0, or 1 behind a ReLU. One that changes the caller's own tensor must really do so."""
    rectified = len(layers) > 1 and _activation_at(layers, 0) == "relu" and not (is_callers and layers[0].inplace)
    place = 1 if rectified else 0
    return place if _is_map(x) and depthwise.stands_in_for(layers[place], x) else None


def _is_map(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 4


def _is_like(residual: Tensor | None, x: Tensor) -> bool:
    """One that would broadcast or promote is left to PyTorch."""
    return residual is not None and residual.shape == x.shape and residual.dtype == x.dtype
