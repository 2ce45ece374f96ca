"""The registered ops of the depthwise 3x3, over a map `a` or, given `b`, their concatenation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.layout import empty_map, to_map, to_tokens
from fusedops.runtime.registry import below_autograd, differentiate, empty_gradient, gradients, kernel_op

_INPUTS = "Tensor a, Tensor? b, Tensor weight, Tensor? bias, str activation"


@kernel_op(_INPUTS, "fusedops.depthwise.kernels:forward")
def depthwise(a: Tensor, b: Tensor | None, weight: Tensor, *_: Any) -> list[Tensor]:
    return [empty_map(a, weight.shape[0])]


@kernel_op(f"Tensor grad, {_INPUTS}, bool[] needs", "fusedops.depthwise.kernels:backward")
def depthwise_backward(
    grad: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str, needs: list[bool]
) -> list[Tensor | None]:
    return [
        empty_map(a) if needs[0] else None,
        empty_map(b) if needs[1] and b is not None else None,
        empty_gradient(weight, needs[2]),
        empty_gradient(bias, needs[3]),
    ]


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str) -> Any:
        ctx.save_for_backward(a, b, weight, bias)
        ctx.activation = activation
        return below_autograd(depthwise, a, b, weight, bias, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *gradients(depthwise_backward, ctx.needs_input_grad[:4], grad, *ctx.saved_tensors, ctx.activation), None


class DepthwiseMerge(torch.autograd.Function):
    """A 1x1 after the depthwise 3x3 of two maps, whose result is recomputed in backward instead of kept."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, mixer: Tensor, mixer_bias: Tensor
    ) -> Tensor:
        ctx.save_for_backward(a, b, weight, bias, mixer)
        middle = depthwise(a, b, weight, bias, "none")[0]
        return F.conv2d(middle, mixer[..., None, None], mixer_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b, weight, bias, mixer = ctx.saved_tensors
        needs = ctx.needs_input_grad
        rows = to_tokens(grad).flatten(0, 1)
        grad_mixer = rows.T @ to_tokens(depthwise(a, b, weight, bias, "none")[0]).flatten(0, 1) if needs[4] else None
        grad_middle = to_map((rows @ mixer).unflatten(0, (a.shape[0], a.shape[2] * a.shape[3])), a)
        spatial = gradients(depthwise_backward, needs[:4], grad_middle, a, b, weight, bias, "none")
        return *spatial, grad_mixer, rows.sum(0) if needs[5] else None


differentiate(depthwise, Depthwise)
