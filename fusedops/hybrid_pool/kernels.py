"""Kernels of the hybrid pooling and its depthwise convolution. See `runtime.strips` for what a lane is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.reduce import sum_into
from fusedops.runtime.rows import add_tap_gradients, convolve_row, flipped, load_row, rectified, store_row, zero_row
from fusedops.runtime.strips import (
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

NAN_WINS = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def _for_max(row, lanes, row_in_map, SKIP: tl.constexpr = 0):
    """The row with -inf, not zero, outside the map. Its halo is SKIP columns narrower than the lanes'."""
    padded = ()
    for j in tl.static_range(len(row)):
        padded += (tl.where(row_in_map & lanes.inside[SKIP + j], row[j], -float("inf")),)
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


@triton.jit
def _nan_as_inf(x):
    return tl.where(x < float("inf"), x, float("inf"))


@triton.jit
def _winner(first, middle, last, first_is_padding, SHIFT: tl.constexpr):
    """Which of three values `max_pool2d` takes, as one bit of three: the first of equals, but the last NaN.

    One comparison decides each step. A NaN that came earlier counts as +inf, and one that comes later fails `<=`.
    """
    first_holds = middle <= _nan_as_inf(first)
    earlier_holds = last <= _nan_as_inf(tl.maximum(first, middle, NAN_WINS))
    earlier = tl.where(first_holds, tl.where(first_is_padding, 2 << SHIFT, 1 << SHIFT), 2 << SHIFT)
    return tl.where(earlier_holds, earlier, 4 << SHIFT)


@stencil_kernel
def hybrid_pool_forward(
    x, base, out, winners, mix, mix_stride, weight, bias, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    RECTIFY: tl.constexpr,
):  # fmt: skip
    """out = conv3x3(mix * avg(x) + (1 - mix) * max(x)) - base, or without `weight` just the pooled map.

    A lane pools two more columns than it writes, and passes each pooled row straight to the convolution's running
    sums, so the pooled map never exists. Both pools are separable. For backward, `winners` gets a byte a pixel:
    bits 0 to 2 say which column won in the pixel's own row, and bits 3 to 5 which row won in its window.
    RECTIFY puts x through a ReLU first, and sets bit 6 where that stops the gradient.
    """
    MARGIN: tl.constexpr = 0 if weight is None else 1
    HALO: tl.constexpr = MARGIN + 1
    POOLED: tl.constexpr = COLUMNS + 2 * MARGIN
    lanes = find_lanes(channels, height, width, rows, HALO, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, out_start = strip_start(x, lanes), strip_start(out, lanes)
    share = tl.load(mix + lanes.channel * mix_stride).to(tl.float32)
    sum_share, max_share = share / 9, 1 - share
    zeros = zero_row(lanes, POOLED)
    last_sum, last_two_sums, max_rows = zeros, zeros, (zeros, zeros)
    if weight is not None:
        base_start = strip_start(base, lanes)
        taps = load_taps(weight, lanes, 9)
        offset = zeros[0] if bias is None else load_taps(bias, lanes, 1)[0]
        older, newer = zero_row(lanes, COLUMNS), zero_row(lanes, COLUMNS)
    if winners is not None:
        winners_start = strip_start(winners, lanes)
        column_winners = zero_row(lanes, COLUMNS, tl.int32)

    next_row = load_row(x, x_start, -HALO, lanes, HALO, COLUMNS)
    for first_step in range(-HALO, rows + HALO, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            row, next_row = rectified(next_row, RECTIFY), load_row(x, x_start, step + 1, lanes, HALO, COLUMNS)
            if weight is not None:
                subtracted = load_row(base, base_start, step - 2, lanes, 0, COLUMNS, OWNED_ONLY=True)
            sums, last_sum, last_two_sums = _box_sums(row, last_sum, last_two_sums)
            padded = _for_max(row, lanes, in_map(lanes, step))
            maxima = max_rows + (_maxima_across(padded),)
            max_rows = maxima[1:]

            if winners is not None:
                codes, new_winners, at_top = (), (), lanes.first_row + step == 1
                for j in tl.static_range(MARGIN, MARGIN + COLUMNS):
                    codes += (
                        column_winners[j - MARGIN] | _winner(maxima[0][j], maxima[1][j], maxima[2][j], at_top, 3),
                    )
                    at_left = lanes.first_column == 0 if j == MARGIN else False
                    code = _winner(padded[j], padded[j + 1], padded[j + 2], at_left, 0)
                    new_winners += (code | tl.where(row[j + 1] <= 0, 64, 0) if RECTIFY else code,)
                column_winners = new_winners
                store_row(winners, winners_start, step - 1, lanes, codes)

            pooled, centre_in_map = (), in_map(lanes, step - 1)
            for j in tl.static_range(POOLED):
                peak = tl.maximum(tl.maximum(maxima[0][j], maxima[1][j], NAN_WINS), maxima[2][j], NAN_WINS)
                value = sum_share * sums[j] + max_share * peak
                pooled += (value if weight is None else tl.where(centre_in_map & lanes.inside[j + 1], value, 0.0),)
            if weight is None:
                store_row(out, out_start, step - 1, lanes, pooled)
            else:
                convolved, older, newer = convolve_row(pooled, taps, older, newer, offset)
                result = ()
                for j in tl.static_range(COLUMNS):
                    result += (convolved[j] - subtracted[j],)
                store_row(out, out_start, step - 2, lanes, result)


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
                spreads, last_spread, last_two_spreads = _box_sums(grad_pooled, last_spread, last_two_spreads)
                result = ()
                for j in tl.static_range(COLUMNS):
                    total = sum_share * spreads[j] + max_share * routed[j]
                    result += (tl.where((codes_above[j + 1] & 64) != 0, 0.0, total) if RECTIFY else total,)
                codes_above = codes
                store_row(grad_x, grad_x_start, step - 2, lanes, result)

            sums, last_sum, last_two_sums = _box_sums(row, last_sum, last_two_sums)
            maxima = _maxima_across(_for_max(row, lanes, in_map(lanes, step), 1))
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


def _dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def forward(
    outputs: list[Tensor | None],
    x: Tensor,
    mix: Tensor,
    base: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    rectify: bool,
) -> None:
    views = (map_view(x), map_view(base), map_view(outputs[0]), map_view(outputs[1]))
    parameters = (mix, mix.stride(0) if mix.dim() else 0, _dense(weight), _dense(bias))
    Strips("hybrid_pool_forward", x).launch(hybrid_pool_forward, *views, *parameters, RECTIFY=rectify)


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
    strips = Strips("hybrid_pool_backward", x)
    tap_sums = None if grad_weight is None else strips.partial_sums(9)
    bias_sums = None if grad_bias is None else strips.partial_sums(1)[..., 0]
    mix_sums = None
    if grad_mix is not None:
        mix_sums = strips.partial_sums(1)[..., 0] if mix.dim() else x.new_empty(strips.programs, dtype=torch.float32)

    views = (map_view(grad), map_view(x), map_view(winners), map_view(grad_x), map_view(grad_base))
    parameters = (mix, mix.stride(0) if mix.dim() else 0, _dense(weight))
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
