"""The forward kernel of the hybrid pooling and its convolution. See `frames.strips` for what a lane is."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.frames.rows import convolve_row, load_row, rectified, store_row, zero_row
from fusedops.frames.strips import (
    Strips,
    find_lanes,
    in_map,
    load_taps,
    map_view,
    stencil_kernel,
    strip_start,
)
from fusedops.hybrid_pool.pools import NAN_WINS, box_sums, maxima_across, padded_for_max
from fusedops.runtime.layout import dense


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
            sums, last_sum, last_two_sums = box_sums(row, last_sum, last_two_sums)
            padded = padded_for_max(row, lanes, in_map(lanes, step))
            maxima = max_rows + (maxima_across(padded),)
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
    parameters = (mix, mix.stride(0) if mix.dim() else 0, dense(weight), dense(bias))
    strips = Strips("hybrid_pool_forward", x, crowded=True)
    strips.launch(hybrid_pool_forward, *views, *parameters, RECTIFY=rectify)
