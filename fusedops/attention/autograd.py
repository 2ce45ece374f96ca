"""The registered ops of the cross-attention.

Backward keeps the inputs, each row's log-sum-exp, and the outputs from before gate and residual: the gate's gradient
can't be recovered from the final ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.layers import linear, weight_gradient
from fusedops.runtime.registry import differentiate, empty_gradient, gradients, kernel_op

_GATES = "Tensor? gate_a, Tensor? gate_b"
_INPUTS = (
    "Tensor q_a, Tensor k_a, Tensor v_a, Tensor q_b, Tensor k_b, Tensor v_b, "
    f"Tensor? residual_a, Tensor? residual_b, {_GATES}, float scale"
)


@kernel_op(_INPUTS, "fusedops.attention.forward:forward")
def attention(*args: Any) -> list[Tensor | None]:
    return [*(q.new_empty(q.shape) for q in (args[0], args[3])), None, None, None, None]


@kernel_op(f"{_INPUTS}, bool copy", "fusedops.attention.forward:forward")
def attention_keeping(*args: Any) -> list[Tensor | None]:
    """Pairs of outputs, log-sum-exps and the outputs from before any gate or residual: with neither, only to `copy`."""
    queries, apart = (args[0], args[3]), args[11] or any(tensor is not None for tensor in args[6:10])
    return [
        *(q.new_empty(q.shape) for q in queries),
        *(q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32) for q in queries),
        *(q.new_empty(q.shape) if apart else None for q in queries),
    ]


@kernel_op(
    f"Tensor[] grads, Tensor[] qkv, Tensor[] kept, {_GATES}, float scale, bool[] needs",
    "fusedops.attention.backward:backward",
)
def attention_backward(
    grads: list[Tensor],
    qkv: list[Tensor],
    kept: list[Tensor],
    gate_a: Tensor | None,
    gate_b: Tensor | None,
    scale: float,
    needs: list[bool],
) -> list[Tensor | None]:
    """The gradients of `qkv`, which is six tensors or two whole projections, then of the two gates."""
    return [empty_gradient(tensor, need) for tensor, need in zip([*qkv, gate_a, gate_b], needs)]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.scale = args[10]
        outputs = attention_keeping(*args, True)  # The caller may change its outputs in place.
        ctx.save_for_backward(*args[:6], *_kept(outputs), *args[8:10])
        return outputs[0], outputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        computed = gradients(
            attention_backward, needs[:6] + needs[8:10], grads, saved[:6], saved[6:10], *saved[10:], ctx.scale
        )
        to_residuals = [grad if need else None for grad, need in zip(grads, needs[6:8])]
        return *computed[:6], *to_residuals, *computed[6:], None


class ProjectedAttention(torch.autograd.Function):
    """Takes pairs of (B, N, width) tokens, (3 * width, width) weights and gates; the heads; whether to add the tokens.

    Owning the projections lets backward write the gradients of q, k and v as one tensor, and add the residual's
    inside the product that follows.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        tokens, weights, gates, heads, ctx.residual = args[:2], args[2:4], args[4:6], args[6], args[7]
        a, b = [linear(x, weight).unflatten(2, (3, heads, -1)) for x, weight in zip(tokens, weights)]
        residuals = [x.unflatten(2, (heads, -1)) if ctx.residual else None for x in tokens]
        ctx.scale = int(a.shape[4]) ** -0.5
        outputs = attention_keeping(*a.unbind(2), *b.unbind(2), *residuals, *gates, ctx.scale, False)
        ctx.save_for_backward(*tokens, *weights, a, b, *_kept(outputs), *gates)
        return outputs[0].flatten(2), outputs[1].flatten(2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        by_head = [grad.unflatten(2, saved[4].shape[3:]) for grad in grads]
        wanted = (needs[0] or needs[2], needs[1] or needs[3], needs[4], needs[5])
        computed = gradients(attention_backward, wanted, by_head, saved[4:6], saved[6:10], *saved[10:], ctx.scale)
        to_tokens: list[Tensor | None] = [None, None]
        to_weights: list[Tensor | None] = [None, None]
        for side, packed in enumerate(computed[:2]):
            if packed is None:
                continue
            to_qkv, weights = packed.flatten(2), saved[2 + side].expand(packed.shape[0], -1, -1)
            if needs[side]:
                to_tokens[side] = (
                    torch.baddbmm(grads[side], to_qkv, weights) if ctx.residual else to_qkv @ saved[2 + side]
                )
            if needs[2 + side]:
                to_weights[side] = weight_gradient(to_qkv, saved[side])
        return *to_tokens, *to_weights, *computed[2:], None, None


def _kept(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [*outputs[2:4], *(outputs[4:] or outputs[:2])]


differentiate(attention, Attention)
