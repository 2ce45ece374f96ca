"""Precision by DOTA's rules, which are those of PASCAL VOC 2007."""

import math
from collections.abc import Sequence

import numpy as np

from fusedet.evaluation.coco import IOUS
from fusedet.evaluation.matching import Comparison, Ranking, match_as_dota, rankings

RECALLS = np.linspace(0, 1, 11)


def _precision(ranking: Ranking) -> np.ndarray:
    """The best at each of `RECALLS` or beyond it."""
    if not ranking.boxes:
        return np.full(len(RECALLS), math.nan)
    precision = np.append(ranking.hits / np.arange(1, len(ranking.hits) + 1), 0)
    return np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(ranking.hits / ranking.boxes, RECALLS)]


def precisions(images: Sequence[Comparison], classes: int) -> np.ndarray:
    """By class, `IOUS` and `RECALLS`. NaN for a class with no box."""
    by_iou = (rankings([match_as_dota(image, threshold) for image in images], classes) for threshold in IOUS)
    return np.array([[_precision(ranking) for ranking in by_class] for by_class in by_iou]).swapaxes(0, 1)
