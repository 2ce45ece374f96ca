"""The attention loops for narrow bfloat16 heads whose scores `survey.py` has bounded.

An H100 takes as long over an exponential as over 8 other instructions, which sets the pace at these widths. Bounded
scores need no running max, and their exponentials can be had in 2 instructions each. All three loops compute the same
unnormalised weights, so backward differentiates the softmax that forward took; it divides the gradient by their sum.
"""

import triton
import triton.language as tl

from fusedops.attention.frame import (
    LOG2_E,
    attention_kernel,
    find_place,
    is_present,
    load_rows,
    load_tokens,
    pick,
    row_statistics,
    store_tokens,
    sweep,
)
from fusedops.attention.survey import HALF, is_bounded
from fusedops.frames.bfloat16 import INTERPRETED, halves, rounded

# The low 16 bits of the float32 x + OFFSET, read as a bfloat16, are 2^(x + 1), but linear between powers of 2.
OFFSET = tl.constexpr(2.0**16 + 128)
LOG2_GAIN = tl.constexpr(1.584962500721156)  # The weights are 3 * 2^x.

WEIGHTS_PTX = tl.constexpr("""{ .reg .b32 linear, power, half;
prmt.b32 linear, $1, $2, 0x5410;
and.b32 power, linear, 0x7f807f80;
lop3.b32 half, linear, 0x007f007f, 0x3f003f00, 0xea;
fma.rn.bf16x2 $0, linear, half, power; }""")


@triton.constexpr_function
def carried(width):
    """How many columns of a row hold something."""
    return 16 if width <= HALF else width


@triton.jit
def _weights(products, scale, WIDTH: tl.constexpr):
    """3 * 2^score to 0.3% rms, and 0 for a packed row of zeros. For a mantissa m, (m^2 + 2) / 3 is near 2^(m - 1)."""
    if WIDTH > HALF:  # Packed rows' products hold these already.
        products = products * scale + OFFSET
    if INTERPRETED:
        bits = products.to(tl.int32, bitcast=True)
        weights = rounded(halves(bits)[0] * halves(bits & 0x007F | 0x3F00)[0] + halves(bits & 0x7F80)[0])
    else:
        weights = tl.inline_asm_elementwise(WEIGHTS_PTX, "=r,r,r", [products], tl.bfloat16, True, 2)
    return weights


@triton.jit
def _to_scores(weights, to_weights):
    return rounded(weights * rounded(to_weights)) if INTERPRETED else weights * to_weights.to(tl.bfloat16)


