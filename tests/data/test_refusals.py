import shutil
import struct
import time
import zlib

import numpy as np
import pytest

from fusedet.data import open_dataset, open_splits
from fusedet.data.limits import MAX_BOXES
from tests.data.builders import BOX, YOLO_BOX, assert_frame, coco, noise, refused, rgb, thermal, voc, write, yolo_set


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.5", "expected 5 numbers"),
        ("1 0.5 0.5 0.5 0.5 0.9", "expected 5 numbers"),
        ("car 0.5 0.5 0.5 0.5", "expected a number, got 'car'"),
        ("1 0,5 0,5 0,5 0,5", "expected a number, got '0,5'"),
        ("1 nan 0.5 0.5 0.5", "expected a number, got 'nan'"),
        ("1 20 16 20 16", "20 16 20 16 look like pixels"),
        ("1 0.5 0.5 -0.2 0.5", "negative"),
        ("0.5 0.5 0.5 0.5 1", "the class must be a whole number"),
        ("-1 0.5 0.5 0.5 0.5", "the class must be a whole number"),
        ("1 10 8 30 8 30 24 10 24", "10 8 30 8 30 24 10 24 look like pixels"),
        ("1 .1 .1 .9 .1 .9 .9 .1 .9 0.8", "expected 5 numbers"),
        ("2 0.5 0.5 0.5 0.5", "class 2 has no name"),
    ],
)
def test_malformed_yolo_line(tmp_path, line, cause):
    file = write(yolo_set(tmp_path) / "labels/train/b.txt", f"1 {YOLO_BOX}\n\n{line}\n")
    refused(tmp_path, f"{file}, line 3: {cause}")


@pytest.mark.parametrize(("gone", "left"), [("infrared", "visible"), ("visible", "infrared")])
def test_missing_partner(tmp_path, caplog, gone, left):
    (yolo_set(tmp_path) / gone / "train/b.png").unlink()
    refused(tmp_path, f"{tmp_path / left}/train/b.png: no ")
    dataset = open_dataset(tmp_path, "train", skip_bad=True)
    assert dataset.stems == ["a", "c"]
    assert_frame(dataset, 1, 2, "car")
    assert f"left out: {tmp_path / left}/train/b.png" in caplog.text


def test_two_files_with_one_stem(tmp_path):
    write(yolo_set(tmp_path) / "visible/train/b.jpg", rgb())
    refused(tmp_path, "have the same stem")


@pytest.mark.parametrize("extension", ["png", "bmp", "tif", "webp"])
@pytest.mark.parametrize("kept", [0, 20, 600])
def test_image_cut_short(tmp_path, extension, kept):
    (yolo_set(tmp_path) / "visible/train/b.png").unlink()
    file = write(tmp_path / f"visible/train/b.{extension}", noise(32, 40, 3))
    file.write_bytes(file.read_bytes()[:kept])
    refused(tmp_path, f"{file}: corrupt image")


def test_png_damaged_in_the_middle(tmp_path):
    file = write(yolo_set(tmp_path) / "infrared/train/b.png", noise(32, 40))
    file.write_bytes(file.read_bytes()[:300] + b"\0" * 9 + file.read_bytes()[309:])
    refused(tmp_path, f"{file}: corrupt image")


@pytest.mark.parametrize("size", [(20_000, 10), (9_000, 9_000), (12_000, 12_000), (100_000, 100_000)])
def test_image_past_the_limits(tmp_path, size):
    file = yolo_set(tmp_path) / "visible/train/b.png"
    header = b"IHDR" + struct.pack(">II", *size) + file.read_bytes()[24:29]
    file.write_bytes(file.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.read_bytes()[33:])
    with pytest.raises(ValueError, match=r"b\.png: .* limit"):
        open_dataset(tmp_path, "train")


def test_too_many_boxes(tmp_path):
    file = write(yolo_set(tmp_path) / "labels/train/b.txt", f"1 {YOLO_BOX}\n" * (MAX_BOXES + 1))
    refused(tmp_path, f"{file}: 10,001 boxes")


