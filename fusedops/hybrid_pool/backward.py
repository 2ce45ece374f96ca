"""The backward kernel of the hybrid pooling and its convolution. See `frames.strips` for what a lane is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.reduce import sum_into
from fusedops.frames.rows import add_tap_gradients, flipped, load_row, rectified, store_row, zero_row
from fusedops.frames.strips import (
    Strips,
    find_lanes,
    in_map,
    load_taps,
    map_view,
    owns,
    stencil_kernel,
    store_sums,
    strip_start,
)
from fusedops.hybrid_pool.pools import NAN_WINS, box_sums, maxima_across, padded_for_max
from fusedops.runtime.layout import dense, is_channels_last


@triton.jit
def _route_to_rows(grads, codes, above, centre):
    """Add each window's gradient to the row that won it: returns the row above, finished, and the two still open."""
    finished, next_above, next_centre = (), (), ()
    for j in tl.static_range(len(grads)):
        finished += (tl.where((codes[j] & 8) != 0, above[j] + grads[j], above[j]),)
        next_above += (tl.where((codes[j] & 16) != 0, centre[j] + grads[j], centre[j]),)
        next_centre += (tl.where((codes[j] & 32) != 0, grads[j], 0.0),)
    return finished, next_above, next_centre


@triton.jit
def _route_to_columns(grads, codes):
    routed = ()
    for j in tl.static_range(len(grads) - 2):
        total = tl.where((codes[j] & 4) != 0, grads[j], 0.0)
        total = tl.where((codes[j + 1] & 2) != 0, total + grads[j + 1], total)
        routed += (tl.where((codes[j + 2] & 1) != 0, total + grads[j + 2], total),)
    return routed


