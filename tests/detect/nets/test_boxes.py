"""The geometry of oriented boxes, against shapely called pair by pair."""

import numpy as np
import pytest
import shapely
import torch

from fusedet import boxes, create_model, polygons


def rectangles(count, seed=0, spread=60):
    random = np.random.default_rng(seed)
    angle, half = random.uniform(0, 2 * np.pi, count), random.uniform(3, 15, (count, 1, 2))
    turn = np.stack([np.cos(angle), np.sin(angle), -np.sin(angle), np.cos(angle)], axis=1).reshape(-1, 2, 2)
    corners = half * [[-1, -1], [1, -1], [1, 1], [-1, 1]] @ turn + random.uniform(0, spread, (count, 1, 2))
    corners[::2] = corners[::2, ::-1].copy()
    return corners.reshape(-1, 8)


def shape(row):
    return shapely.Polygon(row.reshape(4, 2))


def plain_iou(a, b):
    return shape(a).intersection(shape(b)).area / shape(a).union(shape(b)).area


def test_iou_is_exact_for_either_kind_and_either_corner_order():
    a, b = rectangles(20), rectangles(15, seed=1)
    wanted = np.array([[plain_iou(x, y) for y in b] for x in a])
    assert wanted.max() > 0.3
    np.testing.assert_allclose(boxes.iou(a, b), wanted, atol=1e-12)
    np.testing.assert_allclose(boxes.iou(torch.tensor(a).float(), torch.tensor(b).float()), wanted, atol=1e-5)
    np.testing.assert_allclose(boxes.iou(a, a.reshape(-1, 4, 2)[:, ::-1].reshape(-1, 8)).diagonal(), 1)
    upright = boxes.enclosing(a)
    np.testing.assert_allclose(boxes.iou(upright, upright), boxes.iou(upright, boxes.as_kind(upright, "oriented")))
    assert boxes.iou(a[:0], b).shape == (0, 15)
    assert boxes.iou(np.ones((1, 8)), np.ones((1, 8))) == boxes.iou(np.ones((1, 4)), np.ones((1, 4))) == 0


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.6])
def test_nms_is_the_greedy_one_within_each_group(threshold, monkeypatch):
    monkeypatch.setattr(polygons, "BLOCK", 16)
    rows, scores, groups = rectangles(100, spread=20), np.random.default_rng(1).random(100), np.arange(100) % 2
    exact, wanted = boxes.iou(rows, rows), []
    for index in np.argsort(-scores):
        if all(groups[index] != groups[other] or exact[index, other] <= threshold for other in wanted):
            wanted.append(index)
    found = boxes.survivors(*map(torch.tensor, (rows, scores, groups)), threshold)
    assert found.tolist() == wanted and len(wanted) < 100
    assert boxes.survivors(*(torch.tensor(each[:0]) for each in (rows, scores, groups)), threshold).tolist() == []


def test_a_cropped_box_is_the_tightest_rectangle_at_its_angle_around_what_is_seen():
    rows, window = rectangles(60), (15, 10, 50, 45)
    parts, shares = boxes.cropped(rows, np.tile(window, (60, 1)))
    assert {0, 1} < set(shares)
    for row, part, share in zip(rows, parts, shares):
        seen = shape(row).intersection(shapely.box(*window))
        assert share == pytest.approx(seen.area / shape(row).area)
        if share:
            axes = np.stack([row[2:4] - row[:2], row[6:] - row[:2]], axis=1)
            along = shapely.get_coordinates(seen) @ axes
            wanted = boxes.corners_of(np.concatenate([along.min(0), along.max(0)]))
            np.testing.assert_allclose(part.reshape(4, 2) @ axes, wanted, atol=1e-8)


def test_a_turn_keeps_an_oriented_box_and_its_measures():
    rows = rectangles(5)
    turned = boxes.mapped(rows, np.tile([[0.6, -0.8, 5], [0.8, 0.6, 7]], (5, 1, 1)))
    np.testing.assert_allclose(boxes.sides(turned), boxes.sides(rows))
    np.testing.assert_allclose(boxes.areas(turned), [shape(row).area for row in rows])
    np.testing.assert_allclose(boxes.centres(turned), boxes.centres(rows) @ [[0.6, 0.8], [-0.8, 0.6]] + [5, 7])


def test_the_tri_modal_detector_refuses_oriented_boxes():
    with pytest.raises(ValueError, match="horizontal boxes only"):
        create_model("trimodal-b0", 1, boxes="oriented")
