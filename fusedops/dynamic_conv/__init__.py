"""Per-sample dynamic dilated convolution (CMEE-Det, Eqs. 7 to 9)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.dynamic_conv import torch_form
from fusedops.dynamic_conv.autograd import dynamic_conv, dynamic_conv_pool
from fusedops.dynamic_conv.taps import KERNEL_SIZES, MAX_REACH, POOLED_SIZE
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layout import in_layout_of


def dynamic_dilated_conv(
    x: Tensor, kernel: Tensor | None = None, *, dilations: Sequence[int] = (1, 2, 4), scale: float = 1.0
) -> Tensor:
    """scale * the sum over `dilations` of each plane of x, cross-correlated with its own kernel and zero-padded.

    Args:
        x: (B, C, H, W). The result has its shape and layout.
        kernel: (B, C, k, k) with k in 3, 5, 7. None means `adaptive_avg_pool2d(x, 5)`, gradient included.
    """
    x = arguments.activation("x", x)
    if kernel is not None:
        kernel = arguments.parameter("kernel", kernel, x, *[(*x.shape[:2], size, size) for size in KERNEL_SIZES])
    dilations = checked_dilations(dilations)
    scale = arguments.number("scale", scale)

    size = POOLED_SIZE if kernel is None else int(kernel.shape[-1])
    too_wide = size // 2 * max(dilations) > MAX_REACH
    limit = f"dilations may reach at most {MAX_REACH} pixels from the centre in the kernels" if too_wide else None
    if runs_kernels("dynamic_dilated_conv", x, limit):
        taps = dynamic_conv_pool(x.detach())[0] if kernel is None else kernel
        return dynamic_conv(x, taps, kernel is None, dilations, scale)[0]
    if not torch.jit.is_tracing() and x.shape[0] == 0:
        return x * (1 if kernel is None else kernel.sum().to(x.dtype))
    return in_layout_of(torch_form.dynamic_dilated_conv(x, kernel, dilations, scale), x)


def checked_dilations(dilations: Sequence[int]) -> list[int]:
    if not isinstance(dilations, (tuple, list, range)) or len(dilations) == 0:
        raise ValueError(f"dilations must be a non-empty tuple of positive integers, got {dilations!r}")
    for dilation in dilations:
        arguments.positive_int("each of dilations", dilation)
    return list(dilations)
