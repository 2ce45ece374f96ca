"""The backward kernels of the cross-attention.

One kernel owns queries and one owns keys, and each recomputes the softmax. That costs one more exponential a score
than adding into the queries' gradient with atomics would, and makes the result repeat bitwise.
"""

import torch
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
from fusedops.frames.reduce import sum_into


@triton.jit
def _add_query_gradient(total, rows, keys, values, wanted, scale, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    query, incoming, log_sum, delta = rows
    key = load_rows(keys, wanted, WIDTH)
    exponents = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale - log_sum[:, None]
    if wanted is not None:
        exponents = tl.where(wanted[None, :], exponents, -float("inf"))
    to_weights = tl.dot(incoming, tl.trans(load_rows(values, wanted, WIDTH)), input_precision=PRECISION)
    to_scores = tl.exp2(exponents) * (to_weights - delta[:, None])
    return tl.dot(to_scores.to(key.dtype), key, total, input_precision=PRECISION)


@attention_kernel
def attention_backward_queries(
    grad, q, k, v, gate, ungated, log_sums, grad_q, gated_grad, gate_sums, deltas, scale,
    batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
    GATE_PER_TOKEN: tl.constexpr,
):  # fmt: skip
    """The gradient of a block of queries. It first undoes the epilogue, for the gate and for the keys' kernel.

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
    if gate is not None:
        factor = tl.where(
            is_present(gate, place), load_tokens(gate, place, token, queries, WIDTH, PADDED).to(tl.float32), 1.0
        )
        incoming = (incoming.to(tl.float32) * factor).to(incoming.dtype)
        store_tokens(gated_grad, place, token, queries, incoming, WIDTH)
    delta = tl.sum(incoming.to(tl.float32) * attended, 1)
    tl.store(row_statistics(deltas, place, heads, queries) + token, delta, token < queries)

    if grad_q is not None:
        keys = tl.where(is_present(grad_q, place), keys, 0)
        log_sum = tl.load(row_statistics(log_sums, place, heads, queries) + token, token < queries, 0.0)
        rows = (load_tokens(q, place, token, queries, WIDTH, PADDED), incoming, log_sum, delta)
        key = tl.arange(0, KEYS)
        key_pointers, key_stride = token_pointers(k, place, key, PADDED)
        value_pointers, value_stride = token_pointers(v, place, key, PADDED)
        scale = tl.cast(scale, tl.float32)
        total = tl.zeros((QUERIES, PADDED), tl.float32)
        whole = keys // KEYS * KEYS
        for first in tl.range(0, whole, KEYS, disable_licm=PRECISION == "tf32x3"):
            these = (key_pointers + first * key_stride, value_pointers + first * value_stride)
            total = _add_query_gradient(total, rows, these[0], these[1], None, scale * LOG2_E, WIDTH, PRECISION)
        if whole < keys:
            last = (key_pointers + whole * key_stride, value_pointers + whole * value_stride)
            total = _add_query_gradient(
                total, rows, last[0], last[1], whole + key < keys, scale * LOG2_E, WIDTH, PRECISION
            )
        store_tokens(grad_q, place, token, queries, total * scale, WIDTH)


@triton.jit
def _add_key_gradients(totals, key, value, pointers, wanted, scale, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    """The scores are computed transposed, keys by queries, so that no product's result is itself transposed."""
    query, incoming = load_rows(pointers[0], wanted, WIDTH), load_rows(pointers[1], wanted, WIDTH)
    if wanted is None:
        log_sum, delta = tl.load(pointers[2]), tl.load(pointers[3])
    else:
        log_sum, delta = tl.load(pointers[2], wanted, float("inf")), tl.load(pointers[3], wanted, 0.0)
    weights = tl.exp2(tl.dot(key, tl.trans(query), input_precision=PRECISION) * scale - log_sum[None, :])
    to_values = tl.dot(weights.to(value.dtype), incoming, totals[1], input_precision=PRECISION)
    to_scores = weights * (tl.dot(value, tl.trans(incoming), input_precision=PRECISION) - delta[None, :])
    return tl.dot(to_scores.to(key.dtype), query, totals[0], input_precision=PRECISION), to_values


@attention_kernel
def attention_backward_keys(
    grad, q, k, v, log_sums, deltas, grad_k, grad_v, scale, batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradients of a block of keys and values, with the other stream's queries streamed past them."""
    place = find_place(batches, heads, keys_a, keys_b, KEYS)
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    token, row = place.block * KEYS + tl.arange(0, KEYS), tl.arange(0, QUERIES)
    key, value = load_tokens(k, place, token, keys, WIDTH, PADDED), load_tokens(v, place, token, keys, WIDTH, PADDED)
    query_pointers, query_stride = token_pointers(q, place, row, PADDED)
    grad_pointers, grad_stride = token_pointers(grad, place, row, PADDED)
    log_sum_pointers = row_statistics(log_sums, place, heads, queries) + row
    delta_pointers = row_statistics(deltas, place, heads, queries) + row
    scale = tl.cast(scale, tl.float32)

    totals = (tl.zeros((KEYS, PADDED), tl.float32), tl.zeros((KEYS, PADDED), tl.float32))
    whole = queries // QUERIES * QUERIES
    for first in tl.range(0, whole, QUERIES, disable_licm=PRECISION == "tf32x3"):
        these = (
            query_pointers + first * query_stride,
            grad_pointers + first * grad_stride,
            log_sum_pointers + first,
            delta_pointers + first,
        )
        totals = _add_key_gradients(totals, key, value, these, None, scale * LOG2_E, WIDTH, PRECISION)
    if whole < queries:
        last = (
            query_pointers + whole * query_stride,
            grad_pointers + whole * grad_stride,
            log_sum_pointers + whole,
            delta_pointers + whole,
        )
        totals = _add_key_gradients(totals, key, value, last, whole + row < queries, scale * LOG2_E, WIDTH, PRECISION)
    store_tokens(grad_k, place, token, keys, totals[0] * scale, WIDTH)
    store_tokens(grad_v, place, token, keys, totals[1], WIDTH)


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
    grad_q, grad_k, grad_v = (head_views(*pair) for pair in (qkv_grads[0::3], qkv_grads[4::-3], qkv_grads[5::-3]))
    inputs = (head_views(*queries), head_views(*keys), head_views(*values))
    log_sums, deltas = tuple(kept[:2]), tuple(torch.empty_like(log_sum) for log_sum in kept[:2])
    gate, incoming = gate_views((gate_a, gate_b), queries), head_views(*grads)
    needs_keys = grad_k is not None or grad_v is not None
    gated = head_views(*(q.new_empty(q.shape) for q in queries)) if gate is not None and needs_keys else None

    grid = Grid("attention_backward_queries", queries, keys)
    per_token = any(grad is not None and grad.dim() >= 3 and grad.shape[-3] > 1 for grad in gate_grads)
    gate_sums = [
        None
        if grad is None
        else q.new_empty((len(q), q.shape[1] if per_token else blocks, *q.shape[2:]), dtype=torch.float32)
        for grad, q, blocks in zip(gate_grads, queries, grid.blocks)
    ]
    results = (grad_q, gated, head_views(*gate_sums), deltas)
    arguments = (incoming, *inputs, gate, head_views(*kept[2:]), log_sums, *results, scale)
    grid.launch(attention_backward_queries, *arguments, GATE_PER_TOKEN=per_token)
    if needs_keys:
        grid = Grid("attention_backward_keys", queries, keys, owns="keys")
        grid.launch(attention_backward_keys, gated or incoming, *inputs, log_sums, deltas, grad_k, grad_v, scale)
    sum_into(*zip(gate_sums, gate_grads))
