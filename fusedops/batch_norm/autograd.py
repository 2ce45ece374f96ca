"""The registered ops of batch norm. Backward keeps the input and two numbers a channel.

The statistics are an op of their own, since the compiler can't differentiate one that changes its arguments.
`from_batch` tells `norm_act` that they are x's, so that x's gradient must include their share. Without any, x is taken
as it is. The activation "gate" is sigmoid(z) * residual, and so keeps the residual too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_ARGUMENTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mean, Tensor? variance, "
    "bool from_batch, float eps, str activation"
)
_TENSORS, _COUNT = 6, 9


@kernel_op(
    "Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum, Tensor(c!)? batches=None",
    "fusedops.batch_norm.statistics:measure",
    returns="(Tensor, Tensor)",
)
def batch_statistics(x: Tensor, *_: Any) -> list[Tensor]:
    """Each channel's mean and biased variance."""
    return [x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2)]


@kernel_op(_ARGUMENTS, "fusedops.batch_norm.kernels:forward")
def norm_act(x: Tensor, *_: Any) -> list[Tensor]:
    return [empty_map(x)]


@kernel_op(
    "Tensor[] x, Tensor?[] weight, Tensor?[] bias, Tensor?[] residual, Tensor?[] mean, Tensor?[] variance, "
    "bool[] from_batch, float[] eps, str[] activation",
    "fusedops.batch_norm.kernels:joined_forward",
)
def joined_norm_acts(x: list[Tensor], *_: Any) -> list[Tensor]:
    return [empty_map(x[0], sum(part.shape[1] for part in x))]


@kernel_op(f"Tensor grad, {_ARGUMENTS}, bool[] needs", "fusedops.batch_norm.kernels:backward")
def norm_act_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> list[Tensor | None]:
    needs = others[-1]
    to_x, to_gated = (empty_map(x) if needs[index] else None for index in (0, 3))
    return [to_x, empty_gradient(weight, needs[1]), empty_gradient(bias, needs[2]), to_gated]


class NormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.save_for_backward(*_kept(args))
        ctx.options = args[_TENSORS:]
        return tuple(norm_act(*args))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return tuple(_gradients(grad, ctx.saved_tensors, ctx.options, ctx.needs_input_grad))


class JoinedNormActs(torch.autograd.Function):
    """Takes `norm_act`'s arguments for each part in turn, and concatenates the results along the channels."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        parts = _groups(args, _COUNT)
        ctx.save_for_backward(*[tensor for part in parts for tensor in _kept(part)])
        ctx.options = [part[_TENSORS:] for part in parts]
        ctx.widths = [part[0].shape[1] for part in parts]
        return joined_norm_acts(*[list(column) for column in zip(*parts)])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        kept, needs = _groups(ctx.saved_tensors, _TENSORS), _groups(ctx.needs_input_grad, _COUNT)
        parts = zip(grad.split(ctx.widths, dim=1), kept, ctx.options, needs)
        return tuple(gradient for part in parts for gradient in _gradients(*part))


def _groups(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _kept(args: Sequence[Any]) -> list[Tensor | None]:
    x, weight, bias, residual, mean, variance, _, _, activation = args
    is_copy = weight is None and bias is None and mean is None and activation == "none"
    return [None if is_copy else x, weight, bias, residual if activation == "gate" else None, mean, variance]


def _gradients(grad: Tensor, kept: Sequence[Any], options: Sequence[Any], needs: Sequence[bool]) -> list[Tensor | None]:
    gated = kept[3] is not None
    found: list[Tensor | None] = [grad if needs[0] else None, None, None, None]
    if kept[0] is not None:
        found = gradients(norm_act_backward, [*needs[:3], needs[3] and gated], grad, *kept, *options)
    return [*found[:3], grad if needs[3] and not gated else found[3], *[None] * (_COUNT - 4)]


differentiate(norm_act, NormAct)
