"""The backward kernels of the cross-attention.

One kernel owns queries and one owns keys, and each recomputes the softmax. That costs one more exponential a score
than adding into the queries' gradient with atomics would, and makes the result repeat bitwise. Given a survey, they
leave the bounded heads to two more in `bounded.py`, which need other tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention import bounded, splitting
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
from fusedops.attention.survey import by_head, is_bounded, take_survey
from fusedops.frames.reduce import sum_into


@triton.jit
def _add_query_gradient(total, own, block, wanted, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    query, incoming, log_sum, delta, scale = own
    key = load_rows(block[0], wanted, WIDTH)
    exponents = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale - log_sum[:, None]
    if wanted is not None:
        exponents = tl.where(wanted[None, :], exponents, -float("inf"))
    to_weights = tl.dot(incoming, tl.trans(load_rows(block[1], wanted, WIDTH)), input_precision=PRECISION)
    to_scores = tl.exp2(exponents) * (to_weights - delta[:, None])
    return tl.dot(to_scores.to(key.dtype), key, total, input_precision=PRECISION)


@attention_kernel
def attention_backward_queries(
    grad, q, k, v, survey, gate, ungated, log_sums, grad_q, passed_on, gate_sums, deltas, scale,
    batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
    GATE_PER_TOKEN: tl.constexpr,
):  # fmt: skip
    """The gradient of a block of queries. It first undoes the epilogue, for the gate and for the other kernels.

    delta = rowsum(gate * grad * ungated) is the softmax's correction term.
    """
    place = find_place(batches, heads, queries_a, queries_b, QUERIES)
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    token = place.block * QUERIES + tl.arange(0, QUERIES)
    incoming = load_tokens(grad, place, token, queries, WIDTH, PADDED)
    attended = load_tokens(ungated, place, token, queries, WIDTH, PADDED).to(tl.float32)
    if gate_sums is not None:
        to_gate = incoming.to(tl.float32) * attended
        if GATE_PER_TOKEN:
            store_tokens(gate_sums, place, token, queries, to_gate, WIDTH)
        else:
            store_tokens(gate_sums, place, place.block + tl.arange(0, 1), queries, tl.sum(to_gate, 0)[None, :], WIDTH)
    gated = incoming.to(tl.float32)
    if gate is not None:
        gated *= tl.where(
            is_present(gate, place), load_tokens(gate, place, token, queries, WIDTH, PADDED).to(tl.float32), 1.0
        )
        incoming = gated.to(incoming.dtype)
    log_sum = tl.load(row_statistics(log_sums, place, heads, queries) + token, token < queries, 0.0)
    delta_pointers = row_statistics(deltas, place, heads, queries) + token
    if survey is not None and is_bounded(survey, place, heads):
        bounded.pass_on(passed_on, delta_pointers, place, token, queries, gated, attended, log_sum, WIDTH)
        return
    store_tokens(passed_on, place, token, queries, incoming, WIDTH)
    delta = tl.sum(incoming.to(tl.float32) * attended, 1)
    tl.store(delta_pointers, delta, token < queries)

    if grad_q is not None:
        if gate is not None and passed_on is not None:
            # Read back, or Triton gates it again in the product's layout, where each warp may hold the whole tile.
            tl.debug_barrier()
            incoming = load_tokens(passed_on, place, token, queries, WIDTH, PADDED)
        keys = tl.where(is_present(grad_q, place), keys, 0)
        scale = tl.cast(scale, tl.float32)
        own = (load_tokens(q, place, token, queries, WIDTH, PADDED), incoming, log_sum, delta, scale * LOG2_E)
        total = sweep(
            _add_query_gradient, tl.zeros((QUERIES, PADDED), tl.float32), own, (k, v), place, keys,
            KEYS, WIDTH, PADDED, PRECISION, PRECISION != "tf32x3",
        )  # fmt: skip
        store_tokens(grad_q, place, token, queries, total * scale, WIDTH)


@triton.jit
def _add_key_gradients(totals, own, block, wanted, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    """The scores are computed transposed, keys by queries, so that no product's result is itself transposed."""
    key, value, log_sums, deltas, scale = own
    query, incoming = load_rows(block[0], wanted, WIDTH), load_rows(block[1], wanted, WIDTH)
    if wanted is None:
        log_sum, delta = tl.load(log_sums + block[2]), tl.load(deltas + block[2])
    else:
        log_sum, delta = tl.load(log_sums + block[2], wanted, float("inf")), tl.load(deltas + block[2], wanted, 0.0)
    weights = tl.exp2(tl.dot(key, tl.trans(query), input_precision=PRECISION) * scale - log_sum[None, :])
    to_values = tl.dot(weights.to(value.dtype), incoming, totals[1], input_precision=PRECISION)
    to_scores = weights * (tl.dot(value, tl.trans(incoming), input_precision=PRECISION) - delta[None, :])
    return tl.dot(to_scores.to(key.dtype), query, totals[0], input_precision=PRECISION), to_values


