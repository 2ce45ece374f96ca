"""The registered ops of the hybrid pooling. Without `weight` they pool only. Backward keeps nothing but the inputs."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import below_autograd, differentiate, empty_gradient, gradients, kernel_op


@kernel_op("Tensor x, Tensor mix, Tensor? base, Tensor? weight, Tensor? bias", "fusedops.hybrid_pool.kernels:forward")
def hybrid_pool(x: Tensor, *_: Any) -> list[Tensor]:
    return [empty_map(x)]


@kernel_op(
    "Tensor grad, Tensor x, Tensor mix, Tensor? weight, Tensor? bias, bool[] needs",
    "fusedops.hybrid_pool.kernels:backward",
)
def hybrid_pool_backward(
    grad: Tensor, x: Tensor, mix: Tensor, weight: Tensor | None, bias: Tensor | None, needs: list[bool]
) -> list[Tensor | None]:
    return [
        empty_map(x) if needs[0] else None,
        empty_gradient(mix, needs[1]),
        empty_map(x) if needs[2] else None,
        empty_gradient(weight, needs[3]),
        empty_gradient(bias, needs[4]),
    ]


class HybridPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mix: Tensor, base: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> Any:
        ctx.save_for_backward(x, mix, weight, bias)
        return below_autograd(hybrid_pool, x, mix, base, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return tuple(gradients(hybrid_pool_backward, ctx.needs_input_grad, grad, *ctx.saved_tensors))


differentiate(hybrid_pool, HybridPool)
