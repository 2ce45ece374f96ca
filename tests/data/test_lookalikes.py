"""Inputs that look like others, and must not be read as those."""

import numpy as np
import pytest
from PIL import Image

from fusedet.data import open_dataset
from fusedet.data.images import read_pixels
from fusedet.data.palettes import colours_of
from fusedet.data.thermal import scene_range
from tests.data.builders import noise, pairs, refused, write, yolo_set


@pytest.mark.parametrize("first", ["ClassName", "Class list", "nc: 2", "-- list", "/* c */", "list of classes"])
def test_a_header_takes_no_id(tmp_path, first):
    write(yolo_set(tmp_path) / "classes.txt", f"{first}\nperson\ncar\n")
    assert open_dataset(tmp_path).classes == ["person", "car"]


@pytest.mark.parametrize("first", ["shipping labels", "road_names", "My set\n====="])
def test_what_may_be_a_header_or_a_class_is_refused(tmp_path, first):
    write(yolo_set(tmp_path) / "classes.txt", f"{first}\nperson\ncar\n")
    refused(tmp_path, "may be a header or a class")


def test_ids_after_the_names_count(tmp_path):
    write(yolo_set(tmp_path) / "classes.txt", "name,id\ncar,1\nperson,0\n")
    assert open_dataset(tmp_path).classes == ["person", "car"]


@pytest.mark.parametrize("stems", [["DJI_01_1_V", "DJI_02_1_T"], ["rgb_1", "ir_1"], ["a_T", "b_T"]])
def test_thermal_files_without_partners_are_not_taken_for_rgb(tmp_path, stems):
    refused(pairs(tmp_path, stems, "images/{}.png", None), "is named as a thermal frame", "all")


@pytest.mark.parametrize(
    ("dtype", "base", "border", "other"),
    [
        (np.float32, 293, 0, -9999),
        (np.uint16, 7500, 16383, 65535),
        (np.uint16, 7500, 1, 0),
        (np.uint16, 7500, 0, 65535),
    ],
)
@pytest.mark.parametrize("spot", [np.s_[20, 20], np.s_[10:14, 18:22]], ids=["pixel", "hole"])
def test_a_second_extreme_does_not_hide_a_border(dtype, base, border, other, spot):
    frame = base + (noise(32, 40) // 16).astype(dtype)
    frame[:, -3:], frame[spot] = border, other
    assert scene_range(frame) == (base, base + 15)


def test_a_deep_tiff_whose_zero_is_white(tmp_path):
    counts = noise(8, 8).astype(np.uint16) + 7000
    Image.fromarray(counts).save(tmp_path / "a.tif")
    black_is_zero = b"\x06\x01\x03\x00\x01\x00\x00\x00\x01"
    write(tmp_path / "b.tif", (tmp_path / "a.tif").read_bytes().replace(black_is_zero, black_is_zero[:-1] + b"\0"))
    assert (read_pixels(tmp_path / "b.tif", "L") == 65535 - counts).all()


def test_a_reversed_palette_can_be_named(tmp_path):
    heat = np.tile(np.arange(256), (8, 1))
    file = write(tmp_path / "a.png", colours_of("viridis")[255 - heat].astype(np.uint8))
    assert np.abs(read_pixels(file, "L", palette="viridis_r") - heat).max() <= 1
