import math

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from fusedet.boxes import as_kind, mapped
from fusedet.evaluation.matching import Comparison, Found, Truth, match_as_coco
from fusedet.evaluation.scores import score

BOX, FAR, FARTHER = [0, 0, 10, 10], [50, 50, 60, 60], [80, 80, 90, 90]


def image(objects, detections, **flags):
    """From rows of (label, box) and of (label, box, score)."""
    width = len([*objects, *detections, (0, BOX)][0][1])
    truth, found = (
        (np.array([row[1] for row in rows], float).reshape(-1, width), np.array([row[0] for row in rows], int))
        for rows in (objects, detections)
    )
    flags = {name: np.array(values) for name, values in flags.items()}
    return Comparison.of(Truth.of(*truth, **flags), Found.of(*found, np.array([row[2] for row in detections])))


def scored(*images, rules="coco", stems=()):
    return score(images, ["person", "car"], rules, stems)


def turned(boxes, degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rows = as_kind(np.array(boxes, float).reshape(-1, 4), "oriented")
    return mapped(rows, np.tile([[cos, -sin, 0], [sin, cos, 0]], (len(rows), 1, 1)))


@pytest.fixture(scope="module")
def random_images():
    rng, images = np.random.default_rng(0), []
    for _ in range(12):
        corner, labels = rng.uniform(0, 300, (10, 2)), rng.integers(2, size=10)
        sides = rng.uniform(8, 150, (10, 1)) * rng.uniform(0.7, 1.3, (10, 2))
        boxes = np.hstack([corner, corner + sides])
        chosen = rng.integers(10, size=25)
        found = boxes[chosen] + rng.normal(0, 0.08, (25, 4)) * np.tile(sides[chosen], 2)
        truth = Truth.of(boxes, labels, crowd=rng.random(10) < 0.15)
        images.append(Comparison.of(truth, Found.of(found, labels[chosen] ^ (rng.random(25) < 0.2), rng.random(25))))
    return images


def test_sizes_agree_with_the_librarys_summary(random_images):
    def content(rows_by_image, key):
        rows = [(n, *row) for n, columns in enumerate(rows_by_image) for row in zip(*(c.tolist() for c in columns))]
        annotations = [
            {"id": at + 1, "image_id": n, "category_id": label, "bbox": [x, y, r - x, b - y], key: value}
            | {"area": (r - x) * (b - y)}
            for at, (n, (x, y, r, b), label, value) in enumerate(rows)
        ]
        ids = [{"id": n} for n in range(len(random_images))]
        return COCO({"images": ids, "categories": ids[:2], "annotations": annotations})

    truth = content([(t.boxes, t.labels, t.crowd.astype(int)) for t, _, _ in random_images], "iscrowd")
    library = COCOeval_faster(truth, content([each.found for each in random_images], "score"), "bbox")
    library.run()
    ours = scored(*random_images)
    sizes = [ours.by_size[size].map for size in ("small", "medium", "large")]
    assert [ours.map, ours.map50, ours.map75, *sizes] == pytest.approx(library.stats[:6])
    for label, row in enumerate(ours.per_class.values()):
        hits = sum(
            ((m.matches >= 0) & (m.image.found.labels == label)).sum() for m in map(match_as_coco, random_images)
        )
        assert hits / row.boxes == pytest.approx(library.eval["recall"][0, label, 0, -1])


@pytest.mark.parametrize("rules", ["coco", "dota"])
def test_turning_every_box_changes_no_score(random_images, rules):
    images = [
        Comparison.of(Truth.of(turned(t.boxes, 33), t.labels, crowd=t.crowd), f._replace(boxes=turned(f.boxes, 33)))
        for t, f, _ in random_images
    ]
    upright, oriented = scored(*random_images, rules=rules), scored(*images, rules=rules)
    assert (upright.oriented, oriented.oriented) == (False, True)
    assert 0.1 < upright.map < 0.9
    assert (oriented.map, oriented.f1, oriented.by_size) == (pytest.approx(upright.map), upright.f1, upright.by_size)


@pytest.mark.parametrize("rules", ["coco", "dota"])
def test_crossed_boxes_with_one_enclosing_box_do_not_match(rules):
    one, other = (turned([-20, -3, 20, 3], degrees)[0] for degrees in (45, -45))
    assert scored(image([(0, one)], [(0, other, 0.9)]), rules=rules).map50 == 0
    assert scored(image([(0, one)], [(0, one.reshape(4, 2)[::-1].ravel(), 0.9)]), rules=rules).map50 == 1


def test_dota_averages_eleven_points():
    # Hit, miss, hit: precision is 1 at recalls up to 0.5, and 2/3 at the other five.
    one = image([(0, BOX), (0, FAR)], [(0, BOX, 0.9), (0, FARTHER, 0.8), (0, FAR, 0.7)])
    assert scored(one, rules="dota").map50 == pytest.approx((6 + 5 * 2 / 3) / 11)


def test_dota_gives_a_detection_its_best_box_only():
    one = image([(0, BOX), (0, [2, 0, 12, 10])], [(0, BOX, 0.9), (0, [0.5, 0, 10.5, 10], 0.8)])
    assert (scored(one).map50, scored(one, rules="dota").map50) == (1, pytest.approx(6 / 11))


def test_dota_wants_more_than_half():
    one = image([(0, BOX)], [(0, [0, 0, 10, 5], 0.9)])
    assert (scored(one).map50, scored(one, rules="dota").map50) == (1, 0)


def test_dota_ignores_difficult_boxes():
    objects, detections = [(0, BOX), (0, FAR), (0, FARTHER)], [(0, FAR, 0.9), (0, FAR, 0.8), (0, BOX, 0.7)]
    one = image(objects, detections, difficult=[False, True, True])
    dota, coco = scored(one, rules="dota"), scored(one)
    assert (dota.map50, dota.per_class["person"].boxes, coco.per_class["person"].boxes) == (1, 1, 3)


def test_the_best_threshold_and_the_confusion_at_it():
    objects = [(0, BOX), (0, FAR), (1, FARTHER), (1, [20, 20, 30, 30])]
    detections = [(0, BOX, 0.9), (0, BOX, 0.8), (1, FAR, 0.7), (1, FARTHER, 0.6), (1, BOX, 0.2), (0, FARTHER, 0.1)]
    scores = scored(image(objects, detections))
    assert (scores.threshold, scores.precision, scores.recall, scores.f1) == pytest.approx((0.4, 0.5, 0.5, 0.5))
    assert scores.confusion == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize("rules", ["coco", "dota", "kaist"])
def test_nothing_found(rules):
    scores = scored(image([(0, [10, 10, 40, 90])], []), image([], []), rules=rules, stems=["a", "b"])
    assert (scores.map, scores.precision, scores.recall, scores.f1, scores.confusion[0]) == (0, 0, 0, 0, [0, 0, 1])
    assert rules != "kaist" or scores.miss_rate["all"].log_average == 1


def test_kaist_counts_reasonable_people_only():
    tall, second, hidden = ([x, 100, x + 30, 155] for x in (100, 200, 300))
    small, at_edge, empty = [400, 100, 420, 154], [4, 100, 34, 180], [500, 300, 530, 380]
    objects = [(0, box) for box in (tall, second, hidden, small, at_edge)]
    detections = [(0, [402, 102, 408, 120], 0.99), (0, tall, 0.9), (0, empty, 0.8), (0, second, 0.7), (1, tall, 0.95)]
    day, night = image(objects, detections, occlusion=[0, 1, 2, 0, 0]), image([(0, tall)], [])
    rates = scored(day, night, rules="kaist", stems=["set06_V000_I00019", "set10_V000_I00019"]).miss_rate
    # One false positive in two frames: the third person is found at the last two of the nine rates.
    assert rates["all"].log_average == pytest.approx((2 / 3) ** (7 / 9) * (1 / 3) ** (2 / 9))
    assert (rates["day"].curve[-2:], rates["night"].log_average) == ([0.5, 0], 1)
