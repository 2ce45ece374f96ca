"""The registered ops of the hybrid pooling. Without `weight` they pool only; `rectify` applies a ReLU to x."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layout import empty_map, memory_format
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_INPUTS = "Tensor x, Tensor mix, Tensor? base, Tensor? weight, Tensor? bias, bool rectify"


@kernel_op(_INPUTS, "fusedops.hybrid_pool.forward:forward")
def hybrid_pool(x: Tensor, *_: Any) -> list[Tensor | None]:
    return [empty_map(x), None]


@kernel_op(_INPUTS, "fusedops.hybrid_pool.forward:forward")
def hybrid_pool_keeping(x: Tensor, *_: Any) -> list[Tensor]:
    """Also a byte a pixel that says where each max came from."""
    return [empty_map(x), torch.empty(x.shape, dtype=torch.uint8, device=x.device, memory_format=memory_format(x))]


@kernel_op(
    "Tensor grad, Tensor x, Tensor? winners, Tensor mix, Tensor? weight, Tensor? bias, bool rectify, bool[] needs",
    "fusedops.hybrid_pool.backward:backward",
)
def hybrid_pool_backward(
    grad: Tensor,
    x: Tensor,
    winners: Tensor | None,
    mix: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rectify: bool,
    needs: list[bool],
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
        ctx: Any, x: Tensor, mix: Tensor, base: Tensor | None, weight: Tensor | None, bias: Tensor | None, rectify: bool
    ) -> Any:
        out, *winners = (hybrid_pool_keeping if ctx.needs_input_grad[0] else hybrid_pool)(
            x, mix, base, weight, bias, rectify
        )
        ctx.save_for_backward(x, winners[0] if winners else None, mix, weight, bias)
        ctx.rectify = rectify
        return (out,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *gradients(hybrid_pool_backward, ctx.needs_input_grad[:5], grad, *ctx.saved_tensors, ctx.rectify), None


differentiate(hybrid_pool, HybridPool)
