"""The forward kernel of the cross-attention."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.frame import (
    LOG2_E,
    Grid,
    attention_kernel,
    find_place,
    gate_views,
    head_views,
    is_present,
    load_rows,
    load_tokens,
    pick,
    row_statistics,
    store_tokens,
    token_pointers,
)


@triton.jit
def _attend(
    query, keys, values, wanted, state, scale, NEGATIVE: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr
):
    """One step of the online softmax. The scale and the running max enter through one multiply-add before exp2."""
    peak, total, weighted = state
    scores = tl.dot(query, tl.trans(load_rows(keys, wanted, WIDTH)), input_precision=PRECISION)
    if wanted is None:
        new_peak = tl.maximum(peak, (tl.min(scores, 1) if NEGATIVE else tl.max(scores, 1)) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
    else:
        scores = tl.where(wanted[None, :], scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    value = load_rows(values, wanted, WIDTH)
    weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision=PRECISION)
    return new_peak, total * decay + tl.sum(weights, 1), weighted


@attention_kernel
def attention_forward(
    q, k, v, residual, gate, out, ungated, log_sums, scale, batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
    NEGATIVE: tl.constexpr,
):  # fmt: skip
    """out = residual + gate * softmax(scale * q k^T) v, and each row's base-2 log-sum-exp.

    A program owns a block of one head's queries and streams the other stream's keys past it. Heads are padded to 16,
    the least that the tensor cores take. At such widths exponentials set the pace, so whole blocks of keys go
    unmasked, and only the last pays for a mask.
    """
    place = find_place(batches, heads, queries_a, queries_b, QUERIES)
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    token, key = place.block * QUERIES + tl.arange(0, QUERIES), tl.arange(0, KEYS)
    query = load_tokens(q, place, token, queries, WIDTH, PADDED)
    key_pointers, key_stride = token_pointers(k, place, key, PADDED)
    value_pointers, value_stride = token_pointers(v, place, key, PADDED)
    scale = tl.cast(scale, tl.float32) * LOG2_E

    zeros = tl.zeros((QUERIES,), tl.float32)
    state = (zeros - float("inf"), zeros, tl.zeros((QUERIES, PADDED), tl.float32))
    whole = keys // KEYS * KEYS
    for first in range(0, whole, KEYS):
        these = (key_pointers + first * key_stride, value_pointers + first * value_stride)
        state = _attend(query, these[0], these[1], None, state, scale, NEGATIVE, WIDTH, PRECISION)
    if whole < keys:
        last = (key_pointers + whole * key_stride, value_pointers + whole * value_stride)
        state = _attend(query, last[0], last[1], whole + key < keys, state, scale, NEGATIVE, WIDTH, PRECISION)

    peak, total, weighted = state
    result = weighted * (1 / total)[:, None]
    if log_sums is not None:
        tl.store(row_statistics(log_sums, place, heads, queries) + token, peak + tl.log2(total), token < queries)
    store_tokens(ungated, place, token, queries, result, WIDTH)
    if gate is not None:
        result *= tl.where(
            is_present(gate, place), load_tokens(gate, place, token, queries, WIDTH, PADDED).to(tl.float32), 1.0
        )
    if residual is not None:
        result += load_tokens(residual, place, token, queries, WIDTH, PADDED).to(tl.float32)
    store_tokens(out, place, token, queries, result, WIDTH)


def forward(outputs: list[Tensor | None], *args: Any) -> None:
    q_a, k_a, v_a, q_b, k_b, v_b, residual_a, residual_b, gate_a, gate_b, scale = args[:11]
    Grid("attention_forward", (q_a, q_b), (k_b, k_a)).launch(
        attention_forward,
        head_views(q_a, q_b),
        head_views(k_b, k_a),
        head_views(v_b, v_a),
        head_views(residual_a, residual_b),
        gate_views((gate_a, gate_b), (q_a, q_b)),
        head_views(*outputs[:2]),
        head_views(*outputs[4:]),
        None if outputs[2] is None else tuple(outputs[2:4]),
        scale,
        NEGATIVE=scale < 0,
    )
