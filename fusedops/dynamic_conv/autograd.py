"""The registered ops of the dynamic dilated convolution. Backward keeps the inputs and the pooled kernels."""

from typing import Any

import torch
from torch import Tensor

from fusedops.dynamic_conv.taps import POOLED_SIZE
from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op


@kernel_op(
    "Tensor x, Tensor kernel, bool pooled, int[] dilations, float scale", "fusedops.dynamic_conv.kernels:forward"
)
def dynamic_conv(x: Tensor, *_: Any) -> list[Tensor]:
    """`pooled` says that `kernel` is `dynamic_conv_pool(x)`, so that its gradient goes on to x."""
    return [empty_map(x)]


@kernel_op("Tensor x", "fusedops.dynamic_conv.pooling:pool")
def dynamic_conv_pool(x: Tensor) -> list[Tensor]:
    return [x.new_empty((*x.shape[:2], POOLED_SIZE, POOLED_SIZE), dtype=torch.float32)]


@kernel_op(
    "Tensor grad, Tensor x, Tensor kernel, bool pooled, int[] dilations, float scale, bool[] needs",
    "fusedops.dynamic_conv.kernels:backward",
)
def dynamic_conv_backward(
    grad: Tensor, x: Tensor, kernel: Tensor, pooled: bool, dilations: list[int], scale: float, needs: list[bool]
) -> list[Tensor | None]:
    return [empty_map(x) if needs[0] else None, empty_gradient(kernel, needs[1])]


class DynamicConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, *options: Any) -> Any:
        ctx.save_for_backward(x, kernel)
        ctx.options = options
        return tuple(dynamic_conv(x, kernel, *options))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs = ctx.needs_input_grad[:2]
        return *gradients(dynamic_conv_backward, needs, grad, *ctx.saved_tensors, *ctx.options), None, None, None


differentiate(dynamic_conv, DynamicConv)
