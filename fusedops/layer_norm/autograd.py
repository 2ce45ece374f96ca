"""The registered ops of residual plus LayerNorm. Backward keeps nothing but the inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.layers import weight_gradient
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_INPUTS = "Tensor x, Tensor residual, Tensor weight, Tensor bias, float eps"


@kernel_op(_INPUTS, "fusedops.layer_norm.kernels:forward")
def residual_norm(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape)]


@kernel_op("Tensor[] a, Tensor[] b, float eps_a, float eps_b", "fusedops.layer_norm.kernels:joined_forward")
def joined_residual_norms(a: list[Tensor], *_: Any) -> list[Tensor]:
    """Two streams, each (x, residual, weight, bias), written side by side."""
    batch, tokens, channels = a[0].shape
    return [a[0].new_empty((batch, tokens, 2 * channels))]


@kernel_op(f"Tensor grad, {_INPUTS}, bool[] needs", "fusedops.layer_norm.kernels:backward")
def residual_norm_backward(
    grad: Tensor, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float, needs: list[bool]
) -> list[Tensor | None]:
    """The gradients of the sum, the weight, the bias, and a bias added to the sum."""
    return [empty_gradient(tensor, need) for tensor, need in zip((x, weight, bias, bias), needs)]


class ResidualNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        ctx.save_for_backward(x, residual, weight, bias)
        ctx.eps = eps
        return tuple(residual_norm(x, residual, weight, bias, eps))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, residual, weight, bias, _ = ctx.needs_input_grad
        needs = (x or residual, weight, bias, False)
        to_sum, to_weight, to_bias, _ = gradients(residual_norm_backward, needs, grad, *ctx.saved_tensors, ctx.eps)
        return to_sum if x else None, to_sum if residual else None, to_weight, to_bias, None


class JoinedUpdates(torch.autograd.Function):
    """Takes (x, hidden, linear's weight and bias, norm's weight and bias) for each stream, then each stream's eps.

    The linear layer's wide output is recomputed in backward from its narrow input, instead of kept.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:12])
        ctx.eps = args[12:]
        return joined_residual_norms(_norm_inputs(*args[:6]), _norm_inputs(*args[6:12]), *args[12:])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, grads = ctx.saved_tensors, []
        for index, part in enumerate(grad.chunk(2, dim=2)):
            stream, needs = saved[6 * index : 6 * index + 6], ctx.needs_input_grad[6 * index : 6 * index + 6]
            wanted = (any(needs[:3]), needs[4], needs[5], needs[3])
            to_sum, *to_norm, to_bias = gradients(
                residual_norm_backward, wanted, part, *_norm_inputs(*stream), ctx.eps[index]
            )
            to_hidden = to_sum @ stream[2] if needs[1] and to_sum is not None else None
            to_weight = weight_gradient(to_sum, stream[1]) if needs[2] and to_sum is not None else None
            grads += [to_sum if needs[0] else None, to_hidden, to_weight, to_bias, *to_norm]
        return *grads, None, None


def _norm_inputs(x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, *affine: Tensor) -> list[Tensor]:
    return [x, F.linear(hidden, weight, bias), *affine]


differentiate(residual_norm, ResidualNorm)
