"""Bidirectional cross-attention with gated residuals (CMEE-Det's Eq. 15, and BiTE)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.attention import torch_form
from fusedops.attention.autograd import attention
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels

MAX_HEAD_WIDTH = 128


def bidirectional_cross_attention(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    *,
    residuals: Sequence[Tensor | None] | None = None,
    gates: Sequence[Tensor | float | None] | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """out_a = residuals[0] + gates[0] * softmax(scale * q_a k_b^T) v_b, and the mirror image for b.

    Args:
        a, b: (q, k, v), each (B, N, heads, d) with d up to 128. N may differ between the streams, and between a
            stream's queries and its keys and values.
        residuals: for each stream, a tensor shaped like its q.
        gates: for each stream, anything that broadcasts to the shape of its q.
        scale: d ** -0.5 by default.
    """
    a = _checked_stream("a", a, None)
    b = _checked_stream("b", b, a[0])
    queries = (a[0], b[0])
    residuals = arguments.items("residuals", (None, None) if residuals is None else residuals, 2, "of two tensors")
    gates = arguments.items("gates", (None, None) if gates is None else gates, 2, "of two tensors or numbers")
    added = [
        None if residual is None else arguments.partner(f"residuals[{index}]", residual, q, q.shape)
        for index, (residual, q) in enumerate(zip(residuals, queries))
    ]
    factors = [_checked_gate(f"gates[{index}]", gate, q) for index, (gate, q) in enumerate(zip(gates, queries))]
    scale = int(a[0].shape[3]) ** -0.5 if scale is None else arguments.number("scale", scale)

    if runs_kernels("bidirectional_cross_attention", a[0]):
        out_a, out_b = attention(*a, *b, *added, *factors, scale)
        return out_a, out_b
    return (
        torch_form.gated_attention(a[0], b[1], b[2], added[0], factors[0], scale),
        torch_form.gated_attention(b[0], a[1], a[2], added[1], factors[1], scale),
    )


def _checked_stream(name: str, stream: Any, lead: Tensor | None) -> list[Tensor]:
    q, k, v = arguments.items(name, stream, 3, "(q, k, v)")
    q = arguments.activation(f"q of {name}", q, "B, N, heads, d")
    k = arguments.activation(f"k of {name}", k, "B, N, heads, d")
    lead = q if lead is None else lead
    batch, _, heads, width = lead.shape
    if int(width) > MAX_HEAD_WIDTH:
        raise ValueError(f"q of {name} must have a head width d of 1 to {MAX_HEAD_WIDTH}, got {width}")
    return [
        arguments.partner(f"q of {name}", q, lead, (batch, q.shape[1], heads, width)),
        arguments.partner(f"k of {name}", k, lead, (batch, k.shape[1], heads, width)),
        arguments.partner(f"v of {name}", v, lead, k.shape),
    ]


def _checked_gate(name: str, gate: Any, q: Tensor) -> Tensor | None:
    if gate is None:
        return None
    if not isinstance(gate, Tensor):
        return q.new_full((), arguments.number(name, gate), dtype=torch.promote_types(q.dtype, torch.float32))
    if not torch.jit.is_tracing() and (
        gate.dim() > 4 or any(size != 1 and size != full for size, full in zip(gate.shape[::-1], q.shape[::-1]))
    ):
        raise ValueError(f"{name} must have a shape that broadcasts to {tuple(q.shape)}, got {tuple(gate.shape)}")
    return arguments.parameter(name, gate, q)
