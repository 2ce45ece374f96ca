"""Scaling thermal frames of any depth to [0, 1]."""

import math
from collections.abc import Sequence

import numpy as np

Range = tuple[float, float]

EIGHT_BITS = (0, 255)
_ABSOLUTE_ZERO = -273.15
_RIM = 3  # pixels over which a warp's filter blends the fill into the scene


def _median_of_three(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    larger = np.maximum(a, b)
    return np.maximum(np.minimum(a, b), np.minimum(larger, c, out=larger), out=larger)


def _smoothed(frame: np.ndarray) -> np.ndarray:
    """Medians over 3x3, so one pixel smaller all round."""
    rows = _median_of_three(frame[:-2], frame[1:-1], frame[2:])
    return _median_of_three(rows[:, :-2], rows[:, 1:-1], rows[:, 2:])


def _extremes(values: np.ndarray) -> Range:
    return float(values.min()), float(values.max())


def _range_without_specks(frame: np.ndarray, smooth: np.ndarray, skipped: np.ndarray | None) -> Range:
    """The coldest and hottest values, less lone dead or stuck pixels.

    Percentiles would also discard those, but with them the few hot pixels of a distant person.
    """
    values = frame if skipped is None else frame[~skipped]
    coldest, hottest = _extremes(values)
    if skipped is not None:
        smooth = smooth[~_widened(skipped, 1)[1:-1, 1:-1]]
    low, high = _extremes(smooth) if smooth.size else (0, 0)
    least, most = max(2 * low - high, coldest), min(2 * high - low, hottest)
    if high == low or (least, most) == (coldest, hottest):
        return coldest, hottest
    return _extremes(values[(values >= values.dtype.type(least)) & (values <= values.dtype.type(most))])


def _widened(mask: np.ndarray, pixels: int) -> np.ndarray:
    for axis in (0, 1):
        source, mask = mask.swapaxes(0, axis), mask.copy()
        view = mask.swapaxes(0, axis)
        for shift in range(1, pixels + 1):
            view[shift:] |= source[:-shift]
            view[:-shift] |= source[shift:]
    return mask


def _gap_of_fill(frame: np.ndarray, value: float) -> float | None:
    """How many of the scene's spans away an extreme value must lie to mean "no data", if it can mean that."""
    if value == 0 or not _ABSOLUTE_ZERO <= value < 1e30:
        return 0.25
    in_corner = (frame[[0, 0, -1, -1], [0, -1, 0, -1]] == value).any()
    # An unmarked value that covers most of a frame is its background.
    return 1 if value in (32767, 65535) or (in_corner and np.mean(frame == value) < 0.5) else None


def _range_beside(frame: np.ndarray, smooth: np.ndarray, holes: np.ndarray) -> Range | None:
    """The range outside `holes`, and outside their rim too if that is blended with them."""
    rim = _widened(holes, _RIM)
    if rim.all():
        return None
    (low, high), (inner_low, inner_high) = (_range_without_specks(frame, smooth, mask) for mask in (holes, rim))
    return (low, high) if high - low < 1.25 * (inner_high - inner_low) else (inner_low, inner_high)


def scene_range(frame: np.ndarray) -> Range:
    """The coldest and hottest values of a frame, less its specks and what stands for "no data"."""
    unknown = ~np.isfinite(frame) if frame.dtype.kind == "f" else None
    if unknown is None or not unknown.any():
        unknown = None
    elif unknown.all():
        return 0, 0
    extremes = _extremes(frame if unknown is None else frame[~unknown])
    smooth = _smoothed(frame)
    # A stuck pixel or a second kind of fill may lie beyond a border's value.
    suspects = {*extremes, *(_extremes(smooth) if smooth.size else ())} | ({0.0} if extremes[0] < 0 else set())
    corners = frame[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()
    suspects |= {value for value in corners if corners.count(value) > 1}
    fills = {value: gap for value in suspects if math.isfinite(value) and (gap := _gap_of_fill(frame, value))}
    while fills:
        holes = np.logical_or.reduce([frame == value for value in fills])
        low, high = _range_beside(frame, smooth, holes if unknown is None else holes | unknown) or (0, 0)
        apart = {value: gap for value, gap in fills.items() if max(low - value, value - high) > gap * (high - low) > 0}
        if apart == fills:
            return low, high
        fills = apart
    return _range_without_specks(frame, smooth, unknown)


def range_fault(pixels: np.ndarray, bounds: Sequence[float] | None) -> str | None:
    """Why `bounds` are not those of this frame's camera."""
    if bounds is None or (pixels.dtype == np.uint8 and tuple(bounds) == EIGHT_BITS):
        return None
    named = f"the thermal range {bounds[0]:g} to {bounds[1]:g}"
    if pixels.dtype == np.uint8:
        return f"{named} can't apply to 8-bit pixels; --thermal-range 0 255 takes them as they are"
    low, high = scene_range(pixels)
    if high < bounds[0] or low > bounds[1]:
        return f"{named} misses every pixel: they run from {low:g} to {high:g}; give another --thermal-range"
    return None


def _is_widened(pixels: np.ndarray) -> bool:
    """Whether this is an 8-bit picture in 16 bits. One row settles it for most frames."""
    return pixels.dtype.kind == "u" and not (pixels[len(pixels) // 2] % 257).any() and not (pixels % 257).any()


def to_unit_range(pixels: np.ndarray, bounds: Sequence[float] | None = None) -> np.ndarray:
    """8-bit pixels are divided by 255. Deeper ones are stretched from `bounds`, by default the scene's own."""
    frame = pixels.astype(np.float32)
    if pixels.dtype == np.uint8:
        return frame / 255
    if bounds is None:
        bounds = (0, 65535) if _is_widened(pixels) else scene_range(pixels)
    low, high = map(float, bounds)
    if pixels.dtype.kind == "f":
        frame[~np.isfinite(frame)] = low
    np.clip(frame, low, high, out=frame)
    frame -= np.float32(low)
    frame /= np.float32(high) - np.float32(low) or 1
    return frame
