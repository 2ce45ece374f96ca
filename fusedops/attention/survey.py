"""A pass over q and k that finds the heads whose scores suit `bounded.py`, and packs narrow ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.frame import (
    LOG2_E,
    attention_kernel,
    find_place,
    head_config,
    head_views,
    load_tokens,
    pick,
    token_pointers,
)
from fusedops.frames.bfloat16 import rounded
from fusedops.runtime import hardware
from fusedops.runtime.launch import launch, next_power_of_2

WIDEST = 32  # Past this the tensor cores set the pace, not the exponentials.
FEWEST_KEYS = 1024  # Below this the added launches and bytes cost more than they save.
LARGEST_SCORE = tl.constexpr(48.0)  # In base 2. It leaves float32 as much range again for the values and gradients.
# The bounded loops' exponential is close, but its slope is up to 4% off. That shows in a head whose weights are all
# nearly equal, so some row's scores must have this deviation.
LEAST_DEVIATION = tl.constexpr(0.5)
SAMPLE = tl.constexpr(64)  # Queries and keys from which a program estimates it.
SHARES = tl.constexpr(8)  # Programs for each head.

# Heads up to HALF wide fill half of the tensor cores' 16 columns. Packing puts the other half to use.
HALF = tl.constexpr(8)
# The product of these is bounded.OFFSET, and bfloat16 holds each exactly.
QUERY_FACTOR, KEY_FACTOR = tl.constexpr(27.0), tl.constexpr(2432.0)


class Survey(NamedTuple):
    peaks: Any  # (B, heads, direction, 3, SHARES): the largest ‖scale * q‖², ‖k‖² and variance of a row's scores
    q: Any  # As the bounded loops read them: packed, or else the inputs themselves.
    k: Any
    v: Any


@triton.jit
def _peaks_of(survey, place, heads):
    return survey.peaks + ((place.batch * heads + place.head) * 2 + place.second.to(tl.int64)) * 3 * SHARES


@triton.jit
def _peak(shares):
    """Scalar loads let ptxas see that all threads agree. Otherwise it serialises Hopper's products."""
    peak = tl.load(shares)
    for share in tl.static_range(1, SHARES):
        peak = tl.maximum(peak, tl.load(shares + share))
    return peak


@triton.jit
def is_bounded(survey, place, heads):
    """Whether this head's scores vary enough, and by Cauchy and Schwarz none is further than LARGEST_SCORE from 0."""
    peaks = _peaks_of(survey, place, heads)
    is_small = _peak(peaks) * _peak(peaks + SHARES) <= LARGEST_SCORE * LARGEST_SCORE
    return is_small & (_peak(peaks + 2 * SHARES) >= LEAST_DEVIATION * LEAST_DEVIATION)


