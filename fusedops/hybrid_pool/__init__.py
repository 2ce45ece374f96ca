"""Hybrid pooling fused with a difference convolution (CMEE-Det, Eqs. 2 to 4)."""

import torch.nn.functional as F
from torch import Tensor

from fusedops.hybrid_pool import torch_form
from fusedops.hybrid_pool.autograd import hybrid_pool
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layout import in_layout_of


def hybrid_pool_diff_conv(x: Tensor, base: Tensor, mix: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """conv3x3(mix * avg(x) + (1 - mix) * max(x)) - base, in the layout of x.

    Both pools are 3x3 with stride 1 and padding 1, and treat borders, ties and NaN as `avg_pool2d` and
    `max_pool2d` do. The convolution pads the pooled map with zeros.

    Args:
        x, base: (B, C, H, W).
        mix: () or (C,).
        weight: depthwise (C, 1, 3, 3), or dense (C, C, 3, 3).
        bias: (C,).
    """
    return pool_and_convolve(x, base, mix, weight, bias, rectify=False)


def pool_and_convolve(
    x: Tensor, base: Tensor, mix: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool
) -> Tensor:
    """`hybrid_pool_diff_conv` of x or, to `rectify`, of relu(x)."""
    x = arguments.activation("x", x)
    channels = x.shape[1]
    base = arguments.partner("base", base, x, x.shape)
    mix = arguments.parameter("mix", mix, x, (), (channels,))
    weight = arguments.parameter("weight", weight, x, (channels, 1, 3, 3), (channels, channels, 3, 3))
    if bias is not None:
        bias = arguments.parameter("bias", bias, x, (channels,))

    if weight.shape[1] == 1 and runs_kernels("hybrid_pool_diff_conv", x):
        return hybrid_pool(x, mix, base, weight, bias, rectify)[0]
    pooled = _pooled(x, mix, rectify)
    bias = None if bias is None else bias.to(x.dtype)
    convolved = F.conv2d(pooled, weight.to(x.dtype), bias, padding=1, groups=int(channels) // int(weight.shape[1]))
    return in_layout_of(convolved - base, x)


def pool(x: Tensor, mix: Tensor, rectify: bool) -> Tensor:
    """The mixed pools alone, of x or of relu(x)."""
    x = arguments.activation("x", x)
    return _pooled(x, arguments.parameter("mix", mix, x, (), (x.shape[1],)), rectify)


def _pooled(x: Tensor, mix: Tensor, rectify: bool) -> Tensor:
    if runs_kernels("hybrid_pool_diff_conv", x):
        return hybrid_pool(x, mix, None, None, None, rectify)[0]
    return torch_form.hybrid_pool(F.relu(x) if rectify else x, mix)
