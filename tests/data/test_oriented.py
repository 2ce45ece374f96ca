"""Every format gives the same corners."""

import logging
import math

import numpy as np
import pytest

from fusedet.boxes import iou, rows_of
from fusedet.data import open_dataset
from fusedet.data.synthetic import generate
from tests.data.builders import BOX, SIZE, coco, pairs, refused, rgb, thermal, voc, write, yolo_set

CORNERS = np.array([[15, 6], [31, 18], [25, 26], [9, 14]])  # 20 by 10, centred on (20, 16), with sin = 0.6
ORDERS = {"clockwise": [0, 1, 2, 3], "anticlockwise": [0, 3, 2, 1], "row by row": [0, 1, 3, 2]}


def text(values):
    return " ".join(map(str, np.ravel(values)))


def robndbox(angle):
    values = f"<cx>20</cx><cy>16</cy><w>20</w><h>10</h><angle>{angle}</angle>"
    return f"<annotation><object><name>car</name><robndbox>{values}</robndbox></object></annotation>"


def one_frame(root, path, content):
    write(pairs(root, "a", labels=None) / path, content)
    return root


def vedai(root, corners):
    write(root / "Vehicules512/1_co.png", rgb())
    write(root / "Vehicules512/1_ir.png", thermal())
    write(root / "Annotations512/1.txt", f"20 16 0.64 1 1 0 {text(corners.T)}")
    return root


FORMATS = {
    "yolo": lambda root, c: one_frame(root, "labels/a.txt", f"0 {text(c / SIZE)}"),
    "dota": lambda root, c: one_frame(root, "labelTxt/a.txt", f"gsd:0.1\n{text(c)} car 0"),
    "polygon": lambda root, c: one_frame(root, "Annotations/a.xml", voc(("car", c.ravel()))),
    "robndbox": lambda root, c: one_frame(root, "Annotations/a.xml", robndbox(math.asin(0.6))),
    "vedai": vedai,
    "coco": lambda root, c: one_frame(root, "annotations.json", coco("a", bbox=[9, 6, 22, 20], corners=c.tolist())),
    "coco polygon": lambda root, c: one_frame(
        root, "annotations.json", coco("a", bbox=[9, 6, 22, 20], segmentation=[c.ravel().tolist()])
    ),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("form", FORMATS)
def test_corners_come_clockwise_whatever_the_format_and_order(tmp_path, form, order):
    FORMATS[form](tmp_path, CORNERS[ORDERS[order]])
    target = open_dataset(tmp_path, "all", boxes="oriented")[0][1]
    np.testing.assert_allclose(target["corners"], [CORNERS], atol=1e-4)
    horizontal = open_dataset(tmp_path, "all")[0][1]
    assert "corners" not in horizontal
    for boxes in (target["boxes"], horizontal["boxes"]):
        np.testing.assert_allclose(boxes, [[9, 6, 31, 26]], atol=1e-4)


def test_a_longer_polygon_becomes_its_smallest_rectangle_in_pixels(tmp_path):
    outline = np.insert(CORNERS, 1, [21, 14], axis=0)
    target = open_dataset(FORMATS["yolo"](tmp_path, outline), "all", boxes="oriented")[0][1]
    assert iou(rows_of(target).numpy(), CORNERS.reshape(1, 8)) == pytest.approx(1)


def test_a_box_may_reach_past_the_frame_but_needs_an_area_in_it(tmp_path):
    past, outside, line = CORNERS - [15, 0], [[-9, 3], [3, -9], [0, -12], [-12, 0]], [[1, 1], [2, 2], [9, 9], [5, 5]]
    one_frame(tmp_path, "labels/a.txt", "\n".join(f"0 {text(np.divide(c, SIZE))}" for c in (past, outside, line)))
    dataset = open_dataset(tmp_path, "all", boxes="oriented")
    np.testing.assert_allclose(dataset[0][1]["corners"], [past], atol=1e-4)
    assert [problem.where[-6:] for problem in dataset.problems] == ["line 2", "line 3"]


def test_dronevehicles_border_is_cut_from_a_box_that_stays_a_rectangle(tmp_path):
    write(tmp_path / "val/valimg/1.jpg", rgb(size=(840, 712)))
    write(tmp_path / "val/valimgr/1.jpg", thermal(size=(840, 712)))
    inside, across = CORNERS + 100, CORNERS + [77, 100]  # only the part from (0, 12) on is in the picture
    write(tmp_path / "val/vallabelr/1.xml", voc(("car", inside.ravel()), ("bus", across.ravel())))
    corners = open_dataset(tmp_path, "val", boxes="oriented")[0][1]["corners"]
    np.testing.assert_allclose(corners, [CORNERS, [[0, 12], [8, 18], [2, 26], [-6, 20]]], atol=1e-4)


def test_horizontal_labels_are_upright_boxes_and_that_is_said(tmp_path, caplog):
    write(yolo_set(tmp_path) / "labels/train/b.txt", "")
    with caplog.at_level(logging.WARNING):
        dataset = open_dataset(tmp_path, boxes="oriented")
    assert dataset[0][1]["corners"].tolist() == [[[10, 8], [30, 8], [30, 24], [10, 24]]]
    assert dataset[0][1]["boxes"].tolist() == [BOX] and dataset[1][1]["corners"].shape == (0, 4, 2)
    assert "horizontal boxes only" in caplog.text


@pytest.mark.parametrize(
    ("path", "content", "difficult", "occlusion"),
    [
        ("labels/a.txt", f"{text(CORNERS)} small car 1\n{text(CORNERS)} small car", [True, False], [0, 0]),
        ("labels/a.txt", "% bbGt version=3\nperson 1 2 9 9 2 0 0 0 0 0 0", [False], [2]),
        ("annotations.json", coco("a", difficult=1, occlusion=1), [True], [1]),
        ("labels/a.xml", voc(("car", BOX)).replace("<bnd", "<difficult>1</difficult><bnd"), [True], [0]),
    ],
)
def test_flags_for_scoring(tmp_path, path, content, difficult, occlusion):
    [frame] = open_dataset(one_frame(tmp_path, path, content), "all").frames
    assert (frame.difficult.tolist(), frame.occlusion.tolist()) == (difficult, occlusion)


def test_refusals(tmp_path):
    refused(one_frame(tmp_path / "xml", "labels/a.xml", robndbox(37)), "looks like degrees", "all")
    refused(one_frame(tmp_path / "json", "coco.json", coco("a", corners=[1, 2])), "x and y of four points", "all")
    refused(tmp_path / "xml", "boxes must be horizontal or oriented", boxes="obb")


def test_the_demos_corners_hold_its_turned_objects(tmp_path):
    dataset = open_dataset(generate(tmp_path, train=8, val=1, oriented=True), boxes="oriented")
    pixels = np.stack(np.meshgrid(np.arange(96), np.arange(64)), axis=-1) + 0.5
    for index in range(4, 8):  # by night, thermal sees all of them
        image, target = dataset[index]
        covered = np.zeros((64, 96), bool)
        for first, second, _, last in target["corners"].numpy():
            along = (pixels - first) @ np.linalg.inv([second - first, last - first])
            covered |= (np.abs(along - 0.5) < 0.56).all(axis=-1)
        hot = image[3].numpy() > 0.6
        assert dataset.frames[index].turned and not (hot & ~covered).any() and hot[covered].mean() > 0.5
