"""Rows of a strip, as tuples of columns: loading and storing them, and the arithmetic of a 3x3 on them."""

import math

import triton
import triton.language as tl

from fusedops.frames.strips import in_map, owns


@triton.constexpr_function
def _vectors(halo, columns, align):
    """A row of a strip and its halo as (first column, length) of aligned vectors."""
    inner = math.gcd(columns, align)
    outer = math.gcd(inner, halo)
    return (
        *((start, outer) for start in range(-halo, 0, outer)),
        *((start, inner) for start in range(0, columns, inner)),
        *((start, outer) for start in range(columns, columns + halo, outer)),
    )


@triton.constexpr_function
def _log2(count):
    return count.bit_length() - 1


@triton.jit
def _widen(x):
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32 if x.dtype.is_floating() else tl.int32)


@triton.jit
def load_row(view, start, step, lanes, HALO: tl.constexpr, COLUMNS: tl.constexpr, OWNED_ONLY: tl.constexpr = False):
    """The row `step` below `start`, from HALO columns left of the strip to HALO right of it, in float32.

    It is zero outside the map. Kernels ask for a row one step before they use it, to compute while it arrives.
    """
    vectors: tl.constexpr = _vectors(HALO, COLUMNS, view.align)
    known: tl.constexpr = (len(lanes.inside) - COLUMNS) // 2
    pointers = start + tl.cast(step, tl.int64) * (view.row // view.align * view.align)
    wanted = owns(lanes, step) if OWNED_ONLY else in_map(lanes, step)
    values = ()
    for v in tl.static_range(len(vectors)):
        mask = wanted & lanes.inside[known + vectors[v][0]]
        first = pointers + vectors[v][0] * view.column
        if vectors[v][1] == 1:
            values += (_widen(tl.load(first, mask, 0.0)),)
        else:
            parts = (_widen(tl.load(first[:, None] + tl.arange(0, vectors[v][1]), mask[:, None], 0.0)),)
            for level in tl.static_range(_log2(vectors[v][1])):
                evens, odds = (), ()
                for p in tl.static_range(len(parts)):
                    even, odd = tl.split(tl.reshape(parts[p], (mask.shape[0], vectors[v][1] >> level + 1, 2)))
                    evens += (even,)
                    odds += (odd,)
                parts = evens + odds
            for p in tl.static_range(len(parts)):
                values += (tl.reshape(parts[p], mask.shape),)
    return values


@triton.jit
def store_row(view, start, step, lanes, values):
    """Write a strip's columns to the row `step` below `start`, if the lane owns it."""
    vectors: tl.constexpr = _vectors(0, len(values), view.align)
    known: tl.constexpr = (len(lanes.inside) - len(values)) // 2
    pointers = start + tl.cast(step, tl.int64) * (view.row // view.align * view.align)
    owned = owns(lanes, step)
    for v in tl.static_range(len(vectors)):
        mask = owned & lanes.inside[known + vectors[v][0]]
        first = pointers + vectors[v][0] * view.column
        if vectors[v][1] == 1:
            tl.store(first, values[v], mask)
        else:
            parts = values[vectors[v][0] : vectors[v][0] + vectors[v][1]]
            for _ in tl.static_range(_log2(vectors[v][1])):
                joined = ()
                for p in tl.static_range(len(parts) // 2):
                    joined += (tl.join(parts[p], parts[p + len(parts) // 2]),)
                parts = joined
            vector = tl.reshape(parts[0], (mask.shape[0], vectors[v][1]))
            tl.store(first[:, None] + tl.arange(0, vectors[v][1]), vector, mask[:, None])


@triton.jit
def zero_row(lanes, COUNT: tl.constexpr, DTYPE: tl.constexpr = tl.float32):
    column = tl.zeros(lanes.index.shape, DTYPE)
    columns = ()
    for _ in tl.static_range(COUNT):
        columns += (column,)
    return columns


@triton.jit
def rectified(row, RECTIFY: tl.constexpr):
    """The row after a ReLU, if RECTIFY."""
    columns = ()
    for j in tl.static_range(len(row)):
        columns += (tl.maximum(row[j], 0.0, tl.PropagateNan.ALL) if RECTIFY else row[j],)
    return columns


@triton.jit
def convolve_row(row, taps, older, newer, bias):
    """Feed one row to a 3x3 cross-correlation: returns the row above it, finished, and the two sums still open."""
    finished, next_older, next_newer = (), (), ()
    for j in tl.static_range(len(row) - 2):
        bottom, middle, top = older[j], newer[j], bias
        for k in tl.static_range(3):
            bottom = tl.fma(row[j + k], taps[6 + k], bottom)
            middle = tl.fma(row[j + k], taps[3 + k], middle)
            top = tl.fma(row[j + k], taps[k], top)
        finished += (bottom,)
        next_older += (middle,)
        next_newer += (top,)
    return finished, next_older, next_newer


@triton.jit
def flipped(taps):
    """The taps that turn a cross-correlation into its transpose."""
    reverse = ()
    for index in tl.static_range(len(taps)):
        reverse += (taps[len(taps) - 1 - index],)
    return reverse


@triton.jit
def add_tap_gradients(sums, centre, window, HALO: tl.constexpr):
    """sums[3 * i + k] += centre[j] * window[i][j + k - 1], where the window's three rows have HALO more columns."""
    updated = ()
    for index in tl.static_range(9):
        total = sums[index]
        for j in tl.static_range(len(centre)):
            total = tl.fma(centre[j], window[index // 3][HALO + j + index % 3 - 1], total)
        updated += (total,)
    return updated
