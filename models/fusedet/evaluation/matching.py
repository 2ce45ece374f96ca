"""An image's labelled boxes and its detections, and the two ways in which benchmarks match them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusedet.boxes import areas, enclosing, iou, is_oriented

LEAST_IOU = 0.5  # no benchmark matches below this
FALSE, IGNORED = -1, -2
"""What a detection is matched to, if not to the index of a box."""
_CHUNK = 1024  # detections whose IoU with every box is held at once


def kind_of(boxes: np.ndarray) -> str:
    return "oriented" if is_oriented(boxes) else "horizontal"


@dataclass(frozen=True)
class Truth:
    boxes: np.ndarray
    """Rows of either kind."""
    labels: np.ndarray
    crowd: np.ndarray
    """Which are regions where detections count neither for nor against."""
    difficult: np.ndarray
    occlusion: np.ndarray
    """KAIST's: 0 for none, 1 for partial and 2 for heavy."""

    @classmethod
    def of(cls, boxes: np.ndarray, labels: np.ndarray, **flags: np.ndarray) -> "Truth":
        none = np.zeros(len(labels), bool)
        unflagged = {"crowd": none, "difficult": none, "occlusion": none.astype(int)}
        return cls(boxes.astype(np.float64), labels.astype(int), **unflagged | flags)


class Found(NamedTuple):
    """Best first, with the data's labels."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> "Found":
        """Those with a negative label are of a class that the data lacks, and are left out."""
        order = np.argsort(-scores, kind="stable")
        order = order[labels[order] >= 0]
        return cls(boxes[order].astype(np.float64), labels[order], scores[order].astype(np.float64))


class Overlap(NamedTuple):
    detection: int
    box: int
    share: float
    """IoU; with a crowd, the share of the detection that lies in it."""


class Comparison(NamedTuple):
    """One image."""

    truth: Truth
    found: Found
    overlaps: list[Overlap]
    """Those of `LEAST_IOU` or more, whatever their classes: detection by detection, the largest first."""

    @classmethod
    def of(cls, truth: Truth, found: Found) -> "Comparison":
        """Unless both are oriented, they are compared as horizontal boxes."""
        if kind_of(truth.boxes) != kind_of(found.boxes):
            truth, found = replace(truth, boxes=enclosing(truth.boxes)), found._replace(boxes=enclosing(found.boxes))
        overlaps: list[Overlap] = []
        for start in range(0, len(found.boxes) if len(truth.boxes) else 0, _CHUNK):
            boxes = found.boxes[start : start + _CHUNK]
            shares, own = iou(boxes, truth.boxes), areas(boxes)[:, None]
            crowds = shares[:, truth.crowd]
            common = crowds / (1 + crowds) * (own + areas(truth.boxes[truth.crowd]))
            shares[:, truth.crowd] = common / own.clip(min=1e-12)
            rows, columns = np.nonzero(shares >= LEAST_IOU)
            overlaps += map(Overlap, (rows + start).tolist(), columns.tolist(), shares[rows, columns].tolist())
        return cls(truth, found, sorted(overlaps, key=lambda overlap: (overlap.detection, -overlap.share)))

    def within_classes(self) -> list[Overlap]:
        found, wanted = self.found.labels.tolist(), self.truth.labels.tolist()
        return [overlap for overlap in self.overlaps if found[overlap.detection] == wanted[overlap.box]]


class Matched(NamedTuple):
    """One image under some rules."""

    image: Comparison
    counts: np.ndarray
    """Which boxes are there to be found."""
    matches: np.ndarray
    """For each detection, the index of its box, `FALSE` or `IGNORED`."""


def take_free_boxes(overlaps: Sequence[Overlap], matches: np.ndarray) -> None:
    """Give each false detection in turn the box that it overlaps most among those that no other has."""
    taken = set(matches.tolist())
    for detection, box, _ in overlaps:
        if matches[detection] == FALSE and box not in taken:
            matches[detection] = box
            taken.add(box)


def match_as_coco(image: Comparison) -> Matched:
    """At IoU 0.5. A detection whose best box is taken may have another. KAIST matches in the same way."""
    crowd, overlaps, matches = image.truth.crowd, image.within_classes(), np.full(len(image.found.labels), FALSE)
    take_free_boxes([overlap for overlap in overlaps if not crowd[overlap.box]], matches)
    _ignore_in_crowds(overlaps, crowd, matches)
    return Matched(image, ~crowd, matches)


def match_as_dota(image: Comparison, threshold: float = LEAST_IOU) -> Matched:
    """As in PASCAL VOC: a detection has only the box that it overlaps most, and is false if that is taken."""
    truth, matches = image.truth, np.full(len(image.found.labels), FALSE)
    overlaps = [overlap for overlap in image.within_classes() if overlap.share > threshold]
    best: dict[int, Overlap] = {}
    for overlap in overlaps:
        if not truth.crowd[overlap.box]:
            best.setdefault(overlap.detection, overlap)
    matches[[detection for detection, box, _ in best.values() if truth.difficult[box]]] = IGNORED
    take_free_boxes(list(best.values()), matches)
    _ignore_in_crowds(overlaps, truth.crowd, matches)
    return Matched(image, ~(truth.crowd | truth.difficult), matches)


def _ignore_in_crowds(overlaps: Sequence[Overlap], crowd: np.ndarray, matches: np.ndarray) -> None:
    matches[[detection for detection, box, _ in overlaps if crowd[box] and matches[detection] == FALSE]] = IGNORED


class Ranking(NamedTuple):
    """One class's detections in all images, best first and without the ignored ones."""

    scores: np.ndarray
    hits: np.ndarray
    """How many are right, up to and with each."""
    boxes: int


def rankings(images: Sequence[Matched], classes: int) -> list[Ranking]:
    scores, labels, matches = (
        np.concatenate(parts)
        for parts in zip(*((image.found.scores, image.found.labels, matches) for image, _, matches in images))
    )
    order = np.argsort(-scores, kind="stable")
    order = order[matches[order] != IGNORED]
    boxes = np.bincount(np.concatenate([image.truth.labels[counts] for image, counts, _ in images]), minlength=classes)
    by_class = (order[labels[order] == label] for label in range(classes))
    return [Ranking(scores[own], np.cumsum(matches[own] >= 0), int(count)) for own, count in zip(by_class, boxes)]
