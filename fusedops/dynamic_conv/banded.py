"""The dynamic convolution on the tensor cores, for contiguous 16-bit maps and a reach of at most 8.

Along a row, a convolution is a product with a banded matrix: 32 input columns give the 16 in their middle. A plane is
cut into *segments* of 16 columns and ROWS rows, and a tile is the same row of 16 segments. Shifting by a row then
means taking another tile, so each input row is loaded once and meets the banded matrix of every row offset.
One warp owns a plane or part of one, and so needs no barriers between warps.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.dynamic_conv.marching import entries_in, look_up
from fusedops.dynamic_conv.pooling import BINS, bin_weight
from fusedops.dynamic_conv.taps import TapPlan
from fusedops.frames.strips import map_view
from fusedops.runtime import configs
from fusedops.runtime.launch import ceil_div, launch, register_limit

SEGMENTS = tl.constexpr(16)
COLUMNS = tl.constexpr(16)
HALO = tl.constexpr(8)

# Below this, building a plane's matrices costs more than the marching kernels do.
SMALLEST_PLANE = 512


def suits(plan: TapPlan, *maps: Tensor) -> bool:
    height, width = maps[0].shape[2:]
    row_offsets = sum(bool(taps) for taps in plan.rows)
    return (
        all(x.element_size() == 2 and x.stride(3) == 1 for x in maps)
        and plan.reach <= HALO.value
        and row_offsets <= 9
        and height * width >= SMALLEST_PLANE
    )


@triton.jit
def _segments(tile, width, ROWS: tl.constexpr):
    """The first row and column of a tile's segments."""
    segment = tile * SEGMENTS + tl.arange(0, SEGMENTS)
    strips = (width + COLUMNS - 1) // COLUMNS
    return segment // strips * ROWS, segment % strips * COLUMNS


