"""EFEM's last step (CMEE-Det, Eqs. 5 and 6): the sigmoid, multiply and add."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layout import empty_map, in_layout_of
from fusedops.runtime.registry import below_autograd, differentiate, gradients, kernel_op


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    """x + x * sigmoid(logits), for two (B, C, H, W) maps."""
    x = arguments.activation("x", x)
    logits = arguments.partner("logits", logits, x, x.shape)
    if runs_kernels("sigmoid_gate", x):
        return self_gate(x, logits)[0]
    return in_layout_of(x + x * logits.sigmoid(), x)


@kernel_op("Tensor x, Tensor logits", "fusedops.sigmoid_gate.kernels:forward")
def self_gate(x: Tensor, logits: Tensor) -> list[Tensor]:
    return [empty_map(x)]


@kernel_op("Tensor grad, Tensor x, Tensor logits, bool[] needs", "fusedops.sigmoid_gate.kernels:backward")
def self_gate_backward(grad: Tensor, x: Tensor, logits: Tensor, needs: list[bool]) -> list[Tensor | None]:
    return [empty_map(x) if needs[0] else None, empty_map(logits) if needs[1] else None]


class SelfGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor) -> Any:
        ctx.save_for_backward(x, logits)
        return below_autograd(self_gate, x, logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return tuple(gradients(self_gate_backward, ctx.needs_input_grad, grad, *ctx.saved_tensors))


differentiate(self_gate, SelfGate)
