"""Kernels of the hybrid pooling and its depthwise convolution. See `runtime.strips` for what a lane is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.reduce import sum_into
from fusedops.runtime.strips import (
    Strips,
    add_tap_gradients,
    convolve_row,
    filled,
    find_lanes,
    flipped,
    load_row,
    load_taps,
    map_view,
    stencil_kernel,
    store_row,
    store_sums,
    strip_start,
)

NAN_WINS = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def _for_max(row, lanes, in_map):
    """The row with -inf, not zero, outside the map."""
    padded = ()
    for j in tl.static_range(len(row)):
        padded += (tl.where(in_map & lanes.inside[j], row[j], -float("inf")),)
    return padded


@triton.jit
def _box_sums(row, last, last_two):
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
def _maxima_across(row):
    maxima = ()
    for j in tl.static_range(len(row) - 2):
        if j % 2:
            maxima += (tl.maximum(tl.maximum(row[j], row[j + 1], NAN_WINS), row[j + 2], NAN_WINS),)
        else:
            maxima += (tl.maximum(row[j], tl.maximum(row[j + 1], row[j + 2], NAN_WINS), NAN_WINS),)
    return maxima


@stencil_kernel
def hybrid_pool_forward(
    x, base, out, mix, mix_stride, weight, bias, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """out = conv3x3(mix * avg(x) + (1 - mix) * max(x)) - base, or without `weight` just the pooled map.

    A lane pools two more columns than it writes, and passes each pooled row straight to the convolution's running
    sums. Both pools are separable, so they cost four operations a pixel each, and the pooled map never exists.
    """
    HALO: tl.constexpr = 1 if weight is None else 2
    POOLED: tl.constexpr = COLUMNS + 2 * HALO - 2
    lanes = find_lanes(channels, height, width, rows, HALO, LANES, COLUMNS, CHANNELS_LAST)
    x_start, out_start = strip_start(x, lanes), strip_start(out, lanes)
    share = tl.load(mix + lanes.channel * mix_stride).to(tl.float32)
    sum_share, max_share = share / 9, 1 - share
    last_sum, last_two_sums = filled(lanes, 0.0, POOLED), filled(lanes, 0.0, POOLED)
    last_max, last_two_maxima = last_sum, last_sum
    if weight is not None:
        base_start = strip_start(base, lanes)
        taps = load_taps(weight, lanes, 9)
        offset = filled(lanes, 0.0, 1)[0] if bias is None else load_taps(bias, lanes, 1)[0]
        older, newer = filled(lanes, 0.0, COLUMNS), filled(lanes, 0.0, COLUMNS)

    for first_step in range(-HALO, rows + HALO, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            in_map = (lanes.first_row + step).to(tl.uint32) < height.to(tl.uint32)
            row = load_row(x, x_start, step, lanes, in_map, HALO, COLUMNS)
            centre_in_map = (lanes.first_row + step - 1).to(tl.uint32) < height.to(tl.uint32)
            if weight is not None:
                owned = (step >= 2) & (lanes.first_row + step - 2 < lanes.end_row)
                subtracted = load_row(base, base_start, step - 2, lanes, owned, 0, COLUMNS)

            sums, last_sum, last_two_sums = _box_sums(row, last_sum, last_two_sums)
            maxima = _maxima_across(_for_max(row, lanes, in_map))
            pooled, two_maxima = (), ()
            for j in tl.static_range(POOLED):
                value = sum_share * sums[j] + max_share * tl.maximum(last_two_maxima[j], maxima[j], NAN_WINS)
                pooled += (value if weight is None else tl.where(centre_in_map & lanes.inside[j + 1], value, 0.0),)
                two_maxima += (tl.maximum(last_max[j], maxima[j], NAN_WINS),)
            last_max, last_two_maxima = maxima, two_maxima

            if weight is None:
                store_row(out, out_start, step - 1, lanes, pooled)
            else:
                convolved, older, newer = convolve_row(pooled, taps, older, newer, offset)
                result = ()
                for j in tl.static_range(COLUMNS):
                    result += (convolved[j] - subtracted[j],)
                store_row(out, out_start, step - 2, lanes, result)


@triton.jit
def _route(firsts, middles, lasts, grads, first_is_padding):
    """Give each gradient to the max of its three values, as `max_pool2d` does: the first of equals, the last NaN."""
    to_first, to_middle, to_last = (), (), ()
    for j in tl.static_range(len(grads)):
        middle_wins = (middles[j] > firsts[j]) | (middles[j] != middles[j]) | first_is_padding[j]
        last_wins = (lasts[j] > tl.maximum(firsts[j], middles[j], NAN_WINS)) | (lasts[j] != lasts[j])
        rest = tl.where(last_wins, 0.0, grads[j])
        to_first += (tl.where(middle_wins, 0.0, rest),)
        to_middle += (tl.where(middle_wins, rest, 0.0),)
        to_last += (tl.where(last_wins, grads[j], 0.0),)
    return to_first, to_middle, to_last


@stencil_kernel
def hybrid_pool_backward(
    grad, x, grad_x, grad_base, mix, mix_stride, weight, tap_sums, bias_sums, mix_sums, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    SHARED_MIX: tl.constexpr,
):  # fmt: skip
    """Every gradient from one read of `grad` and x; an output that is None isn't computed.

    A lane gathers the gradient of the pixels it owns, so it redoes the pooling of one more column on each side.
    The max's gradient is routed in the reverse order of the separable max: to a row, then to a column in it.
    The parameters' gradients leave as one partial sum per lane, or per program for a scalar `mix`.
    """
    POOLED: tl.constexpr = COLUMNS + 2
    lanes = find_lanes(channels, height, width, rows, 2, LANES, COLUMNS, CHANNELS_LAST)
    x_start, grad_start = strip_start(x, lanes), strip_start(grad, lanes)
    grad_x_start = None if grad_x is None else strip_start(grad_x, lanes)
    grad_base_start = None if grad_base is None else strip_start(grad_base, lanes)
    share = tl.load(mix + lanes.channel * mix_stride).to(tl.float32)
    sum_share, max_share = share / 9, 1 - share
    zero = filled(lanes, 0.0, 1)[0]
    taps = None if weight is None else flipped(load_taps(weight, lanes, 9))
    at_left_edge = ()
    for j in tl.static_range(POOLED):
        at_left_edge += (lanes.first_column == 0 if j == 1 else False,)

    wide, pooled_wide, narrow = filled(lanes, 0.0, COLUMNS + 4), filled(lanes, 0.0, POOLED), filled(lanes, 0.0, COLUMNS)
    x_above, x_centre, grad_above, grad_centre = wide, wide, wide, wide
    max_above, max_centre, routed_above, routed_centre = pooled_wide, pooled_wide, pooled_wide, pooled_wide
    last_sum, last_two_sums, last_spread, last_two_spreads = narrow, narrow, narrow, narrow
    tap_totals, bias_total, mix_total = filled(lanes, 0.0, 9), zero, zero

    for first_step in range(-2, rows + 2, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            centre = lanes.first_row + step - 1
            in_map = (centre + 1).to(tl.uint32) < height.to(tl.uint32)
            centre_in_map = centre.to(tl.uint32) < height.to(tl.uint32)
            centre_owned = (step >= 1) & (centre < lanes.end_row)
            row = load_row(x, x_start, step, lanes, in_map, 2, COLUMNS)
            grad_below = load_row(grad, grad_start, step, lanes, in_map, 2, COLUMNS)
            window = (grad_above, grad_centre, grad_below)
            x_below = _for_max(row, lanes, in_map)
            max_below = _maxima_across(x_below)

            grad_pooled, at_top_edge = (), ()
            for j in tl.static_range(POOLED):
                value = grad_centre[j + 1]
                if weight is not None:
                    value = taps[0] * window[0][j]
                    for tap in tl.static_range(1, 9):
                        value = tl.fma(taps[tap], window[tap // 3][j + tap % 3], value)
                    value = tl.where(centre_in_map & lanes.inside[j + 1], value, 0.0)
                grad_pooled += (value,)
                at_top_edge += (centre == 0,)

            sums, last_sum, last_two_sums = _box_sums(row[1 : COLUMNS + 3], last_sum, last_two_sums)
            pooled, negated = (), ()
            for j in tl.static_range(COLUMNS):
                owned = centre_owned & lanes.inside[j + 2]
                peak = tl.maximum(tl.maximum(max_above[j + 1], max_centre[j + 1], NAN_WINS), max_below[j + 1], NAN_WINS)
                gap = sums[j] * (1 / 9) - peak
                pooled += (tl.where(owned, tl.fma(share, gap, peak), 0.0),)
                mix_total = tl.where(owned, tl.fma(grad_pooled[j + 1], gap, mix_total), mix_total)
                bias_total = tl.where(centre_owned, bias_total + grad_centre[j + 2], bias_total)
                negated += (-grad_centre[j + 2],)
            if tap_sums is not None:
                tap_totals = add_tap_gradients(tap_totals, pooled, window, 2)
            if grad_base is not None:
                store_row(grad_base, grad_base_start, step - 1, lanes, negated)

            if grad_x is not None:
                up, stay, down = _route(max_above, max_centre, max_below, grad_pooled, at_top_edge)
                finished, still_open = (), ()
                for j in tl.static_range(POOLED):
                    finished += (routed_above[j] + up[j],)
                    still_open += (routed_centre[j] + stay[j],)
                routed_above, routed_centre = still_open, down
                left, middle, right = _route(x_above, x_above[1:], x_above[2:], finished, at_left_edge)
                spreads, last_spread, last_two_spreads = _box_sums(grad_pooled, last_spread, last_two_spreads)
                result = ()
                for j in tl.static_range(COLUMNS):
                    result += (sum_share * spreads[j] + max_share * (right[j] + middle[j + 1] + left[j + 2]),)
                store_row(grad_x, grad_x_start, step - 2, lanes, result)

            x_above, x_centre, grad_above, grad_centre = x_centre, x_below, grad_centre, grad_below
            max_above, max_centre = max_centre, max_below

    if tap_sums is not None:
        store_sums(tap_sums, lanes, flipped(tap_totals))
    if bias_sums is not None:
        store_sums(bias_sums, lanes, (bias_total,))
    if mix_sums is not None:
        if SHARED_MIX:
            tl.store(mix_sums + tl.program_id(0), tl.sum(mix_total, 0))
        else:
            store_sums(mix_sums, lanes, (mix_total,))


def _dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def forward(
    outputs: list[Tensor], x: Tensor, mix: Tensor, base: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> None:
    views = (map_view(x), map_view(base), map_view(outputs[0]))
    parameters = (mix, mix.stride(0) if mix.dim() else 0, _dense(weight), _dense(bias))
    Strips("hybrid_pool_forward", x).launch(hybrid_pool_forward, *views, *parameters)


def backward(
    outputs: list[Tensor | None], grad: Tensor, x: Tensor, mix: Tensor, weight: Tensor | None, *_: object
) -> None:
    grad_x, grad_mix, grad_base, grad_weight, grad_bias = outputs
    strips = Strips("hybrid_pool_backward", x)
    tap_sums = None if grad_weight is None else strips.partial_sums(9)
    bias_sums = None if grad_bias is None else strips.partial_sums(1)[..., 0]
    mix_sums = None
    if grad_mix is not None:
        mix_sums = strips.partial_sums(1)[..., 0] if mix.dim() else x.new_empty(strips.programs, dtype=torch.float32)

    views = (map_view(grad), map_view(x), map_view(grad_x), map_view(grad_base))
    parameters = (mix, mix.stride(0) if mix.dim() else 0, _dense(weight))
    strips.launch(hybrid_pool_backward, *views, *parameters, tap_sums, bias_sums, mix_sums, SHARED_MIX=mix.dim() == 0)
    grad_taps = None if grad_weight is None else grad_weight.view(-1, 9)
    sum_into((tap_sums, grad_taps), (bias_sums, grad_bias), (mix_sums, grad_mix))
