"""The dynamic convolution on the float32 units, for any layout, dtype and reach. See `frames.strips` for lanes."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.dynamic_conv.pooling import BINS, bin_span, in_span
from fusedops.dynamic_conv.taps import TapPlan
from fusedops.frames.reduce import sum_into
from fusedops.frames.rows import load_row, store_row, zero_row
from fusedops.frames.strips import Strips, find_lanes, load_taps, map_view, stencil_kernel, store_sums, strip_start


@triton.constexpr_function
def entries_in(table, index):
    return len(table[index])


@triton.constexpr_function
def look_up(table, i, j, k):
    """Inside a kernel, Triton 3.6 can neither index that deep nor take the length of a row."""
    return table[i][j][k]


@triton.jit
def _pooling_shares(pooled_grad, lanes, channels, height, width, COLUMNS: tl.constexpr):
    """For each row of bins, what the pooled kernel's gradient gives to each of the strip's columns."""
    entries = load_taps(pooled_grad + lanes.batch * channels * (BINS * BINS), lanes, BINS * BINS)
    shares, row_spans = (), ()
    for i in tl.static_range(BINS):
        row_spans += (bin_span(i, height),)
        columns = zero_row(lanes, COLUMNS)
        for j in tl.static_range(BINS):
            span = bin_span(j, width)
            share = entries[i * BINS + j] * (1 / (span[1] * row_spans[i][1]).to(tl.float32))
            updated = ()
            for k in tl.static_range(COLUMNS):
                updated += (columns[k] + tl.where(in_span(lanes.first_column + k, span), share, 0.0),)
            columns = updated
        shares += (columns,)
    return shares, row_spans


@stencil_kernel
def dynamic_conv_march(
    x, out, kernel, pooled_grad, scale, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    SIZE: tl.constexpr, REACH: tl.constexpr, GROUPS: tl.constexpr, TAP_ROWS: tl.constexpr,
):  # fmt: skip
    """out = scale * sum of taps * shifted x, plus, given `pooled_grad`, the gradient that the pooling sends back.

    A lane keeps a running sum for each of the 2 * REACH output rows that an input row can still reach. So every
    pixel is loaded once for all dilations, and taps that land on the same pixel cost one multiply-add.
    """
    lanes = find_lanes(channels, height, width, rows, REACH, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, out_start = strip_start(x, lanes), strip_start(out, lanes)
    entries = load_taps(kernel + lanes.batch * channels * (SIZE * SIZE), lanes, SIZE * SIZE)
    weights = ()
    for group in tl.static_range(len(GROUPS)):
        weight = entries[GROUPS[group][0]]
        for member in tl.static_range(1, entries_in(GROUPS, group)):
            weight += entries[GROUPS[group][member]]
        weights += (weight * tl.cast(scale, tl.float32),)
    if pooled_grad is not None:
        shares, row_spans = _pooling_shares(pooled_grad, lanes, channels, height, width, COLUMNS)
    zeros = zero_row(lanes, COLUMNS)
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
                    total = sums[age][j]
                    for t in tl.static_range(entries_in(TAP_ROWS, 2 * REACH - age)):
                        pixel = row[REACH + j + look_up(TAP_ROWS, 2 * REACH - age, t, 0)]
                        total = tl.fma(pixel, weights[look_up(TAP_ROWS, 2 * REACH - age, t, 1)], total)
                    columns += (total,)
                updated += (columns,)
            finished, running = updated[0], updated[1:]

            if pooled_grad is not None:
                for i in tl.static_range(BINS):
                    in_bin = in_span(lanes.first_row + step - REACH, row_spans[i])
                    columns = ()
                    for j in tl.static_range(COLUMNS):
                        columns += (tl.where(in_bin, finished[j] + shares[i][j], finished[j]),)
                    finished = columns
            store_row(out, out_start, step - REACH, lanes, finished)


@stencil_kernel
def dynamic_conv_march_taps(
    grad, x, partials, scale, channels, height, width, rows,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, GRAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, UNROLL: tl.constexpr,
    REACH: tl.constexpr, OFFSETS: tl.constexpr, USERS: tl.constexpr,
):  # fmt: skip
    """Each lane's partial sums towards the kernel's gradient, scale * sum of grad * shifted x.

    The lane keeps its columns of `grad` for the rows within reach, and streams the wide rows of x past them.
    """
    lanes = find_lanes(channels, height, width, rows, REACH, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, grad_start = strip_start(x, lanes), strip_start(grad, lanes)
    window = ()
    for above in tl.static_range(-REACH, REACH + 1):
        window += (load_row(grad, grad_start, above, lanes, 0, COLUMNS),)
    totals = zero_row(lanes, len(OFFSETS))

    next_row = load_row(x, x_start, 0, lanes, REACH, COLUMNS)
    for first_step in range(0, rows, UNROLL):
        for unrolled in tl.static_range(UNROLL):
            step = first_step + unrolled
            row, next_row = next_row, load_row(x, x_start, step + 1, lanes, REACH, COLUMNS, OWNED_ONLY=True)
            next_grad = load_row(grad, grad_start, step + REACH + 1, lanes, 0, COLUMNS)
            updated = ()
            for group in tl.static_range(len(OFFSETS)):
                total = totals[group]
                for t in tl.static_range(entries_in(OFFSETS, group)):
                    for j in tl.static_range(COLUMNS):
                        total = tl.fma(
                            window[REACH - look_up(OFFSETS, group, t, 0)][j],
                            row[REACH + j + look_up(OFFSETS, group, t, 1)],
                            total,
                        )
                updated += (total,)
            totals, window = updated, window[1:] + (next_grad,)

    sums = ()
    for entry in tl.static_range(len(USERS)):
        entry_total = tl.zeros((LANES,), tl.float32)
        for user in tl.static_range(entries_in(USERS, entry)):
            entry_total += totals[USERS[entry][user]]
        sums += (entry_total * tl.cast(scale, tl.float32),)
    store_sums(partials, lanes, sums)


def _strips(name: str, x: Tensor, plan: TapPlan) -> Strips:
    # The configs fill the registers at the paper's reach and kernel size.
    return Strips(name, x, narrow=plan.reach > 8 or len(plan.offsets) > 41)


def convolve(x: Tensor, out: Tensor, kernel: Tensor, pooled_grad: Tensor | None, plan: TapPlan, scale: float) -> None:
    tables = {"SIZE": plan.size, "REACH": plan.reach, "GROUPS": plan.groups, "TAP_ROWS": plan.rows}
    arguments = (map_view(x), map_view(out), kernel, pooled_grad, scale)
    _strips("dynamic_conv_march", x, plan).launch(dynamic_conv_march, *arguments, **tables)


def kernel_gradient(grad: Tensor, x: Tensor, grad_kernel: Tensor, plan: TapPlan, scale: float) -> None:
    strips = _strips("dynamic_conv_march_taps", x, plan)
    partials = strips.partial_sums(plan.size**2)
    tables = {"REACH": plan.reach, "OFFSETS": plan.offsets, "USERS": plan.users}
    strips.launch(dynamic_conv_march_taps, map_view(grad), map_view(x), partials, scale, **tables)
    sum_into((partials, grad_kernel.flatten(2)[:, None]))
