import json
import shutil

import numpy as np
import pytest
import torch

from fusedet import load_model, open_dataset, predict
from fusedet.evaluation import evaluate
from tests.data.builders import noise, write
from tests.deploy.test_predict import write_video

QUICK = ("--no-pictures", "--max-detections", 1, "--overwrite")


@pytest.fixture(scope="module")
def tiny(make_run):
    return make_run("cmee-n", size=64, width=1 / 16)


@pytest.mark.parametrize(
    ("missing", "present", "folder"), [("rgb", "thermal", "infrared"), ("thermal", "rgb", "visible")]
)
def test_a_missing_sensor_is_fed_as_evaluation_hides_it(fusedet, tiny, pairs, fed, tmp_path, missing, present, folder):
    evaluate(load_model(tiny), open_dataset(pairs, "val"), blank=missing)
    hidden, alone = torch.stack(fed), pairs / folder / "val"
    for inputs in ((alone, "--sensor", present), (alone, "--blank", missing), (pairs, "--blank", missing)):
        fed.clear()
        fusedet("predict", tiny, *inputs, "--out", tmp_path, *QUICK)
        assert torch.stack(fed).equal(hidden)
        assert json.loads((tmp_path / "predictions.json").read_text())["images"][0]["missing"] == [missing]


def test_an_image_with_no_twin_takes_a_flag_and_is_named(fusedet, tiny, pairs, fed, tmp_path, caplog):
    folders = [shutil.copytree(pairs / sensor / "val", tmp_path / sensor) for sensor in ("visible", "infrared")]
    (folders[0] / "nframe_00005.png").unlink()
    (folders[1] / "frame_00004.png").unlink()
    with pytest.raises(ValueError, match="no thermal image.*--unpaired"):
        fusedet("predict", tiny, *folders, "--out", tmp_path)
    fusedet("predict", tiny, *folders, "--out", tmp_path, "--unpaired", *QUICK)
    saved = json.loads((tmp_path / "predictions.json").read_text())["images"]
    assert [image.get("missing") for image in saved] == [None, None, ["thermal"], ["rgb"]]
    assert [image.flatten(1).any(1).tolist()[2:] for image in fed[2:]] == [[True, False], [False, True]]
    assert "from rgb alone (1)" in caplog.text and "nframe_00005" in caplog.text
    other = write(tmp_path / "other/x.png", noise(60, 90)).parent
    with pytest.raises(ValueError, match="has a twin"):
        fusedet("predict", tiny, folders[0], other, "--out", tmp_path, "--unpaired")


def test_a_lone_video_and_an_aligned_pair(fusedet, tiny, fed, tmp_path):
    pixels = noise(32, 48)
    videos = [write_video(tmp_path / name, [pixels] * 2, 25, "gray") for name in ("a.mkv", "b.mkv")]
    fusedet("predict", tiny, videos[0], "--sensor", "thermal", "--out", tmp_path, "--tile", *QUICK)
    homography = write(tmp_path / "h.txt", "1 0 4\n0 1 0\n0 0 1\n")
    fusedet("predict", tiny, *videos, "--align", homography, "--out", tmp_path, *QUICK)
    alone, _, moved, _ = ((image * 255).round().numpy() for image in fed)
    assert not alone[:3].any() and np.array_equal(alone[3], pixels)
    assert np.array_equal(moved[3, :, 4:], pixels[:, :-4]) and np.array_equal(moved[0], pixels)


def test_events_can_be_done_without(fusedet, make_run, pairs, fed, tmp_path):
    run = make_run("cmee-n", size=64, width=1 / 16, modalities="rgb,thermal,event")
    with pytest.raises(ValueError, match="reads event, and .* has only rgb, thermal; --blank event"):
        fusedet("predict", run, pairs, "--out", tmp_path)
    fusedet("predict", run, pairs, "--blank", "event", "--out", tmp_path, *QUICK)
    assert fed[0][:4].equal(open_dataset(pairs, "val")[0][0]) and not fed[0][4].any()


def test_flags_that_leave_nothing_are_refused(fusedet, tiny, pairs, tmp_path):
    colour, heat = pairs / "visible/val", pairs / "infrared/val"
    for arguments, message in (
        ((colour, "--sensor", "rgb", "--blank", "rgb"), "left with no sensor"),
        ((colour, "--blank", "event"), "can't blank 'event'"),
        ((colour, heat, "--sensor", "rgb"), "a lone input"),
        ((pairs, "--sensor", "rgb"), "has rgb, thermal; --blank thermal"),
        ((pairs, "--unpaired"), "is for a folder"),
    ):
        with pytest.raises(ValueError, match=message):
            fusedet("predict", tiny, *arguments, "--out", tmp_path)


def test_a_model_may_skip_the_middle_sensor(make_run, fed):
    colour, events = noise(32, 48, 3), noise(32, 48, seed=1)
    result = predict(make_run("cmee-n", size=64, width=1 / 16, modalities="rgb,event"), colour, event=events)
    assert np.array_equal((fed[0][4] * 255).round(), events) and not result.missing


def test_a_set_of_pairs_says_that_it_is_not_of_one_sensor(pairs, caplog):
    assert open_dataset(pairs, "val", sensor="thermal").modalities == ("rgb", "thermal")
    assert "in spite of --sensor" in caplog.text
