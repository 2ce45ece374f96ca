"""The registered ops behind MAGE's gates."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layers import weight_gradient
from fusedops.runtime.layout import empty_map, in_layout_of, to_tokens
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op


@kernel_op("Tensor a, Tensor b", "fusedops.gate_inputs.mean_max:forward")
def mean_max(a: Tensor, b: Tensor) -> list[Tensor]:
    """The (B, 4C) summary, and the (B, 2C) flat pixel index of each max."""
    batch, channels = a.shape[:2]
    return [a.new_empty((batch, 4 * channels)), a.new_empty((batch, 2 * channels), dtype=torch.int32)]


@kernel_op(
    "Tensor[] grads, Tensor grad_joint, Tensor grad_summary, Tensor peaks, bool[] needs",
    "fusedops.gate_inputs.mean_max:backward",
)
def mean_max_backward(
    grads: list[Tensor], grad_joint: Tensor, grad_summary: Tensor, peaks: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    """For each map, its own gradient plus its half of `grad_joint` plus what the summary sends back."""
    return [empty_map(grad_joint, grads[0].shape[1]) if need else None for need in needs]


class GateInputs(torch.autograd.Function):
    """(a, b, their summary, the bias-free 1x1 of a ‖ b)"""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, weight: Tensor) -> Any:
        summary, peaks = mean_max(a, b)
        ctx.save_for_backward(a, b, weight, peaks)
        from_a, from_b = weight.chunk(2, dim=1)
        hidden = in_layout_of(torch.conv2d(a, from_a[..., None, None]), a)
        to_tokens(hidden).baddbmm_(to_tokens(b), from_b.T.expand(a.shape[0], -1, -1))
        # torch.compile 2.11 drops the gradient of an output that came unchanged from a call like `contiguous`.
        return a.view_as(a), b.view_as(b), summary, hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad_a: Tensor, grad_b: Tensor, grad_summary: Tensor, grad_hidden: Tensor) -> Any:
        a, b, weight, peaks = ctx.saved_tensors
        needs, incoming = ctx.needs_input_grad, to_tokens(grad_hidden)
        totals: list[Tensor | None] = [None, None]
        if any(needs[:2]):
            grad_joint = torch.conv2d(grad_hidden, weight.T.contiguous()[..., None, None])
            totals = gradients(mean_max_backward, needs[:2], [grad_a, grad_b], grad_joint, grad_summary, peaks)
        return *totals, torch.cat([weight_gradient(incoming, to_tokens(x)) for x in (a, b)], 1) if needs[2] else None


_HEAD_INPUTS = "Tensor hidden, Tensor bias, Tensor weight"


@kernel_op(_HEAD_INPUTS, "fusedops.gate_inputs.head:forward")
def pixel_head(hidden: Tensor, *_: Any) -> list[Tensor]:
    """The 1x1 of relu(hidden + bias) down to two channels, in float32."""
    return [hidden.new_empty((hidden.shape[0], 2, *hidden.shape[2:]), dtype=torch.float32)]


@kernel_op(f"Tensor grad, {_HEAD_INPUTS}, bool[] needs", "fusedops.gate_inputs.head:backward")
def pixel_head_backward(
    grad: Tensor, hidden: Tensor, bias: Tensor, weight: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    return [empty_map(hidden) if needs[0] else None, empty_gradient(bias, needs[1]), empty_gradient(weight, needs[2])]


class PixelHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, bias: Tensor, weight: Tensor) -> Any:
        ctx.save_for_backward(hidden, bias, weight)
        return tuple(pixel_head(hidden, bias, weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return tuple(gradients(pixel_head_backward, ctx.needs_input_grad, grad, *ctx.saved_tensors))


differentiate(pixel_head, PixelHead)
