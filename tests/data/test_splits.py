import itertools
import shutil
from pathlib import Path

import pytest

from fusedet import create_model, save_model
from fusedet.data import open_dataset, open_splits, save_data_record
from fusedet.data.holdout import held_out_stems
from fusedet.data.record import open_as_trained, warn_if_trained_on
from tests.data.builders import YOLO_BOX, noise, refused, rgb, thermal, write, yolo_set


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


def test_copies_of_training_frames_are_seen_under_any_name(tmp_path, caplog):
    yolo_set(tmp_path / "set")
    for folder, extension in (("visible", "png"), ("infrared", "png"), ("labels", "txt")):
        shutil.copy(tmp_path / f"set/{folder}/train/b.{extension}", tmp_path / f"set/{folder}/val/copy.{extension}")
    shutil.copy(tmp_path / "set/visible/train/c.png", tmp_path / "set/visible/val/d.png")  # as black frames are
    copy = f"(1): {tmp_path}/set/visible/val/copy.png = {tmp_path}/set/visible/train/b.png"
    train, val = open_splits(tmp_path / "set")
    assert copy in caplog.text
    save_data_record(tmp_path, train, val)
    for run in (tmp_path, tmp_path / "set"):  # with a record, and with none
        caplog.clear()
        warn_if_trained_on(run, val)
        assert copy in caplog.text


def test_frames_that_differ_in_one_byte_are_no_copies(tmp_path):
    frame = noise(64, 64, 5)
    for name in ("train/a", "val/b", "val/c"):
        frame[0, 0, 0] += name == "val/c"
        write(tmp_path / f"images/{name}.npy", frame)
        write(tmp_path / f"labels/{name}.txt", f"0 {YOLO_BOX}")
    assert [Path(problem.where.split(" = ")[0]).stem for problem in open_splits(tmp_path)[1].problems] == ["b"]


@pytest.fixture
def trimodal(tmp_path):
    """Ten frames with a box, one with an empty label file and one with none."""
    for number in range(12):
        write(tmp_path / f"set/images/frame_{number}.npy", noise(8, 8, 5, seed=number))
        if number != 3:
            write(tmp_path / f"set/labels/frame_{number}.txt", f"0 {YOLO_BOX}" if number != 5 else "\n")
    return tmp_path / "set"


# The sorted frames with a box are 0, 1, 10, 11, 2, 4, 6, 7, 8, 9. Of ten, scikit-learn's seed 42 tests places 8 and 1.
AUTHORS_TEST = ["frame_1", "frame_8"]


def test_the_trimodal_authors_split(trimodal, tmp_path):
    train, val = open_splits(trimodal, authors_split=True)
    assert (len(train), val.stems) == (8, AUTHORS_TEST)
    write(trimodal / "images/frame_0.npy", b"broken")
    assert open_dataset(trimodal, "test", authors_split=True, skip_bad=True).stems == AUTHORS_TEST
    refused(yolo_set(tmp_path / "other"), "is for the tri-modal set", authors_split=True)


@pytest.mark.parametrize("converted", [False, True])
def test_a_converted_checkpoint_is_scored_on_its_authors_split(trimodal, tmp_path, converted):
    options = {"fusion": "cmx", "short_side": 800 if converted else None}
    save_model(create_model("trimodal-b0", num_classes=1, **options), run := tmp_path / "theirs.safetensors")
    ours = open_dataset(trimodal, "val").stems
    assert open_as_trained(run, trimodal, "val", {}).stems == (AUTHORS_TEST if converted else ours)
    assert open_as_trained(run, trimodal, "val", {"authors_split": False}).stems == ours


def test_training_frames_without_any_box_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no box of the classes person"):
        open_splits(yolo_set(tmp_path), classes=["person"])
