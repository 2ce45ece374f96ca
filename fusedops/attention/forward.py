"""The forward kernel of the cross-attention."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention import bounded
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
    sweep,
)
from fusedops.attention.survey import is_bounded, take_survey


@triton.jit
def _attend(state, own, block, wanted, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    """One step of the online softmax. The scale and the running max enter through one multiply-add before exp2."""
    peak, total, weighted = state
    query, scale = own
    scores = tl.dot(query, tl.trans(load_rows(block[0], wanted, WIDTH)), input_precision=PRECISION)
    if wanted is None:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
    else:
        scores = tl.where(wanted[None, :], scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    value = load_rows(block[1], wanted, WIDTH)
    weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision=PRECISION)
    return new_peak, total * decay + tl.sum(weights, 1), weighted


@attention_kernel
def attention_forward(
    q, k, v, survey, residual, gate, out, ungated, log_sums, scale,
    batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """out = residual + gate * softmax(scale * q k^T) v, and each row's base-2 log-sum-exp, for scale >= 0.

    A program owns a block of one head's queries and streams the other stream's keys past it. Heads are padded to 16,
    the least that the tensor cores take.
    """
    place = find_place(batches, heads, queries_a, queries_b, QUERIES)
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    token = place.block * QUERIES + tl.arange(0, QUERIES)
    scale = tl.cast(scale, tl.float32) * LOG2_E
    if survey is not None and is_bounded(survey, place, heads):
        log_sum, total, weighted = bounded.attend(survey, place, token, queries, keys, scale, KEYS, WIDTH, PADDED)
    else:
        zeros = tl.zeros((QUERIES,), tl.float32)
        start = (zeros - float("inf"), zeros, tl.zeros((QUERIES, PADDED), tl.float32))
        own = (load_tokens(q, place, token, queries, WIDTH, PADDED), scale)
        peak, total, weighted = sweep(_attend, start, own, (k, v), place, keys, KEYS, WIDTH, PADDED, PRECISION)
        log_sum = peak + tl.log2(total)

    result = weighted * (1 / total)[:, None]
    if log_sums is not None:
        tl.store(row_statistics(log_sums, place, heads, queries) + token, log_sum, token < queries)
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
    if scale < 0:  # The largest product must be the largest score.
        q_a, q_b, scale = -q_a, -q_b, -scale
    queries, keys, values = (q_a, q_b), (k_b, k_a), (v_b, v_a)
    survey = take_survey(queries, keys, values, scale)
    Grid("attention_forward", queries, keys).launch(
        attention_forward,
        head_views(*queries),
        head_views(*keys),
        head_views(*values),
        survey,
        head_views(residual_a, residual_b),
        gate_views((gate_a, gate_b), queries),
        head_views(*outputs[:2]),
        head_views(*outputs[4:]),
        None if outputs[2] is None else tuple(outputs[2:4]),
        scale,
    )
