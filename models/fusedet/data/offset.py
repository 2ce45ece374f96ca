"""Estimating how far one sensor's picture lies from the other's."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.data.dataset import PairedDataset
from fusedet.modalities import CHANNELS

_FRAMES = 24
_LONG_SIDE = 320  # frames are compared at this size at most
_REACH = 4  # offsets of up to a quarter of each side are tried
_CLEAR_PEAK = 7.0  # standard deviations of the other offsets' scores
_LARGE_SHARE, _LARGE_PIXELS = 0.01, 2.0  # of the long side; and at least this


class Offset(NamedTuple):
    """What thermal shows at (x, y), RGB shows this far right and down, in the pixels of an RGB frame of `size`."""

    right: float
    down: float
    size: tuple[int, int]

    @property
    def large(self) -> bool:
        return math.hypot(self.right, self.down) > max(_LARGE_PIXELS, _LARGE_SHARE * max(self.size))


def _edges(grey: Tensor) -> Tensor:
    """Gradients as complex numbers with their angles doubled, since the sensors disagree on which side is bright."""
    gradient = torch.complex(*torch.gradient(grey))
    strength = gradient.abs().square()
    field = gradient.square() / (strength + strength.mean() + 1e-8)  # no single edge decides
    return field - field.mean()


def _vertex(before: float, peak: float, after: float) -> float:
    """Of the parabola through three scores, from the middle one."""
    return (after - before) / (2 * (2 * peak - before - after) + 1e-12)


def estimate_offset(datasets: Sequence[PairedDataset]) -> Offset | None:
    """The shift that best lays thermal edges on RGB ones, in frames of the commonest size, if one stands out."""
    places = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
    size = Counter(dataset.frames[index].size for dataset, index in places).most_common(1)[0][0]
    places = [(dataset, index) for dataset, index in places if dataset.frames[index].size == size]
    height, width = (round(side * min(1, _LONG_SIDE / max(size))) for side in size[::-1])
    down, right = height // _REACH, width // _REACH
    if min(down, right) < 2:
        return None
    padded = height + down, width + right
    spectrum = torch.zeros(padded, dtype=torch.complex64)
    for position in np.linspace(0, len(places) - 1, min(_FRAMES, len(places))).round().astype(int):
        dataset, index = places[position]
        image = F.interpolate(dataset[index][0][None], (height, width), mode="bilinear", antialias=True)[0]
        rgb, thermal = (torch.fft.fft2(_edges(image[CHANNELS[name]].mean(0)), padded) for name in ("rgb", "thermal"))
        spectrum += rgb * thermal.conj()
    scores = torch.fft.ifft2(spectrum).real.roll((down, right), (0, 1))[None, : 2 * down + 1, : 2 * right + 1]
    # Horizons and roads agree over a wide range of shifts, and a true match within a pixel or two.
    scores = (scores - F.avg_pool2d(F.pad(scores, [4] * 4, "replicate"), 9, stride=1))[0]
    row, column = (1 + place for place in divmod(int(scores[1:-1, 1:-1].argmax()), 2 * right - 1))
    if not scores[row, column] > _CLEAR_PEAK * scores.std():
        return None
    x = column - right + _vertex(*scores[row, column - 1 : column + 2].tolist())
    y = row - down + _vertex(*scores[row - 1 : row + 2, column].tolist())
    return Offset(x * size[0] / width, y * size[1] / height, size)
