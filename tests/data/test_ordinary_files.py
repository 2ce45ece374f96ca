"""Sensors' endings, sets of one sensor, oriented labels and frames with no labels."""

import math

import pytest

from fusedet.data import open_dataset, open_splits
from fusedet.data.dataset import read_planes
from fusedet.data.record import open_as_trained
from tests.data.builders import BOX, YOLO_BOX, assert_frame, coco, pairs, refused, rgb, thermal, voc, write

CLASSES = ["person", "car"]


@pytest.mark.parametrize(
    ("visible", "infrared", "labels"),
    [
        ("images/visible/{}.png", "images/infrared/{}.png", "labels/visible/{}.txt"),
        ("images/visible/{}.png", "images/infrared/{}.png", "labels/{}.txt"),
        ("flight/visible/{}.png", "flight/infrared/{}.png", "flight/labels/{}.txt"),
        ("visible/{}_W.png", "thermal/{}_T.png", "labels/{}_W.txt"),
        ("visible/{}_V.png", "thermal/{}_T.png", "labels/{}_T.txt"),
        ("visible/{}.png", "thermal/{}-ir.png", "labels/{}.txt"),
        ("images/{}_co.png", "images/{}_ir.png", "labels/{}.txt"),
        ("images/{}.png", "images/{}_thermal.png", "labels/{}.txt"),
        ("{}_RGB.png", "{}_PreviewData.png", "{}_PreviewData.txt"),
    ],
)
def test_sets_with_no_split_folders(tmp_path, visible, infrared, labels):
    train, val = open_splits(pairs(tmp_path, "abcde", visible, infrared, labels), classes=CLASSES)
    assert (train.stems, val.stems, val.problems) == (list("abcd"), ["e"], [])
    assert_frame(val, 0, 4, "car")


def test_an_ending_that_both_sensors_have_stays_in_the_stem(tmp_path):
    assert open_dataset(pairs(tmp_path, ["a_ir"]), "all").stems == ["a_ir"]


def test_a_labels_ending_says_whose_pixels_it_is_in(tmp_path):
    write(tmp_path / "images/a_W.png", rgb(0, (80, 64)))
    write(tmp_path / "images/a_T.png", thermal())
    write(tmp_path / "Annotations/a_T.xml", voc(("car", BOX)))
    write(tmp_path / "Annotations/a_W.xml", voc(("bus", BOX)))
    assert_frame(open_dataset(tmp_path, "all"), 0, 0, "car", [2 * side for side in BOX])
    assert_frame(open_dataset(tmp_path, "all", labels="rgb"), 0, 0, "bus")


def test_lists_and_coco_files_may_carry_the_endings(tmp_path):
    write(pairs(tmp_path, "ab", "rgb/{}_co.png", "ir/{}_ir.png", None) / "train.json", coco(["b_co"]))
    assert_frame(open_dataset(tmp_path, "train"), 0, 1, "car")


def test_a_file_without_its_twin_is_refused(tmp_path):
    (pairs(tmp_path, "ab", "images/{}_co.png", "images/{}_ir.png") / "images/b_ir.png").unlink()
    refused(tmp_path, "b_co.png: no thermal image has the stem 'b'")


@pytest.mark.parametrize(
    ("folder", "options", "sensor"),
    [
        ("infrared/train", {}, "thermal"),
        ("train/lwir", {}, "thermal"),
        ("visible/train", {}, "rgb"),
        ("images/train", {}, "rgb"),
        ("images/train", {"sensor": "thermal"}, "thermal"),
    ],
)
@pytest.mark.parametrize("described", [False, True])
def test_one_sensor(tmp_path, folder, options, sensor, described):
    write(tmp_path / folder / "a.png", rgb() if sensor == "rgb" else thermal())
    write(tmp_path / "labels/train/a.txt", f"0 {YOLO_BOX}")
    path = write(tmp_path / "data.yaml", f"train: {folder}") if described else tmp_path
    dataset = open_dataset(path, "train", **options)
    image, target = dataset[0]
    assert (dataset.modalities, target["boxes"].tolist()) == ((sensor,), [BOX])
    assert (image[:, 3, 3] * 255).round().tolist() == ([20, 90, 160] if sensor == "rgb" else [200])
    assert list(read_planes(dataset.frames[0], dataset.options, ("rgb", "thermal", "event"))) == [sensor]


@pytest.mark.parametrize("described", [False, True])
@pytest.mark.parametrize("twin", ["heat/train/{}.png", "infrared/later/on/{}.png"])
def test_half_of_a_paired_set_is_not_taken_for_a_whole_one(tmp_path, twin, described):
    pairs(tmp_path, "a", "visible/train/{}.png", twin, "labels/train/{}.txt")
    path = write(tmp_path / "data.yaml", "train: visible/train") if described else tmp_path
    refused(path, f"{tmp_path / twin.split('/')[0]} may be the other sensor's")
    assert open_dataset(path, "train", sensor="rgb").modalities == ("rgb",)


def robndbox(width, height, angle):
    sides = f"<cx>20</cx><cy>16</cy><w>{width}</w><h>{height}</h><angle>{angle}</angle>"
    return f"<annotation><object><name>car</name><robndbox>{sides}</robndbox></object></annotation>"


@pytest.mark.parametrize(
    ("file", "content", "box"),
    [
        ("labels/{}.txt", "1 0.5 0.25 0.75 0.5 0.5 0.75 0.25 0.5", BOX),
        ("labels/{}.txt", "1 0.25 0.5 0.5 0.75 0.75 0.5 0.6 0.3 0.5 0.25", BOX),
        ("labels/{}.txt", "1 -0.3 0.5 0.5 1.25 0.75 0.5 0.5 0.25", [0, 8, 30, 32]),
        ("labels/{}.txt", "20 8 30 16 20 24 10 16 car", BOX),
        ("labelTxt/{}.txt", "imagesource:GoogleEarth\ngsd:0.1\n20.0 8 10 16 20 24 30 16 car 1", BOX),
        ("Annotations/{}.xml", robndbox(16, 20, math.pi / 2), BOX),
        ("Annotations/{}.xml", robndbox(10, 5, math.atan2(3, 4)), [14.5, 11, 25.5, 21]),
    ],
)
def test_oriented_boxes_are_enclosed(tmp_path, file, content, box):
    dataset = open_dataset(pairs(tmp_path, "a", labels=file, content=content), "all", classes=CLASSES)
    assert_frame(dataset, 0, 0, "car", box)


def test_dota_names_with_spaces(tmp_path):
    pairs(tmp_path, "a", content="20 8 30 16 20 24 10 16 freight car 0")
    assert_frame(open_dataset(tmp_path, "all"), 0, 0, "freight car")


@pytest.mark.parametrize("folders", [("visible/{}.png", "infrared/{}.png"), ("rgb/test/{}.png", "ir/test/{}.png")])
def test_frames_with_no_labels_open_whole_for_prediction(tmp_path, folders, caplog):
    dataset = open_as_trained(tmp_path, pairs(tmp_path, "abcde", *folders, None), "val", {}, need_labels=False)
    assert (dataset.stems, caplog.text) == (list("abcde"), "")
