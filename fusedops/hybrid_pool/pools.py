"""The two separable 3x3 pools, a row at a time. Forward and backward both run them."""

import triton
import triton.language as tl

NAN_WINS = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def padded_for_max(row, lanes, row_in_map, SKIP: tl.constexpr = 0):
    """The row with -inf, not zero, outside the map. Its halo is SKIP columns narrower than the lanes'."""
    padded = ()
    for j in tl.static_range(len(row)):
        padded += (tl.where(row_in_map & lanes.inside[SKIP + j], row[j], -float("inf")),)
    return padded


@triton.jit
def box_sums(row, last, last_two):
    """Feed one row to a 3x3 sum: returns the sums centred on the row above, and the next `last` and `last_two`."""
    sums, next_last, next_last_two = (), (), ()
    for j in tl.static_range(len(row) - 2):
        # Neighbouring windows share the pair that starts on an odd column.
        across = (row[j] + row[j + 1]) + row[j + 2] if j % 2 else row[j] + (row[j + 1] + row[j + 2])
        sums += (last_two[j] + across,)
        next_last += (across,)
        next_last_two += (last[j] + across,)
    return sums, next_last, next_last_two


@triton.jit
def maxima_across(row):
    maxima = ()
    for j in tl.static_range(len(row) - 2):
        if j % 2:
            maxima += (tl.maximum(tl.maximum(row[j], row[j + 1], NAN_WINS), row[j + 2], NAN_WINS),)
        else:
            maxima += (tl.maximum(row[j], tl.maximum(row[j + 1], row[j + 2], NAN_WINS), NAN_WINS),)
    return maxima