@attention_kernel
def attention_backward_keys(
    grad, q, k, v, survey, log_sums, deltas, grad_k, grad_v, scale, parts,
    batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradients of a block of keys and values, with the other stream's queries streamed past them.

    With `parts`, so many programs share those queries, and each stores its sums as if for a further batch.
    """
    if parts is None:
        place = find_place(batches, heads, keys_a, keys_b, KEYS)
    else:
        place, part = splitting.find_part(batches, heads, keys_a, keys_b, parts, KEYS)
    if survey is not None and is_bounded(survey, place, heads):
        return
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    token, row = place.block * KEYS + tl.arange(0, KEYS), tl.arange(0, QUERIES)
    share = queries
    if parts is not None:
        first, share = splitting.share_of(queries, part, parts, QUERIES)
        row += first
        q, grad = splitting.from_token(q, first), splitting.from_token(grad, first)
    scale = tl.cast(scale, tl.float32)
    own = (
        load_tokens(k, place, token, keys, WIDTH, PADDED),
        load_tokens(v, place, token, keys, WIDTH, PADDED),
        row_statistics(log_sums, place, heads, queries) + row,
        row_statistics(deltas, place, heads, queries) + row,
        scale * LOG2_E,
    )
    zeros = tl.zeros((KEYS, PADDED), tl.float32)
    to_keys, to_values = sweep(
        _add_key_gradients, (zeros, zeros), own, (q, grad), place, share,
        QUERIES, WIDTH, PADDED, PRECISION, PRECISION != "tf32x3",
    )  # fmt: skip
    if parts is not None:
        place = splitting.stacked(place, part, batches)
    store_tokens(grad_k, place, token, keys, to_keys * scale, WIDTH)
    store_tokens(grad_v, place, token, keys, to_values, WIDTH)


def backward(
    outputs: list[Tensor | None],
    grads: list[Tensor],
    qkv: list[Tensor],
    kept: list[Tensor],
    gate_a: Tensor | None,
    gate_b: Tensor | None,
    scale: float,
    needs: list[bool],
) -> None:
    qkv_grads, gate_grads = outputs[:-2], outputs[-2:]
    if not any(needs):
        return
    if len(qkv) == 2:
        qkv = [part for projection in qkv for part in projection.unbind(2)]
        qkv_grads = [None if grad is None else grad[:, :, part] for grad in qkv_grads for part in range(3)]
    # In the order of the directions: a's queries meet b's keys and values.
    queries, keys, values = qkv[0::3], qkv[4::-3], qkv[5::-3]
    kv_grads = [*qkv_grads[4::-3], *qkv_grads[5::-3]]
    grad_q, grad_k, grad_v = (head_views(*pair) for pair in (qkv_grads[0::3], kv_grads[:2], kv_grads[2:]))
    survey = take_survey(queries, keys, values, scale)
    surveyed = survey is not None
    inputs = (head_views(*queries), head_views(*keys), head_views(*values), survey)
    log_sums, deltas = tuple(kept[:2]), tuple(torch.empty_like(log_sum) for log_sum in kept[:2])
    gate, incoming = gate_views((gate_a, gate_b), queries), head_views(*grads)
    needs_keys = grad_k is not None or grad_v is not None
    passes_on = surveyed or (gate is not None and needs_keys)
    passed_on = head_views(*(by_head(q, surveyed) for q in queries)) if passes_on else None

    grid = Grid("attention_backward_queries", queries, keys)
    per_token = any(grad is not None and grad.dim() >= 3 and grad.shape[-3] > 1 for grad in gate_grads)
    gate_sums = [
        None
        if grad is None
        else q.new_empty((len(q), q.shape[1] if per_token else blocks, *q.shape[2:]), dtype=torch.float32)
        for grad, q, blocks in zip(gate_grads, queries, grid.blocks)
    ]
    results = (grad_q, passed_on, head_views(*gate_sums), deltas)
    arguments = (incoming, *inputs, gate, head_views(*kept[2:]), log_sums, *results, scale)
    grid.launch(attention_backward_queries, *arguments, GATE_PER_TOKEN=per_token)
    partials: list[Tensor | None] = []
    if needs_keys:
        grid, sums = Grid("attention_backward_keys", queries, keys, owns="keys"), (grad_k, grad_v)
        if parts := None if surveyed else splitting.split(grid):
            partials, sums = splitting.partial_sums(kv_grads, parts)
        grid.launch(attention_backward_keys, passed_on or incoming, *inputs, log_sums, deltas, *sums, scale, parts)
    if surveyed and grad_q is not None:
        grid = Grid("attention_bounded_queries", queries, keys)
        grid.launch(bounded.attention_bounded_queries, survey, passed_on, deltas, grad_q, scale)
    if surveyed and needs_keys:
        grid = Grid("attention_bounded_keys", queries, keys, owns="keys")
        grid.launch(bounded.attention_bounded_keys, survey, passed_on, deltas, grad_k, grad_v, scale)
    sum_into(*zip(gate_sums, gate_grads), *zip(partials, kv_grads))
