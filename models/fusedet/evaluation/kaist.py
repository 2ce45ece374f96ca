"""KAIST's log-average miss rate (Hwang et al., 2015), on its "reasonable" people."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fusedet.boxes import enclosing
from fusedet.data.classes import class_key
from fusedet.evaluation.matching import Comparison, Matched, Truth, match_as_coco, rankings

FALSE_POSITIVES = np.logspace(-3, 0, 61)
"""The rates an image at which the curve is given."""
_AVERAGED = slice(20, None, 5)  # nine, from 0.01 to 1
_LEAST_HEIGHT = 55
_MOST_OCCLUSION = 1
_BOUNDS = np.array([5, 5, 635, 507])
_TIMES = {"all": "", "day": "^set0[0-26-8]", "night": "^set(0[3-59]|1[01])"}  # how the frames' stems start


@dataclass(frozen=True)
class MissRate:
    """NaN where no frame has a reasonable person."""

    log_average: float
    curve: list[float] = field(repr=False)
    """At each of `FALSE_POSITIVES`."""


def person_label(classes: Sequence[str]) -> int:
    keys = list(map(class_key, classes))
    if "person" not in keys and len(keys) > 1:
        raise ValueError(f"KAIST's rules score the class 'person', and the data has {', '.join(classes)}")
    return keys.index("person") if "person" in keys else 0


def reasonable(truth: Truth) -> Truth:
    """With those who are small, mostly hidden or at the frame's edge as regions to ignore."""
    boxes = enclosing(truth.boxes)
    outside = (boxes[:, :2] < _BOUNDS[:2]).any(axis=1) | (boxes[:, 2:] > _BOUNDS[2:]).any(axis=1)
    hard = (boxes[:, 3] - boxes[:, 1] < _LEAST_HEIGHT) | (truth.occlusion > _MOST_OCCLUSION)
    return replace(truth, crowd=truth.crowd | outside | hard)


def _miss_rate(images: Sequence[Matched], label: int) -> MissRate:
    if not images or not (ranking := rankings(images, label + 1)[label]).boxes:
        return MissRate(math.nan, [])
    false = (np.arange(1, len(ranking.hits) + 1) - ranking.hits) / len(images)
    missed = 1 - np.append(0, ranking.hits)[np.searchsorted(false, FALSE_POSITIVES + 1e-12)] / ranking.boxes
    averaged = missed[_AVERAGED]
    return MissRate(float(averaged.prod() ** (1 / len(averaged))), missed.tolist())


def miss_rates(images: Sequence[Comparison], stems: Sequence[str], classes: Sequence[str]) -> dict[str, MissRate]:
    """For all frames, and for those of KAIST's day and night sets."""
    label = person_label(classes)
    matched = [match_as_coco(Comparison.of(reasonable(image.truth), image.found)) for image in images]
    return {
        time: _miss_rate([image for image, stem in zip(matched, stems) if re.search(start, stem, re.I)], label)
        for time, start in _TIMES.items()
    }
