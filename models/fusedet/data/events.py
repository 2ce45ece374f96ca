"""Turning an event camera's stream into frames."""

import numpy as np
from numpy.typing import ArrayLike

from fusedet.data.limits import check_image_size

NO_EVENT = 128
_MAX_BYTES = 2**32


def _columns(events: ArrayLike) -> list[np.ndarray]:
    array = np.asarray(events)
    if names := array.dtype.names:
        polarity = "polarity" if "polarity" in names else "p"
        if not {"x", "y", "t", polarity} <= set(names):
            raise ValueError(f"events need the fields x, y, t and p or polarity, got {', '.join(names)}")
        return [array[name].astype(np.float64) for name in ("x", "y", "t", polarity)]
    if array.size and (array.ndim != 2 or array.shape[1] != 4):
        raise ValueError(f"events must be (N, 4) rows of x, y, t, polarity, got shape {array.shape}")
    return list(array.reshape(-1, 4).astype(np.float64).T)


def bin_events(
    events: ArrayLike,
    height: int,
    width: int,
    *,
    window: float = 1 / 30,
    start: float | None = None,
    frames: int | None = None,
    saturation: int = 4,
) -> np.ndarray:
    """Bin rows of (x, y, t, polarity), in any order, into (frames, height, width) uint8 event frames.

    Frame i covers `start + i * window <= t < start + (i + 1) * window`. `window` is in the unit of t: the default is
    33.3 ms for t in seconds. `start` defaults to the first event and `frames` to as many as reach the last; events
    outside are left out. A polarity above 0 counts +1 and any other -1. A pixel is 128 where they cancel, and reaches
    255 or 1 at a sum of +-`saturation`.
    """
    x, y, t, polarity = _columns(events)
    check_image_size("the event frame", width, height)
    if window <= 0 or saturation < 1:
        raise ValueError(f"window and saturation must be positive, got {window} and {saturation}")
    bad = ~((x >= 0) & (x < width) & (y >= 0) & (y < height) & np.isfinite(t))
    if bad.any():
        at = int(bad.argmax())
        raise ValueError(f"event {at} (x={x[at]:g}, y={y[at]:g}, t={t[at]:g}) is outside the {width}x{height} sensor")
    if start is None:
        start = t.min() if len(t) else 0.0
    frame = np.floor((t - start) / window + 1e-9)  # an event on a boundary opens the next frame, whatever the rounding
    if frames is None:
        frames = int(frame.max(initial=-1)) + 1
    if frames * height * width > _MAX_BYTES:
        raise ValueError(
            f"these events span {frames:,} frames of {window:g}. Give `window` in the unit of t (33_333 for "
            "microseconds), or bin a part with `start` and `frames`"
        )
    inside = (frame >= 0) & (frame < frames)
    flat = (frame[inside].astype(np.int64) * height + y[inside].astype(np.int64)) * width + x[inside].astype(np.int64)
    pixels, pixel_of_event = np.unique(flat, return_inverse=True)
    sums = np.bincount(pixel_of_event, np.where(polarity[inside] > 0, 1, -1), len(pixels))
    binned = np.full(frames * height * width, NO_EVENT, np.uint8)
    binned[pixels] = NO_EVENT + np.round(np.clip(sums / saturation, -1, 1) * 127)
    return binned.reshape(frames, height, width)
