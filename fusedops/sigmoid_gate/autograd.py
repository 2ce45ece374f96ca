"""The registered ops of x + x * sigmoid(logits). Backward keeps nothing but the inputs."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layout import empty_map
from fusedops.runtime.registry import differentiate, gradients, kernel_op


@kernel_op("Tensor x, Tensor logits", "fusedops.sigmoid_gate.kernels:forward")
def self_gate(x: Tensor, logits: Tensor) -> list[Tensor]:
    return [empty_map(x)]


@kernel_op("Tensor grad, Tensor x, Tensor logits, bool[] needs", "fusedops.sigmoid_gate.kernels:backward")
def self_gate_backward(grad: Tensor, x: Tensor, logits: Tensor, needs: list[bool]) -> list[Tensor | None]:
    return [empty_map(x) if needs[0] else None, empty_map(logits) if needs[1] else None]


@kernel_op("Tensor[] grads, float sign, bool[] needs", "fusedops.sigmoid_gate.kernels:add")
def add_gradients(grads: list[Tensor], sign: float, needs: list[bool]) -> list[Tensor]:
    return [empty_map(grads[0])]


class SelfGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor) -> Any:
        ctx.save_for_backward(x, logits)
        return tuple(self_gate(x, logits))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return tuple(gradients(self_gate_backward, ctx.needs_input_grad, grad, *ctx.saved_tensors))


class ThreeUses(torch.autograd.Function):
    """The second use's gradient is multiplied by `sign`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sign: float) -> Any:
        ctx.sign = sign
        return x.view_as(x), x.view_as(x), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor, third: Tensor) -> Any:
        return gradients(add_gradients, [True], [first, second, third], ctx.sign)[0], None


class Difference(torch.autograd.Function):
    """a - b, where b is the second of `ThreeUses` with the sign -1, which negates its gradient."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        return a - b

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad


differentiate(self_gate, SelfGate)
