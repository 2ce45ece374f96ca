"""Depthwise 3x3 convolution fused with its activation, or with the concatenation before it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.depthwise.autograd import DepthwiseMerge, depthwise
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layout import in_layout_of


def depthwise_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """activation(conv2d(x, weight, bias, padding=1, groups=C)), where `activation` is None, "relu" or exact "gelu"."""
    x = arguments.activation("x", x)
    weight = arguments.parameter("weight", weight, x, (x.shape[1], 1, 3, 3))
    if bias is not None:
        bias = arguments.parameter("bias", bias, x, (x.shape[1],))
    arguments.choice("activation", activation, (None, "relu", "gelu"))

    if runs_kernels("depthwise_conv3x3", x):
        return depthwise(x, None, weight, bias, activation or "none")[0]
    bias = None if bias is None else bias.to(x.dtype)
    out = F.conv2d(x, weight.to(x.dtype), bias, padding=1, groups=int(x.shape[1]))
    if activation is not None:
        out = F.relu(out) if activation == "relu" else F.gelu(out)
    return in_layout_of(out, x)


def depthwise_merge(a: Tensor, b: Tensor, spatial: torch.nn.Conv2d, pointwise: torch.nn.Conv2d) -> Tensor:
    """pointwise(spatial(cat(a, b))) for channels-last maps. The kernels neither concatenate nor keep the middle map."""
    if not runs_kernels("depthwise_conv3x3", a):
        return pointwise(spatial(torch.cat([a, b], dim=1)))
    weight, bias = pointwise.weight.flatten(1), pointwise.bias
    assert bias is not None
    return DepthwiseMerge.apply(a, b, spatial.weight, spatial.bias, weight.to(a.dtype), bias.to(a.dtype))
