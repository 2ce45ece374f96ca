"""The registered ops of the joint mean and max, and the Function that pairs them with a 1x1 of both maps."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layout import is_channels_last
from fusedops.runtime.registry import gradients, kernel_op


@kernel_op("Tensor a, Tensor b", "fusedops.gate_inputs.kernels:forward")
def mean_max(a: Tensor, b: Tensor) -> list[Tensor]:
    """The (B, 4C) summary, and the (B, 2C) flat pixel index of each max."""
    batch, channels = a.shape[:2]
    return [a.new_empty((batch, 4 * channels)), a.new_empty((batch, 2 * channels), dtype=torch.int32)]


@kernel_op(
    "Tensor[] grads, Tensor grad_summary, Tensor peaks, bool channels_last, bool[] needs",
    "fusedops.gate_inputs.kernels:backward",
)
def mean_max_backward(
    grads: list[Tensor], grad_summary: Tensor, peaks: Tensor, channels_last: bool, needs: list[bool]
) -> list[Tensor | None]:
    """`grads` plus what the summary sends back to each map."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return [torch.empty_like(grad, memory_format=layout) if need else None for grad, need in zip(grads, needs)]


def _matrices(x: Tensor, channels_last: bool) -> Tensor:
    """A map as (1, C, B * H * W) or (B, C, H * W): a view, if it is dense in that layout."""
    return x.permute(0, 2, 3, 1).flatten(0, 2).T[None] if channels_last else x.flatten(2)


def _add_product(out: Tensor, weight: Tensor, x: Tensor, channels_last: bool) -> None:
    """out += the 1x1 convolution of x by `weight`."""
    target, source = _matrices(out, channels_last), _matrices(x, channels_last)
    if channels_last:
        target[0].T.addmm_(source[0].T, weight.T)
    else:
        target.baddbmm_(weight.expand(len(source), -1, -1), source)


class GateInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Any:
        summary, peaks = mean_max(a, b)
        ctx.channels_last = is_channels_last(a)
        ctx.save_for_backward(a, b, weight, peaks)
        from_a, from_b = weight.chunk(2, dim=1)
        hidden = torch.conv2d(a, from_a[..., None, None], bias)
        hidden = hidden.contiguous(memory_format=torch.channels_last if ctx.channels_last else torch.contiguous_format)
        _add_product(hidden, from_b, b, ctx.channels_last)
        return a.view_as(a), b.view_as(b), summary, hidden

    @staticmethod
    def backward(ctx: Any, grad_a: Tensor, grad_b: Tensor, grad_summary: Tensor, grad_hidden: Tensor) -> Any:
        a, b, weight, peaks = ctx.saved_tensors
        needs, channels_last = ctx.needs_input_grad, ctx.channels_last
        totals = gradients(mean_max_backward, needs[:2], [grad_a, grad_b], grad_summary, peaks, channels_last)
        for total, half in zip(totals, weight.chunk(2, dim=1)):
            if total is not None:
                _add_product(total, half.T, grad_hidden, channels_last)
        grad_weight = None
        if needs[2]:
            by_pixel = _matrices(grad_hidden, channels_last)
            grad_weight = torch.cat([(by_pixel @ _matrices(x, channels_last).mT).sum(0) for x in (a, b)], dim=1)
        return *totals, grad_weight, grad_hidden.sum((0, 2, 3)) if needs[3] else None