def test_all_faults_are_told_at_once(tmp_path):
    write(yolo_set(tmp_path) / "labels/train/a.txt", "1 0.5")
    write(tmp_path / "infrared/train/c.png", b"<html>")
    with pytest.raises(ValueError, match=r"(?s)a\.txt, line 1.*c\.png"):
        open_splits(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<annotation>\n<object>", ": malformed XML: no element found: line 2"),
        ('<!DOCTYPE a [<!ENTITY e "car">]>' + voc(("&e;", BOX)), ": XML entities are not allowed"),
        (voc(("car", [1, 2, "x", 4])), ", object 1, <xmax>: expected a number"),
        (voc(("car", [0.1, 0.2, 0.5, 0.6])), ", object 1: 0.1 0.2 0.5 0.6 look normalised"),
        (voc(("car", [30, 24, 10, 8])), ", object 1: corners out of order in xmin 30"),
        (voc(("car", [10, 24, 30, 8])), ", object 1: corners out of order"),
        ('<annotations><image><box label="car" xtl="1"/></image></annotations>', ": not VOC XML: it has <box>"),
        ("<annotation><Object><name>car</name></Object></annotation>", ": not VOC XML: it has <Object>"),
        ("<tracklets><item/></tracklets>", ": not VOC XML: it has <tracklets>"),
        ("<annotation><object><name>car</name></object></annotation>", ", object 1: has no <bndbox>"),
    ],
)
def test_malformed_xml(tmp_path, content, cause):
    shutil.rmtree(yolo_set(tmp_path) / "labels")
    file = write(tmp_path / "Annotations/a.xml", content)
    refused(tmp_path, f"{file}{cause}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"images": [\n', ": malformed JSON: Expecting value: line 2"),
        ([{"image_id": 1}], ": not COCO annotations"),
        ({"images": []}, ": not COCO annotations: the key 'categories' is missing"),
        ({"categories": [{"id": 4, "name": None}]}, ": category 4 has no name"),
        (coco("abc", bbox=[1, 2, 3]), ", annotation 0 of a: bbox must be"),
        (coco("abc", bbox=[30, 8, -20, 16]), ", annotation 0 of a: negative size"),
        (coco("abc", category_id=9), ", annotation 0 of a: no category has id 9"),
        (coco("abc", image_id=9), ", annotation 0: no image has id 9"),
    ],
)
def test_malformed_coco(tmp_path, content, cause):
    shutil.rmtree(yolo_set(tmp_path) / "labels")
    file = write(tmp_path / "annotations/train.json", content)
    refused(tmp_path, f"{file}{cause}")


def test_yaml_tags_are_not_run(tmp_path):
    file = write(yolo_set(tmp_path) / "data.yaml", f"nc: 2\nnames: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    refused(tmp_path, f"{file}, line 2: YAML tags are not allowed")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("opening", ["[", "{a: ", "- "])
def test_nested_yaml_is_refused_before_it_is_parsed_whole(tmp_path, opening):
    file = write(yolo_set(tmp_path) / "data.yaml", "names:\n " + opening * 50_000)
    started = time.process_time()
    with pytest.raises(ValueError, match=f"{file.name}.*(nested past the limit of 32|nesting depth)"):
        open_dataset(tmp_path, "train")
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("person\n\ncar\n", "line 2: a blank line between names"),
        ("# ids\nperson\ncar\n\n\nbus\n", "line 4: a blank line between names"),
        ("label\nperson\ncar\n", "line 1: 'label' may be a header or a class"),
    ],
)
def test_class_names_whose_ids_are_unclear(tmp_path, text, cause):
    refused(tmp_path, f"{write(yolo_set(tmp_path) / 'classes.txt', text)}, {cause}")


@pytest.mark.parametrize("size", [(32, 40), (80, 32)])
def test_sensors_of_very_different_shape(tmp_path, size):
    file = write(yolo_set(tmp_path) / "visible/train/b.png", rgb(1, size))
    refused(tmp_path, f"{file} is {size[0]}x{size[1]} and {tmp_path}/infrared/train/b.png is 40x32")
    dataset = open_dataset(tmp_path, "train", stretch=True)
    assert dataset[1][0].shape == (4, size[1], size[0])
    assert "different shapes" in dataset.problems[0].kind


def test_yaml_aliases_are_not_expanded(tmp_path):
    levels = "".join(f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]\n" for n in range(30))
    file = write(yolo_set(tmp_path) / "data.yaml", f"l0: &l0 [a]\n{levels}names: *l30")
    refused(tmp_path, f"{file}: `names` must be")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{"a": 1}], dtype=object), "not a plain .npy array"),
        (np.zeros((5, 32, 40), np.uint8), "expected (H, W, 5) uint8"),
        (np.zeros((32, 40, 5), np.float32), "expected (H, W, 5) uint8"),
        (np.zeros((32, 40, 4), np.uint8), "has 4 channels, the other frames 5"),
        (b"\x93NUMPY", "not a plain .npy array"),
    ],
)
def test_bad_npy(tmp_path, array, cause):
    for stem in "ab":
        write(tmp_path / f"images/{stem}.npy", noise(32, 40, 5))
    write(tmp_path / "labels/a.txt", f"0 {YOLO_BOX}")
    refused(tmp_path, f"{write(tmp_path / 'images/c.npy', array)}: {cause}")


def test_no_labels_found(tmp_path):
    shutil.rmtree(yolo_set(tmp_path) / "labels/train")
    refused(tmp_path, "found no labels for the split 'train'")
    write(tmp_path / "labels/train/a_ir.txt", f"1 {YOLO_BOX}")
    refused(tmp_path, "no label has the stem of an image")
    shutil.rmtree(tmp_path / "labels")
    refused(tmp_path, "found the images but no labels")


def test_not_a_data_set(tmp_path):
    refused(tmp_path / "gone", "gone doesn't exist")
    write(tmp_path / "holiday/a.png", thermal())
    refused(tmp_path, "no known layout")
    yolo_set(tmp_path / "one"), yolo_set(tmp_path / "two")
    refused(tmp_path, "holds several data sets")
    refused(tmp_path / "one", "unknown layout 'kitti'; choose from dronevehicle", layout="kitti")
