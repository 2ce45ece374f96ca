"""The registered ops of residual plus LayerNorm. Backward keeps nothing but the inputs."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.registry import empty_gradient, gradients, kernel_op


@kernel_op("Tensor[] streams, float[] eps", "fusedops.layer_norm.kernels:forward")
def add_layer_norm(streams: list[Tensor], eps: list[float]) -> list[Tensor]:
    """`streams` holds x, residual, weight and bias for each."""
    batch, tokens, channels = streams[0].shape
    return [streams[0].new_empty((batch, tokens, len(eps) * channels))]


@kernel_op("Tensor grad, Tensor[] stream, float eps, bool[] needs", "fusedops.layer_norm.kernels:backward")
def add_layer_norm_backward(grad: Tensor, stream: list[Tensor], eps: float, needs: list[bool]) -> list[Tensor | None]:
    """One stream's gradients: of its sum, weight and bias."""
    return [empty_gradient(tensor, need) for tensor, need in zip(stream[1:], needs)]


class AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: list[float], *streams: Any) -> Tensor:
        present = list(streams[: 4 * len(eps)])
        ctx.save_for_backward(*present)
        ctx.eps = eps
        return add_layer_norm(present, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, grads = ctx.saved_tensors, []
        for index, (part, eps) in enumerate(zip(grad.chunk(len(ctx.eps), dim=2), ctx.eps)):
            x, residual, weight, bias = ctx.needs_input_grad[1 + 4 * index : 5 + 4 * index]
            stream = list(saved[4 * index : 4 * index + 4])
            to_sum, *to_affine = gradients(add_layer_norm_backward, (x or residual, weight, bias), part, stream, eps)
            grads += [to_sum if x else None, to_sum if residual else None, *to_affine]
        return None, *grads, *[None] * (8 - len(grads))
