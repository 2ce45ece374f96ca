"""The dynamic convolution without the tensor cores, for any layout, dtype and reach. See `frames.strips` for lanes.

57 taps in float32 take twice as long as an H100 needs for the bytes. So a lane of a channels-last bfloat16 map takes
two channels, as `frames.bfloat16` pairs. Each such step rounds, so sums are kept short: see the kernels.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fusedops.dynamic_conv.pooling import BINS, bin_span, bin_weight, in_span
from fusedops.dynamic_conv.taps import TapPlan
from fusedops.frames.bfloat16 import ONES, channel_pairs, fma, one_where, pair_of
from fusedops.frames.rows import load_row, store_row, zero_row
from fusedops.frames.strips import (
    MapView,
    Strips,
    find_lanes,
    load_taps,
    map_view,
    stencil_kernel,
    strip_start,
)


@triton.constexpr_function
def entries_in(table, index):
    return len(table[index])


@triton.constexpr_function
def look_up(table, i, j, k):
    """Inside a kernel, Triton 3.6 can neither index that deep nor take the length of a row."""
    return table[i][j][k]


@triton.jit
def _merged_taps(entries, scale, GROUPS: tl.constexpr):
    weights = ()
    for group in tl.static_range(len(GROUPS)):
        weight = entries[GROUPS[group][0]]
        for member in tl.static_range(1, entries_in(GROUPS, group)):
            weight += entries[GROUPS[group][member]]
        weights += (weight * tl.cast(scale, tl.float32),)
    return weights


@triton.jit
def _pooling_shares(entries, lanes, height, width, COLUMNS: tl.constexpr):
    """For each row of bins and each of the strip's columns in turn, what the pooled kernel's gradient gives to it."""
    shares = ()
    for i in tl.static_range(BINS):
        for k in tl.static_range(COLUMNS):
            share = tl.zeros(lanes.index.shape, tl.float32)
            for j in tl.static_range(BINS):
                share += entries[i * BINS + j] * bin_weight(lanes.first_column + k, j, width)
            shares += (share / bin_span(i, height)[1],)
    return shares


@triton.jit
def _paired(firsts, seconds):
    pairs = ()
    for index in tl.static_range(len(firsts)):
        pairs += (pair_of(firsts[index], seconds[index]),)
    return pairs


@triton.jit
def _add_tap_row(total, pixels, weights, TAP_ROWS: tl.constexpr, DOWN: tl.constexpr):
    """Pairs sum a row of taps apart, which halves their error. The first row has nothing to be added to."""
    APART: tl.constexpr = total.dtype == tl.int32 and DOWN > 0 and entries_in(TAP_ROWS, DOWN) > 0
    part = tl.zeros_like(total) if APART else total
    for t in tl.static_range(entries_in(TAP_ROWS, DOWN)):
        pixel = pixels[len(TAP_ROWS) // 2 + look_up(TAP_ROWS, DOWN, t, 0)]
        part = fma(pixel, weights[look_up(TAP_ROWS, DOWN, t, 1)], part)
    return fma(part, tl.full(part.shape, ONES, tl.int32), total) if APART else part


@stencil_kernel
def dynamic_conv_march(
    x, out, kernel, pooled_grad, scale, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    SIZE: tl.constexpr, REACH: tl.constexpr, GROUPS: tl.constexpr, TAP_ROWS: tl.constexpr, PLANES: tl.constexpr,
):  # fmt: skip
    """out = scale * sum of taps * shifted x, plus, given `pooled_grad`, the gradient that the pooling sends back.

    A lane keeps a running sum for each of the 2 * REACH output rows that an input row can still reach. So every
    pixel is loaded once for all dilations, and taps that land on the same pixel cost one multiply-add.
    """
    lanes = find_lanes(channels, height, width, rows, REACH, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, out_start = strip_start(x, lanes), strip_start(out, lanes)
    ENTRIES: tl.constexpr = PLANES * SIZE * SIZE
    entries = load_taps(kernel + lanes.batch * channels * ENTRIES, lanes, ENTRIES)
    weights = _merged_taps(entries, scale, GROUPS)
    if PLANES == 2:
        weights = _paired(weights, _merged_taps(entries[SIZE * SIZE :], scale, GROUPS))
    if pooled_grad is not None:
        entries = load_taps(pooled_grad + lanes.batch * channels * ENTRIES, lanes, ENTRIES)
        shares = _pooling_shares(entries, lanes, height, width, COLUMNS)
        if PLANES == 2:
            shares = _paired(shares, _pooling_shares(entries[SIZE * SIZE :], lanes, height, width, COLUMNS))
        row_spans = ()  # In steps.
        for i in tl.static_range(BINS):
            span = bin_span(i, height)
            row_spans += ((span[0] - lanes.first_row + REACH, span[1]),)
    zeros = zero_row(lanes, COLUMNS, weights[0].dtype)
    running = ()
    for _ in tl.static_range(2 * REACH):
        running += (zeros,)

    # A single band starts at the top of the map, with nothing above it to read.
    top = tl.where(rows < height, -REACH, 0)
    next_row = load_row(x, x_start, top, lanes, REACH, COLUMNS)
    for first_step in range(top, rows + REACH, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            row, next_row = next_row, load_row(x, x_start, step + 1, lanes, REACH, COLUMNS)
            sums, updated = running + (zeros,), ()
            for age in tl.static_range(2 * REACH + 1):
                columns = ()
                for j in tl.static_range(COLUMNS):
                    columns += (_add_tap_row(sums[age][j], row[j:], weights, TAP_ROWS, 2 * REACH - age),)
                updated += (columns,)
            finished, running = updated[0], updated[1:]

            if pooled_grad is not None:
                for i in tl.static_range(BINS):
                    in_bin = one_where(in_span(step, row_spans[i]), zeros[0].dtype)
                    columns = ()
                    for j in tl.static_range(COLUMNS):
                        columns += (fma(in_bin, shares[i * COLUMNS + j], finished[j]),)
                    finished = columns
            store_row(out, out_start, step - REACH, lanes, finished)


def divide(
    name: str, plan: TapPlan, maps: Sequence[Tensor], may_pair: bool = True, crowded: bool = False
) -> tuple[Strips, list[MapView | None], int]:
    """The strips, the maps as the kernel takes them, and the planes in a lane."""
    # The configs fill the registers at the paper's reach and kernel size. Its taps also bound the pairs' error.
    narrow = plan.reach > 8 or len(plan.offsets) > 41
    pairs = channel_pairs(*maps) if may_pair and not narrow else None
    taken = pairs or maps
    return Strips(name, taken[0], narrow, crowded), [map_view(x) for x in taken], 2 if pairs else 1


def convolve(x: Tensor, out: Tensor, kernel: Tensor, pooled_grad: Tensor | None, plan: TapPlan, scale: float) -> None:
    strips, views, planes = divide("dynamic_conv_march", plan, (x, out))
    tables = {"SIZE": plan.size, "REACH": plan.reach, "GROUPS": plan.groups, "TAP_ROWS": plan.rows}
    strips.launch(dynamic_conv_march, *views, kernel, pooled_grad, scale, **tables, PLANES=planes)
