"""The dynamic convolution without the tensor cores, for any layout, dtype and reach. See `frames.strips` for lanes.

57 taps in float32 take twice as long as an H100 needs for the bytes. So a lane of a channels-last bfloat16 map takes
two channels, as `frames.bfloat16` pairs. Each such step rounds, so sums are kept short: see the kernels.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.dynamic_conv.pooling import BINS, bin_span, bin_weight, in_span
from fusedops.dynamic_conv.taps import TapPlan
from fusedops.frames.bfloat16 import ONES, channel_pairs, fma, halves, one_where, pair_of
from fusedops.frames.reduce import sum_into
from fusedops.frames.rows import load_row, store_row, zero_row
from fusedops.frames.strips import (
    MapView,
    Strips,
    find_lanes,
    load_taps,
    map_view,
    stencil_kernel,
    store_sums,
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


@triton.jit
def _add_to_entries(sums, groups, USERS: tl.constexpr, HALF: tl.constexpr):
    """Add to each kernel entry's sum those of the groups that it is in: of one HALF, if they are pairs."""
    updated = ()
    for entry in tl.static_range(len(USERS)):
        total = sums[entry]
        for user in tl.static_range(entries_in(USERS, entry)):
            total += groups[USERS[entry][user]] if HALF is None else halves(groups[USERS[entry][user]])[HALF]
        updated += (total,)
    return updated


@stencil_kernel
def dynamic_conv_march_taps(
    grad, x, partials, scale, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    REACH: tl.constexpr, OFFSETS: tl.constexpr, USERS: tl.constexpr, PLANES: tl.constexpr,
):  # fmt: skip
    """Each lane's partial sums towards the kernel's gradient, scale * sum of grad * shifted x.

    The lane keeps its columns of `grad` for the rows within reach, and streams the wide rows of x past them.
    Pairs start anew on each trip, and are added to float32 sums at its end.
    """
    lanes = find_lanes(channels, height, width, rows, REACH, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, grad_start = strip_start(x, lanes), strip_start(grad, lanes)
    window = ()
    for above in tl.static_range(-REACH, REACH + 1):
        window += (load_row(grad, grad_start, above, lanes, 0, COLUMNS),)
    totals = zero_row(lanes, len(OFFSETS) if PLANES == 1 else 2 * len(USERS))

    next_row = load_row(x, x_start, 0, lanes, REACH, COLUMNS)
    for first_step in range(0, rows, UNROLL):
        groups = totals if PLANES == 1 else zero_row(lanes, len(OFFSETS), tl.int32)
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            if PLANES == 2 and unrolled % 2 == 0:
                tl.debug_barrier()  # Else ptxas starts all of a trip's loads at once, and spills.
            row, next_row = next_row, load_row(x, x_start, step + 1, lanes, REACH, COLUMNS, OWNED_ONLY=True)
            next_grad = load_row(grad, grad_start, step + REACH + 1, lanes, 0, COLUMNS)
            updated = ()
            for group in tl.static_range(len(OFFSETS)):
                total = groups[group]
                for t in tl.static_range(entries_in(OFFSETS, group)):
                    for j in tl.static_range(COLUMNS):
                        total = fma(
                            window[REACH - look_up(OFFSETS, group, t, 0)][j],
                            row[REACH + j + look_up(OFFSETS, group, t, 1)],
                            total,
                        )
                updated += (total,)
            groups, window = updated, window[1:] + (next_grad,)
        if PLANES == 1:
            totals = groups
        else:
            totals = _add_to_entries(totals, groups, USERS, 0) + _add_to_entries(totals[len(USERS) :], groups, USERS, 1)

    if PLANES == 1:
        totals = _add_to_entries(zero_row(lanes, len(USERS)), totals, USERS, None)
    sums = ()
    for entry in tl.static_range(len(totals)):
        sums += (totals[entry] * tl.cast(scale, tl.float32),)
    store_sums(partials, lanes, sums)


def _lanes(name: str, plan: TapPlan, *maps: Tensor) -> tuple[Strips, list[MapView | None], int]:
    """The strips, the maps as the kernel takes them, and the planes in a lane."""
    # The configs fill the registers at the paper's reach and kernel size. Its taps also bound the pairs' error.
    narrow = plan.reach > 8 or len(plan.offsets) > 41
    pairs = None if narrow else channel_pairs(*maps)
    taken = pairs or maps
    return Strips(name, taken[0], narrow), [map_view(x) for x in taken], 2 if pairs else 1


def convolve(x: Tensor, out: Tensor, kernel: Tensor, pooled_grad: Tensor | None, plan: TapPlan, scale: float) -> None:
    strips, views, planes = _lanes("dynamic_conv_march", plan, x, out)
    tables = {"SIZE": plan.size, "REACH": plan.reach, "GROUPS": plan.groups, "TAP_ROWS": plan.rows}
    strips.launch(dynamic_conv_march, *views, kernel, pooled_grad, scale, **tables, PLANES=planes)


def kernel_gradient(grad: Tensor, x: Tensor, grad_kernel: Tensor, plan: TapPlan, scale: float) -> None:
    strips, (x_view, grad_view), planes = _lanes("dynamic_conv_march_taps", plan, x, grad)
    partials = strips.partial_sums(planes * plan.size**2)
    tables = {"REACH": plan.reach, "OFFSETS": plan.offsets, "USERS": plan.users}
    strips.launch(dynamic_conv_march_taps, grad_view, x_view, partials, scale, **tables, PLANES=planes)
    sum_into((partials, grad_kernel.view(len(x), 1, *partials.shape[2:])))
