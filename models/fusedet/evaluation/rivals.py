"""Scoring a file of detections, from any tool."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fusedet.boxes import enclosing
from fusedet.data.problems import log
from fusedet.evaluation import match_classes
from fusedet.evaluation.identities import names_of, stems_of
from fusedet.evaluation.labels import LabelledImage, Labels
from fusedet.evaluation.matching import Comparison, Found
from fusedet.evaluation.results import Results
from fusedet.evaluation.scores import Scores, check_rules, score

_OVERHANG, _MANY = 1.1, 0.2


def _border(results: Results, stem: str, image: LabelledImage) -> int:
    """Detections are in the pixels of the image file, unless their own file gives the size without its border."""
    size = results.listed.size(stem) if results.listed and stem in results.listed.annotations else None
    if size is None or image.size is None or size == tuple(side + 2 * image.border for side in image.size):
        return image.border
    if size != image.size:
        sizes = "{:g}x{:g}, and its labels are for {:g}x{:g}".format(*size, *image.size)
        raise ValueError(f"{results.path} gives {stem} the size {sizes}")
    return 0


def _warn_if_outside(results: Results, images: Sequence[Comparison], labelled: Sequence[LabelledImage]) -> None:
    outside = sum(
        (enclosing(image.found.boxes)[:, 2:] > np.multiply(own.size, _OVERHANG)).any(axis=1).sum()
        for image, own in zip(images, labelled)
        if own.size
    )
    if outside > _MANY * sum(len(image.found.boxes) for image in images):
        advice = "a bbox is x, y, width and height, in the pixels of the labelled image"
        log.warning("%d detections of %s reach far outside their images; %s", outside, results.path, advice)


def score_results(
    results: Results,
    labels: Labels,
    stems: Sequence[str],
    *,
    rules: str = "coco",
    conf: float | None = None,
    max_detections: int | None = None,
    image_ids: str | None = None,
    first_category: int | None = None,
) -> tuple[Scores, list[str]]:
    """The scores on the images with these stems, and the names of the classes that the tool may know."""
    check_rules(rules, labels.classes)
    stem_of, name_of = stems_of(results, labels, image_ids), names_of(results, labels, first_category)
    names = list(map(str, name_of.values()))
    label_of = dict(zip(name_of, match_classes(names, labels.classes).tolist())) if names else {}
    found_labels = np.array([label_of[category] for category in results.categories], int)
    by_stem = defaultdict(list)
    for index, (key, value) in enumerate(zip(results.images, results.scores.tolist())):
        if conf is None or value > conf:
            by_stem[stem_of[key]].append(index)
    images, labelled = [], [labels.images[stem] for stem in stems]
    for stem, image in zip(stems, labelled):
        own = by_stem[stem]
        found = Found.of(results.boxes[own] - _border(results, stem, image), found_labels[own], results.scores[own])
        images.append(Comparison.of(image.truth, Found(*(column[:max_detections] for column in found))))
    if all(image.truth.crowd.all() for image in images):
        raise ValueError(f"{labels.path}: the images to score have no box of the classes {', '.join(labels.classes)}")
    _warn_if_outside(results, images, labelled)
    return score(images, labels.classes, rules, stems), names if results.listed else [*labels.classes, *names]
