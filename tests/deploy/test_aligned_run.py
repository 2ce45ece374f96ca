"""A homography from training to every command that reads frames."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from fusedet import load_model, open_dataset, predict, train
from fusedet.evaluation import evaluate
from tests.data.builders import noise, voc, write

RIGHT = ((1, 0, 30), (0, 1, 0), (0, 0, 1))
QUICK = ("--no-pictures", "--max-detections", 1, "--overwrite")


@pytest.fixture(scope="module")
def aligned(pairs, tmp_path_factory):
    run = tmp_path_factory.mktemp("aligned")
    train(pairs, run, size=32, width=1 / 16, fusion="add", max_steps=1, device="cpu", evaluate=False, align=RIGHT)
    return run


def test_every_way_to_run_a_model_feeds_it_the_same_frame(fusedet, aligned, pairs, fed, tmp_path, caplog):
    dataset = open_dataset(pairs, "val", align=RIGHT)
    files = dataset.frames[0].rgb, dataset.frames[0].thermal
    for run in (
        lambda: evaluate(load_model(aligned), open_dataset(pairs, "val")),
        lambda: predict(aligned, *files),
        lambda: fusedet("predict", aligned, *files, "--out", tmp_path, *QUICK),
        lambda: fusedet("predict", aligned, pairs, "--out", tmp_path, *QUICK),
    ):
        fed.clear()
        run()
        assert fed[0].equal(dataset[0][0])
    assert "homography" not in caplog.text


def test_a_set_opened_with_no_homography_is_scored_with_none(aligned, pairs, fed):
    dataset = open_dataset(pairs, "val", align="none")
    evaluate(load_model(aligned), dataset)
    assert fed[0].equal(dataset[0][0])


def test_frames_of_another_size_are_warned_of(fusedet, aligned, tmp_path, caplog):
    files = [write(tmp_path / f"set/{sensor}/val/a.png", noise(80, 120)) for sensor in ("visible", "infrared")]
    write(tmp_path / "set/Annotations/val/a.xml", voc(("car", (4, 4, 20, 20))))
    predict(aligned, *([file] * 2 for file in files), batch=1)
    fusedet("predict", aligned, *files, "--out", tmp_path, *QUICK)
    fusedet("eval", aligned, tmp_path / "set", "--out", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["data_options"]["align"] == list(map(list, RIGHT))
    predict(aligned, *files, align=np.eye(3))
    predict(aligned, thermal=files[1])
    assert caplog.text.count("the run's homography is for 90x60 frames, not 120x80") == 3


def test_a_bordered_pair_is_cropped_though_thermal_has_moved(fusedet, aligned, fed, tmp_path):
    padded = np.pad(noise(512, 640, 4), [(100, 100), (100, 100), (0, 0)], constant_values=255)
    files = write(tmp_path / "val/valimg/a.bmp", padded[..., :3]), write(tmp_path / "val/valimgr/a.bmp", padded[..., 3])
    write(tmp_path / "val/vallabelr/a.xml", voc(("car", (120, 108, 136, 118))))
    image = open_dataset(tmp_path, "val", align=RIGHT)[0][0]
    for inputs in ([tmp_path], files):
        fusedet("predict", aligned, *inputs, "--out", tmp_path / "out", *QUICK)
    for each in fed:
        torch.testing.assert_close(each, image)
    predict(aligned, Image.new("RGB", (840, 712)), files[1], align="none")  # a dead camera
    assert [each.shape for each in fed] == [image.shape] * 3
