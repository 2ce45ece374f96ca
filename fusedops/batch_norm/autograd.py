"""The registered ops of batch norm. Backward keeps the input and two numbers a channel.

The statistics are an op of their own, since the compiler can't differentiate one that changes its arguments.
`from_batch` tells `norm_act` that they are x's, so that x's gradient must include their share. Without
any, x is taken as it is.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_AFFINE = "Tensor x, Tensor? weight, Tensor? bias"
_NORM = "Tensor? mean, Tensor? variance, bool from_batch, float eps, str activation"


@kernel_op(
    "Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum",
    "fusedops.batch_norm.statistics:measure",
    returns="(Tensor, Tensor)",
)
def batch_statistics(x: Tensor, *_: Any) -> list[Tensor]:
    """Each channel's mean and biased variance."""
    return [x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2)]


@kernel_op(f"{_AFFINE}, Tensor? residual, {_NORM}", "fusedops.batch_norm.kernels:forward")
def norm_act(x: Tensor, *_: Any) -> list[Tensor]:
    return [empty_map(x)]


@kernel_op(f"Tensor grad, {_AFFINE}, {_NORM}, bool[] needs", "fusedops.batch_norm.kernels:backward")
def norm_act_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> list[Tensor | None]:
    needs = others[-1]
    return [empty_map(x) if needs[0] else None, empty_gradient(weight, needs[1]), empty_gradient(bias, needs[2])]


class NormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *norm: Any
    ) -> Any:
        ctx.save_for_backward(x, weight, bias, *norm[:2])
        ctx.options = norm[2:]
        return tuple(norm_act(x, weight, bias, residual, *norm))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs = ctx.needs_input_grad
        computed = gradients(norm_act_backward, needs[:3], grad, *ctx.saved_tensors, *ctx.options)
        return *computed, grad if needs[3] else None, *[None] * len(needs[4:])


differentiate(norm_act, NormAct)