@triton.jit
def _largest_variance(q, k, place, queries, keys, scale, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Among evenly spaced queries, of their scores with evenly spaced keys."""
    step = tl.arange(0, SAMPLE).to(tl.int64) * SHARES + place.block
    query = load_tokens(q, place, step * queries // (SAMPLE * SHARES), queries, WIDTH, PADDED)
    key = load_tokens(k, place, step * keys // (SAMPLE * SHARES), keys, WIDTH, PADDED)
    scores = tl.dot(query, tl.trans(key)) * scale
    scores -= tl.sum(scores, 1)[:, None] / SAMPLE
    return tl.max(tl.sum(scores * scores, 1)) / SAMPLE


@triton.jit
def _larger_norms(largest, rows):
    norms = tl.sum(rows * rows, 1)
    return tl.maximum(largest, tl.where(norms == norms, norms, float("inf")))  # A max would drop a NaN.


@triton.jit
def _store_halves(views, place, token, count, left, right):
    pointers = token_pointers(views, place, token, HALF)[0]
    tl.store(pointers, left, (token < count)[:, None])
    tl.store(pointers + HALF, right, (token < count)[:, None])


@attention_kernel
def attention_survey(
    q, k, v, survey, scale, batches, heads, queries_a, queries_b, keys_a, keys_b,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, LOADED: tl.constexpr,
):  # fmt: skip
    """A program takes every SHARES-th block of one head's tokens. Packed rows are

        q: scale * q, rounded | what the rounding lost of its first 7 | QUERY_FACTOR
        k: k                  | its first 7 again                     | KEY_FACTOR
        v: v                  | 1, 1, 0, ...

    so that q k^T is the score plus the offset, and the weights times v also give their own sum. The eighth column has
    no room for its remainder. So each row's scale moves, by at most a rounding, to where that remainder is 0.
    """
    place = find_place(batches, heads, SHARES, SHARES, 1)
    queries, keys = pick((queries_a, queries_b), place), pick((keys_a, keys_b), place)
    column = tl.arange(0, LOADED)[None, :]
    scale = tl.cast(scale, tl.float32) * LOG2_E
    peaks = _peaks_of(survey, place, heads) + place.block
    tl.store(peaks + 2 * SHARES, _largest_variance(q, k, place, queries, keys, scale, WIDTH, max(16, LOADED)))

    largest = tl.zeros((TOKENS,), tl.float32)
    for first in range(place.block * TOKENS, queries, SHARES * TOKENS):
        token = first + tl.arange(0, TOKENS)
        query = load_tokens(q, place, token, queries, WIDTH, LOADED).to(tl.float32) * scale
        largest = _larger_norms(largest, query)
        if WIDTH <= HALF:
            last = tl.sum(tl.where(column == HALF - 1, query, 0.0), 1)
            query *= tl.where(tl.abs(last) > 1e-30, rounded(last) / last, 1.0)[:, None]
            spare = tl.where(column == HALF - 1, QUERY_FACTOR, query - rounded(query))
            _store_halves(survey.q, place, token, queries, rounded(query), spare)
    tl.store(peaks, tl.max(largest))

    largest = tl.zeros((TOKENS,), tl.float32)
    for first in range(place.block * TOKENS, keys, SHARES * TOKENS):
        token = first + tl.arange(0, TOKENS)
        key = load_tokens(k, place, token, keys, WIDTH, LOADED)
        largest = _larger_norms(largest, key.to(tl.float32))
        if WIDTH <= HALF:
            spare = tl.where(column == HALF - 1, KEY_FACTOR, key.to(tl.float32))
            _store_halves(survey.k, place, token, keys, key, spare)
            value = load_tokens(v, place, token, keys, WIDTH, LOADED)
            _store_halves(survey.v, place, token, keys, value, tl.where(column < 2, 1.0, 0.0))
    tl.store(peaks + SHARES, tl.max(largest))


def by_head(x: Tensor, surveyed: bool) -> Tensor:
    """Room for rows like x's, or for their packed form, with each head's tokens adjacent."""
    batch, tokens, heads, width = x.shape
    return x.new_empty((batch, heads, tokens, 16 if surveyed and width <= HALF else width)).transpose(1, 2)


def take_survey(
    queries: Sequence[Tensor], keys: Sequence[Tensor], values: Sequence[Tensor], scale: float
) -> Survey | None:
    """None where every head is better left to the online softmax."""
    q = queries[0]
    batch, _, heads, width = q.shape
    if q.dtype != torch.bfloat16 or width > WIDEST or max(k.shape[1] for k in keys) < FEWEST_KEYS:
        return None
    if hardware.architecture(q.device).startswith("gfx") or hardware.predates_ampere(q.device):
        return None  # They lack the instructions of `bounded.WEIGHTS_PTX`.
    pairs = (queries, keys, values)
    inputs = [head_views(*pair) for pair in pairs]
    packed = [head_views(*(by_head(x, True) for x in pair)) for pair in pairs] if width <= HALF else inputs
    survey = Survey(q.new_empty((batch, heads, 2, 3, SHARES.value), dtype=torch.float32), *packed)
    config = head_config("attention_survey", q)
    launch(
        attention_survey, 2 * batch * heads * SHARES.value, q.device, *inputs, survey, scale, batch, heads,
        *(x.shape[1] for x in (*queries, *keys)),
        TOKENS=config["tokens"], WIDTH=width, LOADED=max(8, next_power_of_2(width)), num_warps=config["warps"],
    )  # fmt: skip
    return survey
