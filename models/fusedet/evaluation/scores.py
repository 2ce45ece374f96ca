"""From every image's boxes and detections to all the scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fusedet.boxes import is_oriented
from fusedet.evaluation import coco, dota, kaist
from fusedet.evaluation.matching import Comparison, match_as_coco, match_as_dota, rankings
from fusedet.evaluation.threshold import best_threshold, confusion, rates

RULES = ("coco", "dota", "kaist")
_IOU_50, _IOU_75 = 0, 5  # places among the ten thresholds


@dataclass(frozen=True)
class Averages:
    """Average precision, over IoU 0.5 to 0.95 and at two of them. NaN where there is no box."""

    map: float
    map50: float
    map75: float


@dataclass(frozen=True)
class Figures(Averages):
    """The last three are at IoU 0.5, for the detections that score above `Scores.threshold`."""

    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class ClassScores(Figures):
    boxes: int
    precision50: list[float] = field(repr=False)
    """Precision at IoU 0.5, at evenly spaced recalls from 0 to 1."""


@dataclass(frozen=True)
class Scores(Figures):
    """Means over the data's classes that have a box."""

    threshold: float
    """The one with the best mean F1."""
    images: int
    rules: str
    oriented: bool
    per_class: dict[str, ClassScores]
    by_size: dict[str, Averages]
    """COCO's small, medium and large objects. DOTA's rules have no sizes."""
    confusion: list[list[int]] = field(repr=False)
    """At `threshold`: a row for each true class and a column for each detected one, with the background last."""
    miss_rate: dict[str, kaist.MissRate]
    """Under KAIST's rules: all, day and night."""


def check_rules(rules: str, classes: Sequence[str]) -> None:
    if rules not in RULES:
        raise ValueError(f"unknown rules {rules!r}; choose from {', '.join(RULES)}")
    if rules == "kaist":
        kaist.person_label(classes)


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


def _averages(precision: np.ndarray) -> tuple[float, float, float]:
    """Its last axes are the IoU threshold and the recall."""
    return _mean(precision), _mean(precision[..., _IOU_50, :]), _mean(precision[..., _IOU_75, :])


def score(images: Sequence[Comparison], classes: Sequence[str], rules: str, stems: Sequence[str]) -> Scores:
    if rules == "dota":
        precision, sized = dota.precisions(images, len(classes)), []
    else:
        precision, *sized = coco.precisions(images, len(classes))
    matched = [match_as_dota(image) if rules == "dota" else match_as_coco(image) for image in images]
    by_class = rankings(matched, len(classes))
    threshold = best_threshold(by_class)
    at_best = np.concatenate([rates(ranking, np.array([threshold])) for ranking in by_class], axis=1)
    per_class = {
        name: ClassScores(*_averages(own), *own_rates, ranking.boxes, own[_IOU_50].tolist())  # type: ignore[call-arg]
        for name, own, own_rates, ranking in zip(classes, precision, at_best.T.tolist(), by_class)
    }
    return Scores(
        *_averages(precision),
        precision=_mean(at_best[0]),
        recall=_mean(at_best[1]),
        f1=_mean(at_best[2]),
        threshold=threshold,
        images=len(images),
        rules=rules,
        oriented=is_oriented(images[0].truth.boxes),
        per_class=per_class,
        by_size={size: Averages(*_averages(own)) for size, own in zip(coco.SIZES, sized)},
        confusion=confusion(matched, len(classes), threshold).tolist(),
        miss_rate=kaist.miss_rates(images, stems, classes) if rules == "kaist" else {},
    )
