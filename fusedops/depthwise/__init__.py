"""Depthwise 3x3 convolution fused with the activation after it, or the ReLU or concatenation before it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.depthwise.autograd import DepthwiseMerge, depthwise
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layers import is_depthwise, is_pointwise, is_stock
from fusedops.runtime.layout import in_layout_of


def depthwise_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """activation(conv2d(x, weight, bias, padding=1, groups=C)), where `activation` is None, "relu" or exact "gelu"."""
    x = arguments.activation("x", x)
    weight = arguments.parameter("weight", weight, x, (x.shape[1], 1, 3, 3))
    if bias is not None:
        bias = arguments.parameter("bias", bias, x, (x.shape[1],))
    arguments.choice("activation", activation, (None, "relu", "gelu"))

    if runs_kernels("depthwise_conv3x3", x):
        return depthwise(x, None, weight, bias, False, activation or "none")[0]
    bias = None if bias is None else bias.to(x.dtype)
    out = F.conv2d(x, weight.to(x.dtype), bias, padding=1, groups=int(x.shape[1]))
    if activation is not None:
        out = F.relu(out) if activation == "relu" else F.gelu(out)
    return in_layout_of(out, x)


def _fuses(x: Tensor, conv: nn.Module) -> bool:
    return is_depthwise(conv) and runs_kernels("depthwise_conv3x3", x)


def activation_then_depthwise(x: Tensor, activation: nn.Module, conv: nn.Module) -> Tensor:
    return relu_then_depthwise(x, conv) if is_stock(nn.ReLU, activation) else conv(activation(x))


def relu_then_depthwise(x: Tensor, conv: nn.Module) -> Tensor:
    return depthwise(x, None, conv.weight, conv.bias, True, "none")[0] if _fuses(x, conv) else conv(F.relu(x))


def depthwise_then_relu(x: Tensor, conv: nn.Module) -> Tensor:
    return depthwise(x, None, conv.weight, conv.bias, False, "relu")[0] if _fuses(x, conv) else F.relu(conv(x))


def depthwise_merge(a: Tensor, b: Tensor, spatial: nn.Conv2d, pointwise: nn.Conv2d) -> Tensor:
    """pointwise(spatial(a ‖ b)). The kernels neither concatenate nor keep the middle map."""
    if not (is_pointwise(pointwise, biased=True) and _fuses(a, spatial)):
        return pointwise(spatial(torch.cat([a, b], dim=1)))
    assert pointwise.bias is not None
    return DepthwiseMerge.apply(
        a, b, spatial.weight, spatial.bias, pointwise.weight.to(a.dtype), pointwise.bias.to(a.dtype)
    )
