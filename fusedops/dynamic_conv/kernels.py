"""The dynamic convolution's launches: the banded kernels where they apply, else the marching ones."""

import torch
from torch import Tensor

from fusedops.dynamic_conv import banded, marching, marching_taps
from fusedops.dynamic_conv.taps import tap_plan


def forward(outputs: list[Tensor], x: Tensor, kernel: Tensor, pooled: bool, dilations: list[int], scale: float) -> None:
    (out,) = outputs
    plan = tap_plan(kernel.shape[-1], tuple(dilations))
    design = banded if banded.suits(plan, x, out) else marching
    design.convolve(x, out, kernel.contiguous(), None, plan, scale)


def backward(
    outputs: list[Tensor | None],
    grad: Tensor,
    x: Tensor,
    kernel: Tensor,
    pooled: bool,
    dilations: list[int],
    scale: float,
    needs: list[bool],
) -> None:
    grad_x, grad_kernel = outputs
    if pooled:
        grad_kernel = torch.empty_like(kernel)
    if grad_kernel is not None:
        plan = tap_plan(kernel.shape[-1], tuple(dilations))
        if banded.suits(plan, x, grad):
            banded.kernel_gradient(grad, x, grad_kernel, plan, scale)
        else:
            # Pairs can be 1% off over a flat map. That is too much for a result, but not for a term of grad_x.
            marching_taps.kernel_gradient(grad, x, grad_kernel, plan, scale, may_pair=pooled)
    if grad_x is not None:
        plan = tap_plan(kernel.shape[-1], tuple(dilations), transposed=True)
        design = banded if banded.suits(plan, grad, grad_x) else marching
        design.convolve(grad, grad_x, kernel.contiguous(), grad_kernel if pooled else None, plan, scale)