@triton.jit
def _address(view, plane, top, left, channels, height, width, MARGIN: tl.constexpr):
    """The pointers of each segment's first row, MARGIN columns wider each side, and each column's count of rows."""
    column = left[:, None] + tl.arange(0, COLUMNS + 2 * MARGIN)[None, :] - MARGIN
    start = (plane // channels).to(tl.int64) * view.batch + (plane % channels).to(tl.int64) * view.channel
    rows = (start + top.to(tl.int64) * view.row) // view.align * view.align
    inside = (column >= 0) & (column < width // view.align * view.align)
    return view.pointer + rows[:, None] + column, tl.where(inside, height, 0).to(tl.uint32)


@triton.jit
def _row(view, address, top, STEP: tl.constexpr):
    pointers = address[0] + tl.cast(view.row // view.align * view.align, tl.int64) * STEP
    return pointers, (top[:, None] + STEP).to(tl.uint32) < address[1]


@triton.jit
def _pooling_shares(pooled_grad, left, width):
    """For each row of bins, what the pooled kernel's gradient gives to each column, summed over those rows."""
    column = left[:, None] + tl.arange(0, COLUMNS)[None, :]
    weights, shares = (), ()
    for j in tl.static_range(BINS):
        weights += (bin_weight(column, j, width),)
    for i in tl.static_range(BINS):
        share = tl.load(pooled_grad + i * BINS) * weights[0]
        for j in tl.static_range(1, BINS):
            share += tl.load(pooled_grad + i * BINS + j) * weights[j]
        shares += (share,)
    return shares


@triton.jit(do_not_specialize=["height", "width", "tiles", "tiles_each"])
def dynamic_conv_banded(
    x, out, kernel, pooled_grad, scale, channels, height, width, tiles, tiles_each,
    ROWS: tl.constexpr, AHEAD: tl.constexpr,
    SIZE: tl.constexpr, REACH: tl.constexpr, GROUPS: tl.constexpr, TAP_ROWS: tl.constexpr,
):  # fmt: skip
    """out = scale * sum over row offsets of shifted x @ banded taps, plus the pooling's gradient if one is given.

    The banded matrices stay in registers for all of a program's tiles. Loads run AHEAD rows before their use.
    """
    parts = tl.cdiv(tiles, tiles_each)
    plane, first_tile = tl.program_id(0) // parts, tl.program_id(0) % parts * tiles_each
    entries = kernel + plane.to(tl.int64) * (SIZE * SIZE)
    offset = tl.arange(0, COLUMNS + 2 * HALO)[:, None] - HALO - tl.arange(0, COLUMNS)[None, :]
    banded = ()
    for down in tl.static_range(2 * REACH + 1):
        matrix = tl.zeros(offset.shape, tl.float32)
        for t in tl.static_range(entries_in(TAP_ROWS, down)):
            weight = 0.0
            for member in tl.static_range(entries_in(GROUPS, look_up(TAP_ROWS, down, t, 1))):
                weight += tl.load(entries + GROUPS[look_up(TAP_ROWS, down, t, 1)][member]).to(tl.float32)
            matrix = tl.where(offset == look_up(TAP_ROWS, down, t, 0), weight, matrix)
        banded += (matrix.to(x.pointer.dtype.element_ty),)

    for tile in range(first_tile, tl.minimum(first_tile + tiles_each, tiles)):
        top, left = _segments(tile, width, ROWS)
        source = _address(x, plane, top, left, channels, height, width, HALO)
        target = _address(out, plane, top, left, channels, height, width, 0)
        sums, loaded = (), ()
        for _ in tl.static_range(ROWS):
            sums += (tl.zeros((SEGMENTS, COLUMNS), tl.float32),)
        for step in tl.static_range(ROWS + 2 * REACH + AHEAD):
            if step < ROWS + 2 * REACH:
                pointers, mask = _row(x, source, top, step - REACH)
                loaded += (tl.load(pointers, mask, 0.0),)
            updated = ()
            for p in tl.static_range(ROWS):
                total = sums[p]
                if step - AHEAD - p >= 0 and step - AHEAD - p <= 2 * REACH:
                    if entries_in(TAP_ROWS, step - AHEAD - p) > 0:
                        total = tl.dot(loaded[step - AHEAD], banded[step - AHEAD - p], total)
                updated += (total,)
            sums = updated

        if pooled_grad is not None:
            shares = _pooling_shares(pooled_grad + plane.to(tl.int64) * (BINS * BINS), left, width)
        for p in tl.static_range(ROWS):
            result = sums[p] * tl.cast(scale, tl.float32)
            if pooled_grad is not None:
                for i in tl.static_range(BINS):
                    result += shares[i] * bin_weight(top + p, i, height)[:, None]
            targets, inside = _row(out, target, top, p)
            tl.store(targets, result, inside)


@triton.jit(do_not_specialize=["height", "width", "tiles"])
def dynamic_conv_banded_taps(
    grad, x, grad_kernel, scale, channels, height, width, tiles,
    ROWS: tl.constexpr, AHEAD: tl.constexpr,
    SIZE: tl.constexpr, REACH: tl.constexpr, DILATIONS: tl.constexpr, TAP_ROWS: tl.constexpr,
):  # fmt: skip
    """The kernel's gradient for one whole plane, so that there are no partial sums.

    For each row offset, grad^T @ shifted x pairs every output column with every input column near it. A tap's
    gradient is the sum along one diagonal of that product.
    """
    plane = tl.program_id(0)
    products = ()
    for _ in tl.static_range(2 * REACH + 1):
        products += (tl.zeros((COLUMNS, COLUMNS + 2 * HALO), tl.float32),)

    for tile in range(tiles):
        top, left = _segments(tile, width, ROWS)
        source = _address(x, plane, top, left, channels, height, width, HALO)
        incoming = _address(grad, plane, top, left, channels, height, width, 0)
        grads, loaded = (), ()
        for p in tl.static_range(ROWS):
            grad_pointers, grad_mask = _row(grad, incoming, top, p)
            grads += (tl.trans(tl.load(grad_pointers, grad_mask, 0.0)),)
        for step in tl.static_range(ROWS + 2 * REACH + AHEAD):
            if step < ROWS + 2 * REACH:
                pointers, mask = _row(x, source, top, step - REACH)
                loaded += (tl.load(pointers, mask, 0.0),)
            updated = ()
            for down in tl.static_range(2 * REACH + 1):
                total = products[down]
                if entries_in(TAP_ROWS, down) > 0 and step - AHEAD - down >= 0 and step - AHEAD - down < ROWS:
                    total = tl.dot(grads[step - AHEAD - down], loaded[step - AHEAD], total)
                updated += (total,)
            products = updated

    across = tl.arange(0, 8)
    steps = tl.minimum(across, SIZE - 1)[None, :] - SIZE // 2
    for i in tl.static_range(SIZE):
        diagonals = tl.zeros((COLUMNS, 8), tl.float32)
        for d in tl.static_range(len(DILATIONS)):
            columns = tl.arange(0, COLUMNS)[:, None] + HALO + steps * DILATIONS[d]
            diagonals += tl.gather(products[REACH + (i - SIZE // 2) * DILATIONS[d]], columns, 1)
        row = tl.sum(diagonals, 0) * tl.cast(scale, tl.float32)
        tl.store(grad_kernel + (plane.to(tl.int64) * SIZE + i) * SIZE + across, row, across < SIZE)


def _tiling(name: str, x: Tensor, plan: TapPlan) -> tuple[configs.Config, int, dict[str, Any]]:
    config = configs.config(f"{name}/contiguous/16", x)
    segments = ceil_div(x.shape[2], config["rows"]) * ceil_div(x.shape[3], COLUMNS.value)
    options = {"ROWS": config["rows"], "AHEAD": config["ahead"], "num_warps": 1, "num_stages": config["stages"]}
    options |= register_limit(x.device, 1, config.get("registers"))
    tables = {"SIZE": plan.size, "REACH": plan.reach, "TAP_ROWS": plan.rows}
    return config, ceil_div(segments, SEGMENTS.value), options | tables


def convolve(x: Tensor, out: Tensor, kernel: Tensor, pooled_grad: Tensor | None, plan: TapPlan, scale: float) -> None:
    config, tiles, options = _tiling("dynamic_conv_banded", x, plan)
    parts = ceil_div(tiles, config["tiles"])
    tiles_each = ceil_div(tiles, parts)
    programs = len(x) * x.shape[1] * ceil_div(tiles, tiles_each)
    arguments = (map_view(x), map_view(out), kernel, pooled_grad, scale, *x.shape[1:], tiles, tiles_each)
    launch(dynamic_conv_banded, programs, x.device, *arguments, GROUPS=plan.groups, **options)


def kernel_gradient(grad: Tensor, x: Tensor, grad_kernel: Tensor, plan: TapPlan, scale: float) -> None:
    _, tiles, options = _tiling("dynamic_conv_banded_taps", x, plan)
    arguments = (map_view(grad), map_view(x), grad_kernel, scale, *x.shape[1:], tiles)
    launch(dynamic_conv_banded_taps, len(x) * x.shape[1], x.device, *arguments, DILATIONS=plan.dilations, **options)
