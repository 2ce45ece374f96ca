"""Depthwise 3x3 convolution fused with the activation after it, or the ReLU or concatenation before it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.depthwise.autograd import DepthwiseMerge, depthwise
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layers import is_depthwise, is_pointwise
from fusedops.runtime.layout import in_layout_of


def depthwise_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """activation(conv2d(x, weight, bias, padding=1, groups=C)), where `activation` is None, "relu" or exact "gelu"."""
    return rectify_and_convolve(x, weight, bias, False, activation)


def rectify_and_convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool, activation: str | None
) -> Tensor:
    """`depthwise_conv3x3` of x or, to `rectify`, of relu(x)."""
    x = arguments.activation("x", x)
    weight = arguments.parameter("weight", weight, x, (x.shape[1], 1, 3, 3))
    if bias is not None:
        bias = arguments.parameter("bias", bias, x, (x.shape[1],))
    arguments.choice("activation", activation, (None, "relu", "gelu"))

    if runs_kernels("depthwise_conv3x3", x):
        return depthwise(x, None, weight, bias, rectify, activation or "none")[0]
    bias = None if bias is None else bias.to(x.dtype)
    out = F.conv2d(F.relu(x) if rectify else x, weight.to(x.dtype), bias, padding=1, groups=int(x.shape[1]))
    if activation is not None:
        out = F.relu(out) if activation == "relu" else F.gelu(out)
    return in_layout_of(out, x)


def stands_in_for(conv: nn.Module, x: Tensor) -> bool:
    return is_depthwise(conv) and runs_kernels("depthwise_conv3x3", x)


def depthwise_merge(a: Tensor, b: Tensor, spatial: nn.Conv2d, pointwise: nn.Conv2d) -> Tensor:
    """pointwise(spatial(a ‖ b)). The kernels neither concatenate nor keep the middle map."""
    if not (is_pointwise(pointwise, biased=True) and stands_in_for(spatial, a)):
        return pointwise(spatial(torch.cat([a, b], dim=1)))
    assert pointwise.bias is not None
    return DepthwiseMerge.apply(
        a, b, spatial.weight, spatial.bias, pointwise.weight.to(a.dtype), pointwise.bias.to(a.dtype)
    )
