"""Keeps float32 steps of the PyTorch forms out of autocast's reach, in backward too."""

from typing import Any

import torch
from torch import Tensor


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


class _Matmul(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        with without_autocast(a):
            return a @ b

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        a, b = inputs
        ctx.shapes = a.shape, b.shape
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b = ctx.saved_tensors
        with without_autocast(grad):
            to_a = None if b is None else (grad @ b.mT).sum_to_size(ctx.shapes[0])
            to_b = None if a is None else (a.mT @ grad).sum_to_size(ctx.shapes[1])
        return to_a, to_b


def uncast_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in its inputs' dtype. torch.compile traces backward under the caller's autocast, which would halve it."""
    return _Matmul.apply(a, b)
