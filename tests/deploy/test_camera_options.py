import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

from fusedet import load_model, train
from fusedet.data.synthetic import generate

CAMERA = {"bgr": True, "thermal_range": (7000, 9000), "palette": "iron"}
TINY = {"size": 32, "epochs": 1, "batch": 2, "device": "cpu", "evaluate": False}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    root = generate(tmp_path_factory.mktemp("deep"), train=2, val=2, size=48)
    for path in root.glob("infrared/*/*.png"):
        Image.fromarray(np.asarray(Image.open(path), np.uint16) + 7400).save(path)
    return root


@pytest.fixture(scope="module")
def copied(deep, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    train(deep, run, width=1 / 16, data_options=CAMERA, **TINY)
    return shutil.copy(run / "weights.safetensors", tmp_path_factory.mktemp("copy"))


def test_copied_weights_read_files_as_in_training(fusedet, copied, deep, pairs, tmp_path):
    assert load_model(copied).config.camera == CAMERA | {"align": None}
    fusedet("eval", copied, deep, "--out", tmp_path / "scores.json")
    options = json.loads((tmp_path / "scores.json").read_text())["data_options"]
    assert [options[name] for name in CAMERA] == [True, [7000, 9000], "iron"]
    eight_bits = ["predict", copied, pairs / "visible/val", pairs / "infrared/val", "--out", tmp_path / "out"]
    with pytest.raises(ValueError, match="7000 to 9000 can't apply"):
        fusedet(*eight_bits)
    assert "in 4 frames" in fusedet(*eight_bits, "--thermal-range", 0, 255)


def test_fine_tuning_keeps_what_it_is_not_told_to_change(copied, deep, tmp_path):
    train(deep, tmp_path, weights=copied, data_options={"bgr": False}, palette="jet", **TINY)
    assert load_model(tmp_path).config.camera == CAMERA | {"bgr": False, "palette": "jet", "align": None}
    assert json.loads((tmp_path / "data.json").read_text())["options"]["thermal_range"] == [7000, 9000]


def test_an_export_says_how_to_read_the_camera(fusedet, copied, tmp_path):
    fusedet("export", copied, "--out", tmp_path, "--palette", "jet")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert [metadata[name] for name in CAMERA] == [True, [7000, 9000], "jet"]


def test_an_rgb_model_does_not_take_its_pictures_for_thermal_ones(fusedet, make_run, pairs, tmp_path):
    run = make_run("cmee-n", size=64, width=1 / 16, modalities="rgb", thermal_range=(7000, 9000))
    assert "in 4 frames" in fusedet("predict", run, pairs / "visible/val", "--out", tmp_path, "--max-detections", 1)
