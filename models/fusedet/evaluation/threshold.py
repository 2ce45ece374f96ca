"""The score threshold with the best F1, and what is right and wrong at it."""

import math
from collections.abc import Sequence

import numpy as np

from fusedet.evaluation.matching import FALSE, Matched, Ranking, take_free_boxes


def rates(ranking: Ranking, thresholds: np.ndarray) -> np.ndarray:
    """Precision, recall and F1 of the detections that score above each threshold."""
    if not ranking.boxes:
        return np.full((3, len(thresholds)), math.nan)
    kept = np.searchsorted(-ranking.scores, -thresholds)
    hits = np.append(0, ranking.hits)[kept]
    return np.stack([hits / kept.clip(min=1), hits / ranking.boxes, 2 * hits / (kept + ranking.boxes)])


def best_threshold(by_class: Sequence[Ranking]) -> float:
    """The one with the highest mean F1 over the classes that have a box. It lies halfway between two scores."""
    scored = [ranking for ranking in by_class if ranking.boxes]
    scores = np.unique(np.concatenate([[], *(ranking.scores for ranking in scored)]))
    if not len(scores):
        return 0.0
    below = np.append(0 if scores[0] > 0 else scores[0] - 1, scores[:-1])
    thresholds = ((below + scores) / 2)[::-1]  # of equal ones, the highest
    return float(thresholds[sum(rates(ranking, thresholds)[2] for ranking in scored).argmax()])  # type: ignore[union-attr]


def confusion(images: Sequence[Matched], classes: int, threshold: float) -> np.ndarray:
    """Counts by true class and detected class, with the background last in both. The diagonal has the hits."""
    matrix = np.zeros((classes + 1, classes + 1), int)
    for (truth, found, overlaps), counts, own_matches in images:
        matches = own_matches[found.scores > threshold]
        strays = [
            overlap
            for overlap in overlaps
            if overlap.detection < len(matches)
            and counts[overlap.box]
            and found.labels[overlap.detection] != truth.labels[overlap.box]
        ]
        take_free_boxes(strays, matches)
        labels, paired, missed = found.labels[: len(matches)], matches >= 0, counts.copy()
        missed[matches[paired]] = False
        np.add.at(matrix, (truth.labels[matches[paired]], labels[paired]), 1)
        np.add.at(matrix, (classes, labels[matches == FALSE]), 1)
        np.add.at(matrix, (truth.labels[missed], classes), 1)
    return matrix
