import itertools
import shutil

import pytest

from fusedet.data import open_dataset, open_splits, save_data_record
from fusedet.data.holdout import held_out_stems
from fusedet.data.record import open_as_trained, warn_if_trained_on
from tests.data.builders import YOLO_BOX, rgb, thermal, write, yolo_set


def unsplit_set(root, numbers):
    for number in numbers:
        write(root / f"images/{number}.png", rgb())
        write(root / f"imagesIR/{number}.png", thermal())
        write(root / f"labels/{number}.txt", f"0 {YOLO_BOX}")
    return root


def test_val_is_preferred_and_test_stands_in(tmp_path):
    train, val = open_splits(yolo_set(tmp_path, {"train": "abc", "valid": "d", "test": "e"}))
    assert (train.stems, val.stems, val.held_out) == (["a", "b", "c"], ["d"], False)
    for folder in tmp_path.glob("*/valid"):
        shutil.rmtree(folder)
    train, val = open_splits(tmp_path)
    assert (len(train), val.stems, val.split, open_dataset(tmp_path, "val").stems) == (3, ["e"], "test", ["e"])


def test_a_lone_train_split_opens_whole_and_training_holds_out(tmp_path):
    yolo_set(tmp_path, {"train": "abcde"})
    assert len(open_dataset(tmp_path, "train")) == 5
    assert [side.stems for side in open_splits(tmp_path)] == [list("abcd"), ["e"]]
    with pytest.raises(ValueError, match="has no split 'val'; it has train"):
        open_dataset(tmp_path, "val")


def test_an_unsplit_set_is_partitioned_in_frame_order(tmp_path):
    train, val = open_splits(unsplit_set(tmp_path, range(1, 11)))
    assert (len(train), val.stems) == (8, ["10", "9"])
    assert [open_dataset(tmp_path, side).stems for side in ("train", "val")] == [train.stems, val.stems]


def test_held_out_frames_are_few_long_runs_by_day_and_by_night():
    for prefix, count in (lengths := {"frame_": 6412, "nframe_": 4077}).items():
        held = held_out_stems([f"{name}{n}" for name, length in lengths.items() for n in range(length)], 0.2)
        flags = [f"{prefix}{n}" in held for n in range(count)]
        assert sum(flags) == round(0.2 * count)
        assert sum(flag for flag, _ in itertools.groupby(flags)) == 5


def test_the_record_gives_the_runs_own_frames_after_the_set_grows_and_moves(tmp_path):
    train, val = open_splits(unsplit_set(tmp_path / "data", range(10)), classes=["drone"], holdout=0.3)
    save_data_record(tmp_path, train, val)
    moved = unsplit_set(tmp_path / "data", range(10, 20)).rename(tmp_path / "moved")
    reopened = open_as_trained(tmp_path, moved, "val", {})
    assert (reopened.stems, reopened.classes) == (["7", "8", "9"], ["drone"])


def test_frames_that_the_run_trained_on_are_pointed_out(tmp_path, caplog):
    train, val = open_splits(yolo_set(tmp_path / "first"))
    save_data_record(tmp_path, train, val)
    warn_if_trained_on(tmp_path, val)
    assert not caplog.text
    warn_if_trained_on(tmp_path, open_dataset(yolo_set(tmp_path / "second", {"val": "ce"}), "val"))
    assert "1 of these frames have the stems of frames the run trained on: c" in caplog.text


def test_training_frames_without_any_box_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no box of the classes person"):
        open_splits(yolo_set(tmp_path), classes=["person"])
