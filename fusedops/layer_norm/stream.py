"""A pre-norm transformer's step between two branches: add the one's update to the stream, and normalise for the next.

Forward is four passes where PyTorch makes seven, and backward five for eight. Autocast's casts go too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.layer_norm import runs_norm_kernels
from fusedops.runtime import arguments
from fusedops.runtime.layers import is_stock
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_NORM = "Tensor weight, Tensor bias, Tensor? factors, float eps"


def stands_in_for(norm: Any, x: Tensor) -> bool:
    stock = is_stock(nn.LayerNorm, norm) and norm.bias is not None and tuple(norm.normalized_shape) == x.shape[2:]
    return stock and runs_norm_kernels(x)


def add_then_norm(
    norm: Any, x: Tensor, update: Tensor | None = None, factors: Tensor | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """(sum, norm(sum)), where sum = x + update * factors, for (B, N, C) tokens and a factor for each sample.

    The sum has x's dtype. The normalised tokens have `dtype`, or else the one that autocast would give their reader.
    """
    dtype = dtype or arguments.autocast_dtype(x)
    if not stands_in_for(norm, x):
        if update is not None:
            x = (x + (update if factors is None else update * factors[:, None, None])).to(x.dtype)
        return x, norm(x).to(dtype)
    if update is not None and (update.shape != x.shape or (factors is not None and factors.shape != x.shape[:1])):
        raise ValueError(f"update must have x's shape {tuple(x.shape)}, and factors an entry for each sample")
    normed, *total = stream_norm(x, update, norm.weight, norm.bias, factors, norm.eps, dtype)
    return total[0] if total else x, normed


@kernel_op(f"Tensor x, Tensor? update, {_NORM}, ScalarType dtype", "fusedops.layer_norm.kernels:stream_forward")
def stream_norm(x: Tensor, update: Tensor | None, *others: Any) -> list[Tensor | None]:
    return [x.new_empty(x.shape, dtype=others[-1]), None if update is None else x.new_empty(x.shape)]


@kernel_op(
    f"Tensor grad, Tensor? onward, Tensor total, {_NORM}, ScalarType update_dtype, bool[] needs",
    "fusedops.layer_norm.kernels:stream_backward",
)
def stream_norm_backward(
    grad: Tensor, onward: Tensor | None, total: Tensor, weight: Tensor, bias: Tensor, *others: Any
) -> list[Tensor | None]:
    update_dtype, needs = others[-2:]
    to_update = total.new_empty(total.shape, dtype=update_dtype) if needs[1] else None
    return [
        empty_gradient(total, needs[0]),
        to_update,
        empty_gradient(weight, needs[2]),
        empty_gradient(bias, needs[3]),
    ]


class StreamNorm(torch.autograd.Function):
    """Keeps only the sum."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        factors: Tensor | None,
        eps: float,
        dtype: torch.dtype,
    ) -> Any:
        outputs = stream_norm(x, update, weight, bias, factors, eps, dtype)
        ctx.save_for_backward(x if update is None else outputs[1], weight, bias, factors)
        ctx.options = (eps, x.dtype if update is None else update.dtype)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, onward: Tensor | None = None) -> Any:
        total, *_, factors = saved = ctx.saved_tensors
        needs = ctx.needs_input_grad
        grad = total.new_zeros(()).expand_as(total) if grad is None else grad
        alike = needs[0] and needs[1] and factors is None and ctx.options[1] == total.dtype
        wanted = (needs[0], needs[1] and not alike, *needs[2:4])
        to_x, to_update, *to_norm = gradients(stream_norm_backward, wanted, grad, onward, *saved, *ctx.options)
        return to_x, to_x if alike else to_update, *to_norm, None, None, None


differentiate(stream_norm, StreamNorm)