@triton.jit
def _attend(state, own, block, wanted, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    weighted, sums = state
    query, scale = own
    products = tl.dot(query, tl.trans(load_rows(block[0], wanted, carried(WIDTH))))
    weights = _weights(products, scale, WIDTH)
    if WIDTH > HALF:
        if wanted is not None:
            weights = tl.where(wanted[None, :], weights, tl.zeros_like(weights))
        sums = tl.dot(weights, tl.full((weights.shape[1], sums.shape[1]), 1.0, weights.dtype), sums)
    return tl.dot(weights, load_rows(block[1], wanted, carried(WIDTH)), weighted), sums


@triton.jit
def attend(survey, place, token, queries, keys, scale, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Each row's log-sum-exp, the sum of its weights, and its weighted values. The tensor cores do the summing."""
    own = (load_tokens(survey.q, place, token, queries, carried(WIDTH), PADDED), scale)
    zeros = (tl.zeros((token.shape[0], PADDED), tl.float32), tl.zeros((token.shape[0], PADDED), tl.float32))
    weighted, sums = sweep(_attend, zeros, own, (survey.k, survey.v), place, keys, KEYS, WIDTH, PADDED, None)
    if WIDTH <= HALF:
        sums = weighted
    total = tl.sum(tl.where(tl.arange(0, PADDED)[None, :] == HALF, sums, 0.0), 1)
    return tl.log2(total) - LOG2_GAIN, total, weighted


@triton.jit
def pass_on(passed_on, deltas, place, token, queries, grad, attended, log_sum, WIDTH: tl.constexpr):
    """Store the gradient over its row's sum of weights, and its delta. A packed row carries -delta, for v's ones."""
    grad = rounded(grad * tl.exp2(-log_sum - LOG2_GAIN)[:, None])
    delta = tl.sum(grad * attended, 1)
    if WIDTH <= HALF:
        column, high = tl.arange(0, 2 * HALF)[None, :], rounded(delta)
        grad = tl.where(column == HALF, -high[:, None], tl.where(column == HALF + 1, (high - delta)[:, None], grad))
    else:
        tl.store(deltas, delta, token < queries)
    store_tokens(passed_on, place, token, queries, grad, carried(WIDTH))


@triton.jit
def _add_query_gradient(total, own, block, wanted, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    query, grad, delta, scale = own
    key = load_rows(block[0], wanted, carried(WIDTH))
    products = tl.dot(query, tl.trans(key))  # With work between these two products, ptxas serialises them all.
    to_weights = tl.dot(grad, tl.trans(load_rows(block[1], wanted, carried(WIDTH))))
    weights = _weights(products, scale, WIDTH)
    if WIDTH > HALF:
        to_weights -= delta[:, None]
    return tl.dot(_to_scores(weights, to_weights), key, total)


@attention_kernel
def attention_bounded_queries(
    survey, grad, deltas, grad_q, scale, batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradient of a block of queries. A key past the end is 0, so it adds nothing, whatever its weight."""
    place = find_place(batches, heads, queries_a, queries_b, QUERIES)
    if not (is_present(grad_q, place) & is_bounded(survey, place, heads)):
        return
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    token = place.block * QUERIES + tl.arange(0, QUERIES)
    scale = tl.cast(scale, tl.float32)
    own = (
        load_tokens(survey.q, place, token, queries, carried(WIDTH), PADDED),
        load_tokens(grad, place, token, queries, carried(WIDTH), PADDED),
        tl.load(row_statistics(deltas, place, heads, queries) + token, (token < queries) & (WIDTH > HALF), 0.0),
        scale * LOG2_E,
    )
    zeros = tl.zeros((QUERIES, PADDED), tl.float32)
    total = sweep(_add_query_gradient, zeros, own, (survey.k, survey.v), place, keys, KEYS, WIDTH, PADDED, PRECISION)
    store_tokens(grad_q, place, token, queries, total * scale, WIDTH)


@triton.jit
def _add_key_gradients(totals, own, block, wanted, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    key, value, deltas, scale = own
    query, grad = load_rows(block[0], wanted, carried(WIDTH)), load_rows(block[1], wanted, carried(WIDTH))
    weights = _weights(tl.dot(key, tl.trans(query)), scale, WIDTH)
    to_values = tl.dot(weights, grad, totals[1])
    to_weights = tl.dot(value, tl.trans(grad))
    if WIDTH > HALF:
        delta = tl.load(deltas + block[2]) if wanted is None else tl.load(deltas + block[2], wanted, 0.0)
        to_weights -= delta[None, :]
    return tl.dot(_to_scores(weights, to_weights), query, totals[0]), to_values


@attention_kernel
def attention_bounded_keys(
    survey, grad, deltas, grad_k, grad_v, scale, batches, heads, queries_a, queries_b, keys_a, keys_b,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradients of a block of keys and values. A query past the end has no gradient, so it adds nothing."""
    place = find_place(batches, heads, keys_a, keys_b, KEYS)
    if not is_bounded(survey, place, heads):
        return
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    token = place.block * KEYS + tl.arange(0, KEYS)
    scale = tl.cast(scale, tl.float32)
    own = (
        load_tokens(survey.k, place, token, keys, carried(WIDTH), PADDED),
        load_tokens(survey.v, place, token, keys, carried(WIDTH), PADDED),
        row_statistics(deltas, place, heads, queries) + tl.arange(0, QUERIES),
        scale * LOG2_E,
    )
    zeros = tl.zeros((KEYS, PADDED), tl.float32)
    to_keys, to_values = sweep(
        _add_key_gradients, (zeros, zeros), own, (survey.q, grad), place, queries, QUERIES, WIDTH, PADDED, PRECISION
    )
    # Packed queries are scaled already, and in base 2.
    store_tokens(grad_k, place, token, keys, to_keys * (1 / LOG2_E if WIDTH <= HALF else scale), WIDTH)
    store_tokens(grad_v, place, token, keys, to_values, WIDTH)
