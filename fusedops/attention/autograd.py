"""The registered ops of the cross-attention.

Backward keeps the inputs, each row's log-sum-exp, and the outputs from before gate and residual: the gate's gradient
can't be recovered from the final ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.registry import below_autograd, differentiate, empty_gradient, gradients, kernel_op

_STREAMS = "Tensor q_a, Tensor k_a, Tensor v_a, Tensor q_b, Tensor k_b, Tensor v_b"
_GATES = "Tensor? gate_a, Tensor? gate_b"


def needs_backward(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


@kernel_op(
    f"{_STREAMS}, Tensor? residual_a, Tensor? residual_b, {_GATES}, float scale, bool keep",
    "fusedops.attention.forward:forward",
)
def attention(*args: Any) -> list[Tensor | None]:
    """Pairs of outputs, log-sum-exps and ungated outputs: the last two only to `keep`, and if they differ."""
    queries, epilogue, keep = (args[0], args[3]), args[6:10], args[11]
    keep_ungated = keep and any(tensor is not None for tensor in epilogue)
    return [
        *(q.new_empty(q.shape) for q in queries),
        *(q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32) if keep else None for q in queries),
        *(q.new_empty(q.shape) if keep_ungated else None for q in queries),
    ]


@kernel_op(
    f"Tensor[] grads, Tensor[] qkv, Tensor[] kept, {_GATES}, float scale, bool packed, bool[] needs",
    "fusedops.attention.backward:backward",
)
def attention_backward(
    grads: list[Tensor],
    qkv: list[Tensor],
    kept: list[Tensor],
    gate_a: Tensor | None,
    gate_b: Tensor | None,
    scale: float,
    packed: bool,
    needs: list[bool],
) -> list[Tensor | None]:
    """The gradients of the six q, k and v (or, if `packed`, of the two projections), then of the two gates."""
    return [empty_gradient(tensor, need) for tensor, need in zip([*qkv, gate_a, gate_b], needs)]


def _save(ctx: Any, qkv: Sequence[Tensor], gates: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*gates, *outputs[2:4], *(outputs[4:] or outputs[:2]), *qkv)


def _backward(ctx: Any, grads: Sequence[Tensor], packed: bool) -> list[Tensor | None]:
    """Gradients in the order of the inputs: q, k and v, then residuals, then gates."""
    gate_a, gate_b, *saved = ctx.saved_tensors
    kept, qkv = saved[:4], saved[4:]
    count, needs = len(qkv), ctx.needs_input_grad
    wanted = [*needs[:count], *needs[count + 2 : count + 4]]
    computed = gradients(attention_backward, wanted, list(grads), qkv, kept, gate_a, gate_b, ctx.scale, packed)
    to_residuals = [grad if need else None for grad, need in zip(grads, needs[count : count + 2])]
    return [*computed[:count], *to_residuals, *computed[count:]]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *tensors, ctx.scale, keep = args
        # A graph traced without gradients may be run with them.
        outputs = below_autograd(attention, *tensors, ctx.scale, keep or any(ctx.needs_input_grad))
        _save(ctx, tensors[:6], tensors[8:], outputs)
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.set_materialize_grads(False)
        return outputs if keep else outputs[:2]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ungated = ctx.saved_tensors[4:6]
        filled = [out.new_zeros(()).expand_as(out) if grad is None else grad for grad, out in zip(grads, ungated)]
        return *_backward(ctx, filled, packed=False), None, None


class PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        residual_a: Tensor | None,
        residual_b: Tensor | None,
        gate_a: Tensor | None,
        gate_b: Tensor | None,
        keep: bool,
    ) -> Any:
        ctx.scale = int(a.shape[4]) ** -0.5
        outputs = attention(*a.unbind(2), *b.unbind(2), residual_a, residual_b, gate_a, gate_b, ctx.scale, keep)
        _save(ctx, (a, b), (gate_a, gate_b), outputs)
        return outputs[0], outputs[1]

    @staticmethod
    def backward(ctx: Any, grad_a: Tensor, grad_b: Tensor) -> Any:
        return *_backward(ctx, (grad_a, grad_b), packed=True), None


differentiate(attention, Attention)