@stencil_kernel
def hybrid_pool_backward(
    grad, x, winners, grad_x, grad_base, mix, mix_stride, weight, tap_sums, bias_sums, mix_sums,
    channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    RECTIFY: tl.constexpr, SHARED_MIX: tl.constexpr,
):  # fmt: skip
    """Every gradient from one read of `grad`, x and `winners`; an output that is None isn't computed.

    A lane gathers the gradient of the pixels it owns, so it needs the pooled map's for one more column each side.
    The max's share goes back the way the separable max came: to a row, then to a column in it.
    The parameters' gradients leave as one partial sum per lane, or per program for a scalar `mix`.
    """
    POOLED: tl.constexpr = COLUMNS + 2
    lanes = find_lanes(channels, height, width, rows, 2, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, grad_start = strip_start(x, lanes), strip_start(grad, lanes)
    share = tl.load(mix + lanes.channel * mix_stride).to(tl.float32)
    wide, zeros = zero_row(lanes, COLUMNS + 4), zero_row(lanes, COLUMNS)
    if weight is not None:
        taps = flipped(load_taps(weight, lanes, 9))
    if grad_base is not None:
        grad_base_start = strip_start(grad_base, lanes)
    if grad_x is not None:
        grad_x_start, winners_start = strip_start(grad_x, lanes), strip_start(winners, lanes)
        sum_share, max_share = share / 9, 1 - share
        routed_above, routed_centre = zero_row(lanes, POOLED), zero_row(lanes, POOLED)
        last_spread, last_two_spreads, codes_above = zeros, zeros, zero_row(lanes, POOLED, tl.int32)
    # A window of rows is one variable. Were they two that start equal, the compiler would take
    # `above = centre` for no change, and not carry it round the loop.
    grad_rows, last_max, last_two_maxima, last_sum, last_two_sums = (wide, wide), zeros, zeros, zeros, zeros
    tap_totals, bias_total, mix_total = zero_row(lanes, 9), zeros[0], zeros[0]

    next_grad = load_row(grad, grad_start, -2, lanes, 2, COLUMNS)
    for first_step in range(-2, rows + 2, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            window, next_grad = grad_rows + (next_grad,), load_row(grad, grad_start, step + 1, lanes, 2, COLUMNS)
            grad_rows = window[1:]
            row = rectified(load_row(x, x_start, step, lanes, 1, COLUMNS), RECTIFY)
            if grad_x is not None:
                codes = load_row(winners, winners_start, step - 1, lanes, 1, COLUMNS)

            grad_pooled, centre_in_map = (), in_map(lanes, step - 1)
            for j in tl.static_range(POOLED):
                value = window[1][j + 1]
                if weight is not None:
                    value = taps[0] * window[0][j]
                    for tap in tl.static_range(1, 9):
                        value = tl.fma(taps[tap], window[tap // 3][j + tap % 3], value)
                    value = tl.where(centre_in_map & lanes.inside[j + 1], value, 0.0)
                grad_pooled += (value,)

            if grad_x is not None:
                by_row, routed_above, routed_centre = _route_to_rows(grad_pooled, codes, routed_above, routed_centre)
                routed = _route_to_columns(by_row, codes_above)
                spreads, last_spread, last_two_spreads = box_sums(grad_pooled, last_spread, last_two_spreads)
                result = ()
                for j in tl.static_range(COLUMNS):
                    total = sum_share * spreads[j] + max_share * routed[j]
                    result += (tl.where((codes_above[j + 1] & 64) != 0, 0.0, total) if RECTIFY else total,)
                codes_above = codes
                store_row(grad_x, grad_x_start, step - 2, lanes, result)

            sums, last_sum, last_two_sums = box_sums(row, last_sum, last_two_sums)
            maxima = maxima_across(padded_for_max(row, lanes, in_map(lanes, step), 1))
            two_maxima, pooled, negated, centre_owned = (), (), (), owns(lanes, step - 1)
            for j in tl.static_range(COLUMNS):
                owned = centre_owned & lanes.inside[j + 2]
                peak = tl.maximum(last_two_maxima[j], maxima[j], NAN_WINS)
                two_maxima += (tl.maximum(last_max[j], maxima[j], NAN_WINS),)
                gap = sums[j] * (1 / 9) - peak
                pooled += (tl.where(owned, tl.fma(share, gap, peak), 0.0),)
                mix_total = tl.where(owned, tl.fma(grad_pooled[j + 1], gap, mix_total), mix_total)
                bias_total = tl.where(centre_owned, bias_total + window[1][j + 2], bias_total)
                negated += (-window[1][j + 2],)
            last_max, last_two_maxima = maxima, two_maxima
            if tap_sums is not None:
                tap_totals = add_tap_gradients(tap_totals, pooled, window, 2)
            if grad_base is not None:
                store_row(grad_base, grad_base_start, step - 1, lanes, negated)

    if tap_sums is not None:
        store_sums(tap_sums, lanes, flipped(tap_totals))
    if bias_sums is not None:
        store_sums(bias_sums, lanes, (bias_total,))
    if mix_sums is not None:
        if SHARED_MIX:
            tl.store(mix_sums + tl.program_id(0), tl.sum(mix_total, 0))
        else:
            store_sums(mix_sums, lanes, (mix_total,))


def backward(
    outputs: list[Tensor | None],
    grad: Tensor,
    x: Tensor,
    winners: Tensor | None,
    mix: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rectify: bool,
    needs: list[bool],
) -> None:
    grad_x, grad_mix, grad_base, grad_weight, grad_bias = outputs
    strips = Strips("hybrid_pool_backward", x, crowded=is_channels_last(x))
    tap_sums = None if grad_weight is None else strips.partial_sums(9)
    bias_sums = None if grad_bias is None else strips.partial_sums(1)[..., 0]
    mix_sums = None
    if grad_mix is not None:
        mix_sums = strips.partial_sums(1)[..., 0] if mix.dim() else x.new_empty(strips.programs, dtype=torch.float32)

    views = (map_view(grad), map_view(x), map_view(winners), map_view(grad_x), map_view(grad_base))
    parameters = (mix, mix.stride(0) if mix.dim() else 0, dense(weight))
    strips.launch(
        hybrid_pool_backward,
        *views,
        *parameters,
        tap_sums,
        bias_sums,
        mix_sums,
        RECTIFY=rectify,
        SHARED_MIX=mix.dim() == 0,
    )
    grad_taps = None if grad_weight is None else grad_weight.view(-1, 9)
    sum_into((tap_sums, grad_taps), (bias_sums, grad_bias), (mix_sums, grad_mix))
