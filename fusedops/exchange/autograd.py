"""The registered ops of the gated exchange. Backward keeps nothing but the inputs."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_INPUTS = "Tensor a, Tensor b, Tensor channel_gates, Tensor spatial_gates, bool mean"


@kernel_op(_INPUTS, "fusedops.exchange.kernels:forward")
def exchange(a: Tensor, b: Tensor, *_: Any) -> list[Tensor]:
    return [empty_map(a), empty_map(b)]


@kernel_op(f"Tensor[] grads, {_INPUTS}, bool[] needs", "fusedops.exchange.kernels:backward")
def exchange_backward(
    grads: list[Tensor],
    a: Tensor,
    b: Tensor,
    channel_gates: Tensor,
    spatial_gates: Tensor,
    mean: bool,
    needs: list[bool],
) -> list[Tensor | None]:
    return [
        empty_map(a) if needs[0] else None,
        empty_map(b) if needs[1] else None,
        empty_gradient(channel_gates, needs[2]),
        empty_gradient(spatial_gates, needs[3]),
    ]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, channel_gates: Tensor, spatial_gates: Tensor, mean: bool) -> Any:
        ctx.save_for_backward(a, b, channel_gates, spatial_gates)
        ctx.mean = mean
        return tuple(exchange(a, b, channel_gates, spatial_gates, mean))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *gradients(exchange_backward, ctx.needs_input_grad[:4], grads, *ctx.saved_tensors, ctx.mean), None


differentiate(exchange, Exchange)
