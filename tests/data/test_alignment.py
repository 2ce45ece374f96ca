"""Sensors that don't line up."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from fusedet import create_model, load_model, open_dataset, save_model, train
from fusedet.data import DataOptions
from fusedet.data.offset import estimate_offset
from fusedet.data.synthetic import generate
from tests.data.builders import YOLO_BOX, noise, refused, rgb, write, yolo_set
from tests.data.test_inspect import inspect

ROWS = ((2.0, 0.0, 10.5), (0.0, 2.0, -3.5), (0.0, 0.0, 1.0))  # a box's x, y go to 2 x + 10, 2 y - 4


def saved(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.fixture
def dvtod(tmp_path):
    """A hot object that fills the box, which was drawn on the thermal frame."""
    heat = np.full((32, 40), 40, np.uint8)
    heat[8:24, 10:30] = 200
    for split in ("train", "val"):
        write(tmp_path / f"vis1/images/{split}/1.png", rgb(len(split), (96, 54)))
        write(tmp_path / f"ir1/images/{split}/1.png", heat)
        for sensor in ("vis1", "ir1"):
            write(tmp_path / f"{sensor}/labels/{split}/1.txt", f"1 {YOLO_BOX}")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("h.txt", "\ufeff# thermal to RGB, 2024\r\n2 0 10.5\r\n0\t2 -3.5e0\r\n0 0 1\r\n"),
        ("h.csv", "2,0,10.5\n0,2,-3.5\n0,0,1"),
        ("h.json", json.dumps({"homography": ROWS}, indent=1)),
        ("h.txt", str(np.array(ROWS))),
        ("h.yml", "%YAML:1.0\nH: !!opencv-matrix\n  rows: 3\n  data: [ 2., 0., 10.5, 0., 2.,\n -3.5, 0., 0., 1. ]"),
        ("h.yaml", "- [2, 0, 10.5]\n- [0, 2, -3.5]\n- [0, 0, 1]"),
        ("h.npy", saved(np.array(ROWS))),
    ],
)
def test_a_homography_as_tools_save_it(tmp_path, name, content):
    assert DataOptions(align=write(tmp_path / name, content)).align == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("h.txt", "1 0 5\n0 1 5", "got 6 numbers"),
        ("h.txt", "1,5 0 0\n0 1 0\n0 0 1", "got 10 numbers"),
        ("h.txt", "1 0 nan\n0 1 0\n0 0 1", "expected a number"),
        ("h.txt", "1 0 0\n1 0 0\n0 0 1", "no inverse"),
        ("h.npy", saved(np.array([{}])), "not an array of numbers"),
    ],
)
def test_a_file_that_is_no_homography_is_named(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        DataOptions(align=write(tmp_path / name, content))


def test_a_homography_for_other_frames_is_refused(tmp_path):
    refused(yolo_set(tmp_path), "doesn't put this 40x32 frame", align=[[1, 0, 500], [0, 1, 0], [0, 0, 1]])
    refused(tmp_path, "no such homography file", align=tmp_path / "absent.txt")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_whole_shift_moves_thermal_exactly_and_leaves_rgbs_boxes(tmp_path, dtype):
    write(yolo_set(tmp_path) / "infrared/train/a.png", noise(32, 40).astype(dtype))
    shift = [[1, 0, 3], [0, 1, -2], [0, 0, 1]]
    (before, target), (after, moved) = (open_dataset(tmp_path, align=align)[0] for align in ("none", shift))
    assert after[3, :-2, 3:].equal(before[3, 2:, :-3]) and not after[3, :, :3].any()
    assert after[:3].equal(before[:3]) and moved["boxes"].equal(target["boxes"])
    assert open_dataset(tmp_path, align=shift, labels="thermal")[0][1]["boxes"].tolist() == [[13, 6, 33, 22]]


@pytest.mark.parametrize("labels", [None, "rgb"])
def test_boxes_drawn_on_thermal_move_with_it(dvtod, labels):
    dataset = open_dataset(dvtod, align=ROWS, labels=labels)
    image, target = dataset[0]
    rows, columns = np.nonzero(image[3].numpy() > 120 / 255)
    assert target["boxes"].tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert target["boxes"].tolist() == [[30, 12, 70, 44]]
    assert not dataset.problems and dataset.planes(0, ["rgb"]).keys() == {"rgb"}


@pytest.mark.parametrize("described", [False, True])
def test_rgb_alone_does_not_get_misplaced_boxes(dvtod, described):
    if described:
        keys = (f"{s}_{m}: {f}/images/{s}" for s in ("train", "val") for m, f in (("rgb", "vis1"), ("ir", "ir1")))
        write(dvtod / "data.yaml", "\n".join([*keys, "names: [person, car, bicycle]"]))
    dataset = open_dataset(dvtod)
    assert dataset.misplaced and dataset.planes(0, ["thermal"]).keys() == {"thermal"}
    with pytest.raises(ValueError, match=r"thermal frames' pixels.*--align"):
        dataset.planes(0, ["rgb"])
    assert "boxes: horizontal; in the thermal frames' pixels" in inspect(dvtod, "--pairs", 0).output


def test_the_rgb_folder_alone_does_not_get_them_either(dvtod):
    with pytest.raises(ValueError, match="thermal frames' pixels.*folder of both sensors"):
        train(dvtod / "vis1", dvtod / "run")
    assert not open_dataset(dvtod / "ir1").misplaced


def test_the_homography_travels_with_the_weights(tmp_path):
    file = write(tmp_path / "h.json", ROWS)
    save_model(create_model("cmee-n", 1, width=1 / 64, fusion="add", align=file), tmp_path / "weights.safetensors")
    file.unlink()
    assert load_model(tmp_path).config.camera["align"] == ROWS


def test_inspect_reports_a_large_offset_until_it_is_aligned(tmp_path):
    root = generate(tmp_path / "set", train=12, val=2)
    assert not estimate_offset([open_dataset(root)]).large
    for file in root.glob("visible/*/*"):
        write(file, np.roll(np.array(Image.open(file)), (-3, 7), (0, 1)))
    assert estimate_offset([open_dataset(root)])[:2] == pytest.approx((7, -3), abs=0.3)
    assert "large offset" in inspect(root, "--pairs", 0).output
    mended = inspect(root, "--pairs", 0, "--align", write(tmp_path / "h.txt", "1 0 7\n0 1 -3\n0 0 1")).output
    assert "sensor offset: about" in mended and "no problems" in mended


def test_unrelated_or_blank_pictures_give_no_offset(tmp_path):
    assert estimate_offset([open_dataset(yolo_set(tmp_path))]) is None
    for seed, stem in enumerate("abc"):
        write(tmp_path / f"visible/train/{stem}.png", noise(64, 80, 3, seed=seed))
        write(tmp_path / f"infrared/train/{stem}.png", noise(64, 80, seed=9 + seed))
    assert estimate_offset([open_dataset(tmp_path)]) is None
