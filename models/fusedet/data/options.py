"""The choices that a data set's files leave open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusedet.boxes import BOX_KINDS
from fusedet.data.alignment import homography_of
from fusedet.data.palettes import CHOICES

CAMERA_OPTIONS = ("bgr", "thermal_range", "palette", "align")
"""The options that describe the camera rather than the set. A model keeps those that it was trained with."""


@dataclass(frozen=True)
class DataOptions:
    """The keyword options of `open_dataset` and `open_splits`."""

    classes: Sequence[str] | None = None
    """The classes to keep, in order. Where nothing names the YOLO ids, the names of ids 0, 1, ..."""
    labels: str | None = None
    """Whose boxes count where each sensor has its own: "thermal" (the default) or "rgb"."""
    bgr: bool = False
    """The colour channels of `.npy` frames are stored as B, G, R."""
    thermal_range: Sequence[float] | None = None
    """The 16-bit or float thermal values that map to 0 and 1. By default each frame's own."""
    layout: str | None = None
    """The layout's name, where a folder fits several."""
    fold: int = 1
    """Which of VEDAI's folds gives the splits."""
    holdout: float = 0.2
    """The share of frames held out where the set ships neither val nor test."""
    authors_split: bool | None = None
    """Split the tri-modal set as its authors did, in place of a hold-out. By default only for a model of theirs."""
    sensor: str | None = None
    """The set has this sensor only, whatever lies beside it, and a folder called `images` is this sensor's."""
    stretch: bool = False
    """Resize thermal to the RGB frame however much their shapes differ."""
    skip_bad: bool = False
    """Leave out, and name, the pairs that would otherwise stop the run."""
    palette: str = "auto"
    """The palette of false-colour thermal pictures, or "none" to take their brightness."""
    boxes: str = "horizontal"
    """With "oriented", targets also have "corners"."""
    align: Any = None
    """The 3x3 homography from thermal to RGB pixels, or its file. It is kept as its rows."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "align", homography_of(self.align))
        if self.boxes not in BOX_KINDS:
            raise ValueError(f"boxes must be {' or '.join(BOX_KINDS)}, got {self.boxes!r}")
        if isinstance(self.classes, str) or (self.classes is not None and not self.classes):
            raise ValueError(f"classes must be a list of one or more names, got {self.classes!r}")
        for name in ("labels", "sensor"):
            if getattr(self, name) not in (None, "rgb", "thermal"):
                raise ValueError(f"{name} must be 'rgb' or 'thermal', got {getattr(self, name)!r}")
        bounds = self.thermal_range
        if bounds is not None and not (len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
            raise ValueError(f"thermal_range must be (low, high) with low < high, got {bounds!r}")
        if self.palette not in CHOICES:
            raise ValueError(f"unknown palette {self.palette!r}; choose from {', '.join(CHOICES)}")
        if not 0 < self.holdout < 1:
            raise ValueError(f"holdout must lie between 0 and 1, got {self.holdout}")
