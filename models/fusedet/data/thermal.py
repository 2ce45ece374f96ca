"""Scaling thermal frames of any depth to [0, 1]."""

from collections.abc import Sequence

import numpy as np


def _median_of_three(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _scene_range(frame: np.ndarray) -> tuple[float, float]:
    """The coldest and hottest values, less lone dead or stuck pixels.

    Percentiles would also discard those, but with them the few hot pixels of a distant person.
    """
    if min(frame.shape[:2]) >= 3:
        rows = _median_of_three(frame[:-2], frame[1:-1], frame[2:])
        smooth = _median_of_three(rows[:, :-2], rows[:, 1:-1], rows[:, 2:])
        low, high = smooth.min(), smooth.max()
        if high > low:
            frame = frame[(frame >= low - (high - low)) & (frame <= high + (high - low))]
    return float(frame.min()), float(frame.max())


def to_unit_range(pixels: np.ndarray, bounds: Sequence[float] | None = None) -> np.ndarray:
    """8-bit pixels are divided by 255. Deeper ones are stretched from `bounds`, by default the scene's own."""
    frame = pixels.astype(np.float32)
    if pixels.dtype == np.uint8:
        return frame / 255
    finite = np.isfinite(frame)
    if not finite.all():
        frame[~finite] = frame[finite].min() if finite.any() else 0
    if bounds is None and pixels.dtype.kind == "u" and not (pixels % 257).any():
        bounds = (0, 65535)  # an 8-bit picture that was only widened
    low, high = bounds or _scene_range(frame)
    return np.clip((frame - low) / (high - low or 1), 0, 1)
