"""The warp as one kernel, from integer frames to the normalised channels-last input.

An output pixel is the tent-weighted mean of the frame's pixels around the place that its tile's map sends it to. A
program owns a small block of one sample, and visits the tiles that reach into it: usually one. So a tile's numbers and
its tap counts are scalars, and neighbouring threads read neighbouring bytes.
"""

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from fusedet.data.planes import white
from fusedet.training.augment import table
from fusedet.training.augment.draw import TILES
from fusedops.runtime.launch import ceil_div, launch, next_power_of_2, register_limit

BLOCK_ROWS, BLOCK_COLUMNS, WARPS = 8, 32, 4

FRAME, WINDOW, INVERSE, COLOUR = map(tl.constexpr, (table.FRAME, table.WINDOW, table.INVERSE, table.COLOUR))
PLANES, PER_PLANE = tl.constexpr(table.PLANES), tl.constexpr(table.PER_PLANE)
LENGTH, REACH, OFFSET, SHOWN = map(tl.constexpr, (table.LENGTH, table.REACH, table.OFFSET, table.SHOWN))
RED, GREEN, BLUE = map(tl.constexpr, table.LUMA)


@triton.jit
def _tent(index, centre, reach, length):
    return tl.where(index < length, tl.maximum(reach - tl.abs(index + 0.5 - centre), 0.0), 0.0)


@triton.jit
def _unit(value):
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _filtered(plane, fields, frame, u, v, inside, COLOURED: tl.constexpr):
    """Three channels in [0, 1], of which a plane that isn't `COLOURED` fills the first."""
    pixels, rows, columns, full_scale = plane
    STEP: tl.constexpr = 3 if COLOURED else 1
    width, height = tl.load(fields + LENGTH), tl.load(fields + LENGTH + 1)
    reach_x, reach_y = tl.load(fields + REACH), tl.load(fields + REACH + 1)
    x, y = _unit(u + tl.load(fields + OFFSET)) * width, _unit(v + tl.load(fields + OFFSET + 1)) * height
    left, top = tl.maximum(tl.floor(x - reach_x + 0.5), 0.0), tl.maximum(tl.floor(y - reach_y + 0.5), 0.0)
    pixels += frame.to(tl.int64) * rows * columns * STEP
    corner = (top.to(tl.int32) * columns + left.to(tl.int32)) * STEP
    first, second, third, weights = tl.zeros_like(u), tl.zeros_like(u), tl.zeros_like(u), tl.zeros_like(u)
    for down in range(tl.ceil(2 * reach_y).to(tl.int32)):
        row_weight = tl.where(inside, _tent(top + down, y, reach_y, height), 0.0)
        for across in range(tl.ceil(2 * reach_x).to(tl.int32)):
            weight = row_weight * _tent(left + across, x, reach_x, width)
            tap = pixels + (corner + (down * columns + across) * STEP)
            weights += weight
            first += weight * tl.load(tap, weight > 0, other=0).to(tl.float32)
            if COLOURED:
                second += weight * tl.load(tap + 1, weight > 0, other=0).to(tl.float32)
                third += weight * tl.load(tap + 2, weight > 0, other=0).to(tl.float32)
    scale = tl.load(fields + SHOWN) / (tl.maximum(weights, 1e-12) * full_scale)
    return first * scale, second * scale, third * scale


@triton.jit
def _recoloured(value, grey, saturation, gain):
    return _unit(_unit(grey + saturation * (value - grey)) * gain)


@triton.jit(do_not_specialize=["height", "width"])
def warp_frames(
    out,
    planes,
    tiles,
    mean,
    std,
    height,
    width,
    HAS_RGB: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    program = tl.program_id(0)
    sample, top, left = program // (across * down), program // across % down * ROWS, program % across * COLUMNS
    place, channel = tl.arange(0, ROWS * COLUMNS), tl.arange(0, LANES)[None, :]
    row, column = top + place // COLUMNS, left + place % COLUMNS
    x, y = column + 0.5, row + 0.5
    means = tl.load(mean + channel, channel < CHANNELS, other=0.0)
    values = means + tl.zeros((ROWS * COLUMNS, LANES), tl.float32)
    for index in range(TILES):
        tile = tiles + (sample * TILES + index) * (PLANES + len(planes) * PER_PLANE)
        x0, y0 = tl.load(tile + WINDOW), tl.load(tile + WINDOW + 1)
        x1, y1 = tl.load(tile + WINDOW + 2), tl.load(tile + WINDOW + 3)
        if (tl.maximum(x0, left) < tl.minimum(x1, left + COLUMNS)) & (tl.maximum(y0, top) < tl.minimum(y1, top + ROWS)):
            u = tl.load(tile + INVERSE) * x + tl.load(tile + INVERSE + 1) * y + tl.load(tile + INVERSE + 2)
            v = tl.load(tile + INVERSE + 3) * x + tl.load(tile + INVERSE + 4) * y + tl.load(tile + INVERSE + 5)
            inside = (x > x0) & (x < x1) & (y > y0) & (y < y1) & (tl.minimum(u, v) >= 0) & (tl.maximum(u, v) < 1)
            frame = tl.load(tile + FRAME)
            for plane in tl.static_range(len(planes)):
                fields = tile + PLANES + plane * PER_PLANE
                found = _filtered(planes[plane], fields, frame, u, v, inside, HAS_RGB and plane == 0)
                if HAS_RGB and plane == 0:
                    grey, saturation = found[0] * RED + found[1] * GREEN + found[2] * BLUE, tl.load(tile + COLOUR)
                    for part in tl.static_range(3):
                        value = _recoloured(found[part], grey, saturation, tl.load(tile + COLOUR + 1 + part))
                        values = tl.where(inside[:, None] & (channel == part), value[:, None], values)
                else:
                    values = tl.where(inside[:, None] & (channel == plane + 2 * HAS_RGB), found[0][:, None], values)
    values = (values - means) / tl.load(std + channel, channel < CHANNELS, other=1.0)
    pixel = (sample.to(tl.int64) * height + row) * width + column
    wanted = ((row < height) & (column < width))[:, None] & (channel < CHANNELS)
    tl.store(out + pixel[:, None] * CHANNELS + channel, values, wanted)


def warp_into(out: Tensor, planes: Mapping[str, Tensor], tiles: Tensor, mean: Tensor, std: Tensor) -> None:
    samples, channels, height, width = out.shape
    launch(
        warp_frames,
        samples * ceil_div(height, BLOCK_ROWS) * ceil_div(width, BLOCK_COLUMNS),
        out.device,
        out,
        tuple((plane, plane.shape[1], plane.shape[2], white(plane)) for plane in planes.values()),
        tiles,
        mean,
        std,
        height,
        width,
        HAS_RGB=int("rgb" in planes),
        CHANNELS=channels,
        LANES=next_power_of_2(channels),
        TILES=TILES,
        ROWS=BLOCK_ROWS,
        COLUMNS=BLOCK_COLUMNS,
        num_warps=WARPS,
        **register_limit(out.device, WARPS),
    )
