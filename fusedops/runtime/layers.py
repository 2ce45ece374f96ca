"""What the fused paths need in order to stand in for a block's layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_stock(kind: type[nn.Module], *layers: nn.Module) -> bool:
    """Whether a kernel may do these layers' work. One that a host has swapped, wrapped or hooked must be called."""
    return all(type(layer) is kind and not _is_hooked(layer) for layer in layers)


def _is_hooked(layer: nn.Module) -> bool:
    forward = len(layer._forward_hooks) + len(layer._forward_pre_hooks)
    return forward + len(layer._backward_hooks) + len(layer._backward_pre_hooks) > 0 or "forward" in layer.__dict__


def is_convolution(layer: Any, size: int, groups: int) -> bool:
    """Whether `layer` is a stock size x size convolution that keeps the map's size by padding with zeros."""
    if not is_stock(nn.Conv2d, layer):
        return False
    geometry = (layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.groups, layer.padding_mode)
    return geometry == ((size, size), (size // 2, size // 2), (1, 1), (1, 1), groups, "zeros")


def is_depthwise(layer: Any) -> bool:
    by_channel = type(layer) is nn.Conv2d and layer.groups == layer.in_channels == layer.out_channels
    return by_channel and is_convolution(layer, 3, layer.groups)


def is_pointwise(layer: Any, biased: bool) -> bool:
    return is_convolution(layer, 1, 1) and (layer.bias is not None) == biased


def is_linear(layer: Any, biased: bool) -> bool:
    return is_stock(nn.Linear, layer) and (layer.bias is not None) == biased


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on (B, N, C), which also reads the tokens of a contiguous map in place."""
    if tokens.stride(2) == 1:
        return F.linear(tokens, weight, bias)
    weights = weight.T.expand(tokens.shape[0], -1, -1)
    return torch.bmm(tokens, weights) if bias is None else torch.baddbmm(bias, tokens, weights)


def weight_gradient(grad: Tensor, tokens: Tensor) -> Tensor:
    """The gradient of `linear`'s weight."""
    if tokens.stride(2) == 1 and grad.stride(2) == 1:
        return grad.flatten(0, 1).T @ tokens.flatten(0, 1)
    return torch.bmm(grad.mT, tokens).sum(0)
