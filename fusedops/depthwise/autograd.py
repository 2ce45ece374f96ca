"""The registered ops of the depthwise 3x3, over a map `a` or, given `b`, their concatenation.

`rectify` applies a ReLU to the input, and `activation` to the output.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_INPUTS = "Tensor a, Tensor? b, Tensor weight, Tensor? bias, bool rectify, str activation"


@kernel_op(_INPUTS, "fusedops.depthwise.kernels:forward")
def depthwise(a: Tensor, b: Tensor | None, weight: Tensor, *_: Any) -> list[Tensor]:
    return [empty_map(a, weight.shape[0])]


@kernel_op(f"Tensor grad, {_INPUTS}, bool[] needs", "fusedops.depthwise.kernels:backward")
def depthwise_backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    rectify: bool,
    activation: str,
    needs: list[bool],
) -> list[Tensor | None]:
    return [
        empty_map(a) if needs[0] else None,
        empty_map(b) if needs[1] and b is not None else None,
        empty_gradient(weight, needs[2]),
        empty_gradient(bias, needs[3]),
    ]


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, rectify: bool, activation: str
    ) -> Any:
        ctx.save_for_backward(a, b, weight, bias)
        ctx.options = (rectify, activation)
        return tuple(depthwise(a, b, weight, bias, rectify, activation))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (
            *gradients(depthwise_backward, ctx.needs_input_grad[:4], grad, *ctx.saved_tensors, *ctx.options),
            None,
            None,
        )


class DepthwiseMerge(torch.autograd.Function):
    """A 1x1 after the depthwise 3x3 of two maps, whose result is recomputed in backward instead of kept."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, mixer: Tensor, mixer_bias: Tensor
    ) -> Tensor:
        ctx.save_for_backward(a, b, weight, bias, mixer)
        middle = depthwise(a, b, weight, bias, False, "none")[0]
        return F.conv2d(middle, mixer, mixer_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b, weight, bias, mixer = ctx.saved_tensors
        needs = ctx.needs_input_grad
        middle = depthwise(a, b, weight, bias, False, "none")[0]
        geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        wanted = [True, needs[4], needs[5]]
        to_middle, *to_mixer = torch.ops.aten.convolution_backward(grad, middle, mixer, [len(mixer)], *geometry, wanted)
        spatial = gradients(depthwise_backward, needs[:4], to_middle, a, b, weight, bias, False, "none")
        return *spatial, *[gradient if need else None for gradient, need in zip(to_mixer, needs[4:])]


differentiate(depthwise, Depthwise)
