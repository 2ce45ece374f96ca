"""The registered ops of the dynamic dilated convolution. Backward keeps the inputs and the pooled kernels."""

from typing import Any

import torch
from torch import Tensor

from fusedops.dynamic_conv.taps import POOLED_SIZE
from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import below_autograd, differentiate, empty_gradient, gradients, kernel_op


@kernel_op("Tensor x, Tensor? kernel, int[] dilations, float scale", "fusedops.dynamic_conv.kernels:forward")
def dynamic_conv(x: Tensor, kernel: Tensor | None, *_: Any) -> list[Tensor | None]:
    pooled = x.new_empty((*x.shape[:2], POOLED_SIZE, POOLED_SIZE), dtype=torch.float32) if kernel is None else None
    return [empty_map(x), pooled]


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
    def forward(ctx: Any, x: Tensor, kernel: Tensor | None, dilations: list[int], scale: float) -> Any:
        out, *pooled = below_autograd(dynamic_conv, x, kernel, dilations, scale)
        ctx.save_for_backward(x, *pooled or [kernel])
        ctx.mark_non_differentiable(*pooled)
        ctx.set_materialize_grads(False)
        ctx.options = (kernel is None, dilations, scale)
        return out, *pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return None, None, None, None
        needs = ctx.needs_input_grad[:2]
        return *gradients(dynamic_conv_backward, needs, grad, *ctx.saved_tensors, *ctx.options), None, None


differentiate(dynamic_conv, DynamicConv)
