import numpy as np
import pytest

from fusedet.data import bin_events, open_dataset
from fusedet.data.synthetic import generate


def test_events_fall_into_frames_by_time_and_sum_by_polarity():
    events = [(2, 1, 5.07, -1), (0, 0, 5.0, 1), (0, 0, 5.033, 1), (0, 0, 5.034, 0), (1, 0, 5.01, 1), (1, 0, 5.02, 0)]
    expected = np.full((3, 2, 3), 128)
    expected[0, 0, 0], expected[1, 0, 0], expected[2, 1, 2] = 192, 96, 96
    np.testing.assert_array_equal(bin_events(events, 2, 3), expected)


def test_structured_events_in_microseconds_saturate():
    events = np.array([(1, 0, 40_000, True)] * 300, dtype=[("x", "u2"), ("y", "u2"), ("t", "u8"), ("p", "?")])
    assert bin_events(events, 1, 2, window=33_333, start=0, frames=3)[:, 0, 1].tolist() == [128, 255, 128]
    assert bin_events([], 1, 2).shape == (0, 1, 2)


def test_bad_events_are_refused():
    with pytest.raises(ValueError, match=r"event 1 \(x=3, y=0, t=0\) is outside the 3x2 sensor"):
        bin_events([(0, 0, 0, 1), (3, 0, 0, 1)], 2, 3)
    with pytest.raises(ValueError, match="unit of t"):
        bin_events([(0, 0, 0, 1), (0, 0, 1_000_000, 1)], 301, 391)


def test_neither_sensor_alone_sees_every_object(tmp_path):
    seen = set()
    for image, target in open_dataset(generate(tmp_path, train=24, val=1), "train"):
        for x1, y1, x2, y2 in target["boxes"].round().int().tolist():
            contrast = (image[:, (y1 + y2) // 2, (x1 + x2) // 2] - image.flatten(1).median(dim=1).values).abs()
            seen.add((bool(contrast[:3].max() > 0.2), bool(contrast[3] > 0.2)))
    assert seen == {(True, True), (True, False), (False, True)}


def test_generation_is_repeatable_and_can_add_events(tmp_path):
    pairs = open_dataset(generate(tmp_path, train=3, val=2), "val")[0][0]
    stacks = open_dataset(generate(tmp_path, train=3, val=2, event=True), "val")
    assert stacks.modalities == ("rgb", "thermal", "event")
    assert stacks[0][0][:4].equal(pairs)
    assert stacks[0][0][4].std() > 0
    assert not open_dataset(generate(tmp_path, train=3, val=2, seed=1), "val")[0][0].equal(pairs)


def test_generation_keeps_out_of_other_folders(tmp_path):
    (tmp_path / "classes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        generate(tmp_path)
    assert (tmp_path / "classes.txt").read_text() == "mine"
