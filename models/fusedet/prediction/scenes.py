"""A frame from which any part can be cut as a float image, so that a large one never has to be whole in floats."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fusedet.boxes import Size
from fusedet.data.planes import Planes, to_image
from fusedet.modalities import CHANNELS, MODALITIES, channels_of

_PREVIEW_BLOCK = 512


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)


def require_sensors(wanted: Sequence[str], present: Sequence[str], holder: object, remedy: str = "") -> None:
    """`remedy` may name the first that is missing as {}."""
    if missing := [name for name in wanted if name not in present]:
        lack = f"this model reads {missing[0]}, and {holder} has only {', '.join(present)}"
        raise ValueError(lack + remedy.format(missing[0]))


class Scene(NamedTuple):
    size: Size
    cut: Callable[[Window], Tensor]
    """(C, H, W) in [0, 1]. It may be a view, so it is not to be written to."""

    @classmethod
    def of_image(cls, image: Tensor) -> "Scene":
        return cls((image.shape[1], image.shape[2]), lambda window: image[(slice(None), *window.slices)])

    @classmethod
    def of_planes(cls, planes: Planes) -> "Scene":
        """Its parts are those of `to_image(planes)`."""
        size = next(iter(planes.values())).shape[:2]
        return cls(size, lambda window: torch.cat([_part(plane, size, window) for plane in planes.values()]))

    def image(self) -> Tensor:
        return self.cut(Window(0, 0, self.size[1], self.size[0]))

    def within(self, border: int) -> "Scene":
        size = self.size[0] - 2 * border, self.size[1] - 2 * border
        return Scene(size, lambda window: self.cut(Window(*(side + border for side in window))))

    def feeding(self, wanted: Sequence[str], present: Sequence[str], blank: str | None = None) -> "Scene":
        """For a model that reads `wanted`, from a frame that has `present`. A missing or `blank` sensor is black."""
        in_place = len(present) == 1 or tuple(present) == MODALITIES[: len(present)]
        complete, last = in_place and set(wanted) <= set(present), max(map(MODALITIES.index, (*wanted, *present)))

        def cut(window: Window) -> Tensor:
            own = self.cut(window)
            if complete:
                image = own.clone()
            else:
                image = own.new_zeros(CHANNELS[MODALITIES[last]].stop, *own.shape[1:])
                image[channels_of(present)] = own
            if blank is not None and blank in present:
                image[CHANNELS[blank] if len(image) > 1 else 0] = 0
            return image

        return self if complete and blank not in present else Scene(self.size, cut)

    def shifted(self, pixels: int) -> "Scene":
        """With RGB moved this far right and down. Its edge is repeated into the gap."""

        def cut(window: Window) -> Tensor:
            rows = (torch.arange(window.top, window.bottom) - pixels).clamp(0, self.size[0] - 1)
            columns = (torch.arange(window.left, window.right) - pixels).clamp(0, self.size[1] - 1)
            source = Window(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)
            colours = len(CHANNELS["rgb"])
            moved = self.cut(source)[:colours, rows[:, None] - source.top, columns - source.left]
            return torch.cat([moved, self.cut(window)[colours:]])

        return Scene(self.size, cut) if pixels else self

    def preview(self, longest: int) -> tuple[Tensor, int]:
        """The image, shrunk by the least whole factor that makes it fit, and that factor."""
        (height, width), factor = self.size, math.ceil(max(self.size) / longest)
        step = _PREVIEW_BLOCK // factor * factor or factor

        def block(left: int, top: int) -> Tensor:
            pixels = self.cut(Window(left, top, min(left + step, width), min(top + step, height)))
            return F.avg_pool2d(pixels, factor, ceil_mode=True)

        rows = [torch.cat([block(left, top) for left in range(0, width, step)], 2) for top in range(0, height, step)]
        return torch.cat(rows, 1), factor


def _part(plane: np.ndarray, size: Size, window: Window) -> Tensor:
    """A window on the plane as it would be at `size`."""
    if plane.shape[:2] == size:
        return to_image({"": plane[window.slices]})
    scale = np.divide(plane.shape[1::-1], size[::-1])
    low, high, reach = window[:2] * scale, window[2:] * scale, np.maximum(scale, 1) + 1
    start = np.maximum(low - reach, 0).astype(int)
    source = to_image({"": plane[Window(*start, *np.ceil(high + reach).astype(int)).slices]})
    # PyTorch resizes whole images only. Pillow's filter is the one that it copies.
    box = (*(low - start), *np.minimum(high - start, source.shape[:0:-1]))
    shape = window.right - window.left, window.bottom - window.top
    resized = [Image.fromarray(channel).resize(shape, Image.Resampling.BILINEAR, box) for channel in source.numpy()]
    return torch.from_numpy(np.array(resized)).clamp_(0, 1)
