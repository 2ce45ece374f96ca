"""The gradient of the dynamic convolution's kernel, in the lanes of `marching.py`."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.dynamic_conv.marching import divide, entries_in, look_up
from fusedops.dynamic_conv.taps import TapPlan
from fusedops.frames.bfloat16 import fma, halves
from fusedops.frames.reduce import sum_into
from fusedops.frames.rows import load_row, zero_row
from fusedops.frames.strips import find_lanes, stencil_kernel, store_sums, strip_start


@triton.jit
def _add_products(totals, window, x_rows, OFFSETS: tl.constexpr, REACH: tl.constexpr):
    """Add to each group's total grad * x at its offsets. `window` has the rows of grad within reach of `x_rows`."""
    updated = ()
    for group in tl.static_range(len(OFFSETS)):
        total = totals[group]
        for t in tl.static_range(entries_in(OFFSETS, group)):
            for r in tl.static_range(len(x_rows)):
                grads = window[r + REACH - look_up(OFFSETS, group, t, 0)]
                pixels = x_rows[r][REACH + look_up(OFFSETS, group, t, 1) :]
                for j in tl.static_range(len(grads)):
                    total = fma(grads[j], pixels[j], total)
        updated += (total,)
    return updated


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
    Pairs are summed over one trip's rows only, a group at a time, and then added to float32 sums.
    """
    lanes = find_lanes(channels, height, width, rows, REACH, LANES, COLUMNS, GRAIN, CHANNELS_LAST)
    x_start, grad_start = strip_start(x, lanes), strip_start(grad, lanes)
    window = ()
    for above in tl.static_range(-REACH, REACH + 2 - PLANES):
        window += (load_row(grad, grad_start, above, lanes, 0, COLUMNS),)

    if PLANES == 1:
        groups = zero_row(lanes, len(OFFSETS))
        next_row = load_row(x, x_start, 0, lanes, REACH, COLUMNS)
        for first_step in range(0, rows, UNROLL):
            for unrolled in tl.static_range(UNROLL):
                step = first_step + unrolled
                row, next_row = next_row, load_row(x, x_start, step + 1, lanes, REACH, COLUMNS, OWNED_ONLY=True)
                next_grad = load_row(grad, grad_start, step + REACH + 1, lanes, 0, COLUMNS)
                groups, window = _add_products(groups, window, (row,), OFFSETS, REACH), window[1:] + (next_grad,)
        totals = _add_to_entries(zero_row(lanes, len(USERS)), groups, USERS, None)
    else:
        totals = zero_row(lanes, 2 * len(USERS))
        for first_step in range(0, rows, UNROLL):
            x_rows, grad_rows = (), window
            for unrolled in tl.static_range(UNROLL):
                x_rows += (load_row(x, x_start, first_step + unrolled, lanes, REACH, COLUMNS, OWNED_ONLY=True),)
                grad_rows += (load_row(grad, grad_start, first_step + unrolled + REACH, lanes, 0, COLUMNS),)
            pairs = _add_products(zero_row(lanes, len(OFFSETS), tl.int32), grad_rows, x_rows, OFFSETS, REACH)
            totals = _add_to_entries(totals, pairs, USERS, 0) + _add_to_entries(totals[len(USERS) :], pairs, USERS, 1)
            window = grad_rows[UNROLL:]

    sums = ()
    for entry in tl.static_range(len(totals)):
        sums += (totals[entry] * tl.cast(scale, tl.float32),)
    store_sums(partials, lanes, sums)


def kernel_gradient(grad: Tensor, x: Tensor, grad_kernel: Tensor, plan: TapPlan, scale: float, may_pair: bool) -> None:
    strips, (x_view, grad_view), planes = divide("dynamic_conv_march_taps", plan, (x, grad), may_pair, crowded=True)
    partials = strips.partial_sums(planes * plan.size**2)
    tables = {"REACH": plan.reach, "OFFSETS": plan.offsets, "USERS": plan.users}
    strips.launch(dynamic_conv_march_taps, grad_view, x_view, partials, scale, **tables, PLANES=planes)
    sum_into((partials, grad_kernel.view(len(x), 1, *partials.shape[2:])))
