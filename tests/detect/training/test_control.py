import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import fusedet
from fusedet.evaluation import Scorer
from fusedet.nets import weights
from fusedet.training.epochs import is_out_of_patience
from fusedet.training.step import Step


class Stopped(Exception):
    pass


def stop_after(epoch):
    def callback(row):
        if row["epoch"] == epoch:
            raise Stopped

    return callback


def weights_of(run, name="weights"):
    return (run / f"{name}.safetensors").read_bytes()


def test_frozen_parts_keep_their_weights_and_statistics(finished, data, tmp_path, monkeypatch):
    reads, read = [], weights.read_tensors
    monkeypatch.setattr(weights, "read_tensors", lambda *a: reads.append(a) or read(*a))
    options = {"freeze": "backbone.streams.*.stages.0, neck", "max_steps": 2, "evaluate": False, "device": "cpu"}
    fusedet.train(data, tmp_path, weights=finished, **options)
    before, after = (load_file(run / "weights.safetensors") for run in (finished, tmp_path))
    frozen = ("backbone.streams.0.stages.0.", "backbone.streams.1.stages.0.", "neck.")
    same = {key for key in before if torch.equal(before[key], after[key])}
    assert same >= {key for key in before if key.startswith(frozen)} and len(reads) == 1
    assert all(key.startswith(frozen) for key in same if key.endswith("running_mean") or key.startswith("head.pred"))


@pytest.mark.parametrize("frozen", ["backbone", "rpn,roi_heads"])
def test_either_half_of_the_two_stage_detector_trains_alone(frozen, data, tmp_path):
    options = {"size": 32, "stages": "1", "batch": 2, "max_steps": 1, "rois": 8, "evaluate": False, "device": "cpu"}
    fusedet.train(data, tmp_path, "trimodal-b0", freeze=frozen, **options)
    moments = {key.split(".")[1] for key in load_file(tmp_path / "checkpoint.safetensors") if key.startswith("optim")}
    assert moments == {"backbone", "rpn", "roi_heads"} - set(frozen.split(","))


def test_early_stopping_the_best_weights_and_the_loggers_survive_a_resume(data, tiny, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    maps = iter([0.125, 0.5, 0.25, 0.25, 0.5])  # the third epoch is scored again on resuming
    monkeypatch.setattr(Scorer, "__call__", lambda *_: SimpleNamespace(map50=1.0, map75=0.0, map=next(maps)))
    options, by_epoch = tiny | {"epochs": 9, "batch": 8, "patience": 2, "tensorboard": True, "resume": True}, {}

    def remember(row):
        by_epoch[row["epoch"]] = weights_of(tmp_path)
        stop_after(3)(row)

    with pytest.raises(Stopped):
        fusedet.train(data, tmp_path, callback=remember, **options)
    rows = []
    assert fusedet.train(data, tmp_path, callback=rows.append, **options) == rows[-1]
    assert [(row["epoch"], row["mAP"]) for row in rows] == [(3, 0.25), (4, 0.5)]
    assert weights_of(tmp_path, "best") == by_epoch[2] != weights_of(tmp_path)
    curve = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val/mAP")
    assert [(point.step, point.value) for point in curve] == [(1, 0.125), (2, 0.5), (3, 0.25), (4, 0.5)]
    assert fusedet.train(data, tmp_path, **options)["epoch"] == 4

    fusedet.train(data, tmp_path, overwrite=True, max_steps=1, evaluate=False, **tiny)
    assert not [*tmp_path.glob("best*"), *tmp_path.glob("tensorboard/*")]


def test_patience_is_judged_only_at_a_score():
    history = [{"epoch": 1, "mAP": 0.5}, {"epoch": 2}, {"epoch": 3}, {"epoch": 4, "mAP": 0.4}]
    assert [is_out_of_patience(history[:count], 2) for count in range(5)] == [False] * 4 + [True]


def test_tensorboard_is_optional(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ValueError, match="pip install tensorboard"):
        fusedet.train(data, tmp_path, tensorboard=True)


def test_opened_data_sets_train_as_their_path_does(finished, data, tiny, tmp_path):
    fusedet.train(fusedet.open_dataset(data), tmp_path, evaluate=False, **tiny)
    assert weights_of(tmp_path) == weights_of(finished)
    assert len(json.loads((tmp_path / "data.json").read_text())["train"]) == 8


class Squares(torch.utils.data.Dataset):
    """Thermal alone, with a square that is elsewhere at every read."""

    classes = ("square",)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x, y = torch.randint(40, (2,)).tolist()
        image = torch.zeros(1, 64, 64)
        image[:, y : y + 16, x : x + 16] = 1
        return image, {"boxes": torch.tensor([[x, y, x + 16, y + 16]]), "labels": torch.tensor([0])}


def test_an_own_dataset_with_random_items_resumes_to_the_same_bits(tiny, tmp_path, monkeypatch):
    batches, step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self, given, *a: batches.extend(given) or step(self, given, *a))
    options = tiny | {"recipe": "trimodal-paper", "val": [Squares()[0]], "resume": True}
    assert "mAP" in fusedet.train(Squares(), tmp_path / "unbroken", **options)
    for batch in batches:
        for image, (x1, y1, x2, y2) in zip(batch.pixels, batch.boxes[:, 0].round().int().tolist()):
            assert (image > 0).sum() == (image[:, y1:y2, x1:x2] > 0).sum() == 256
    assert not torch.equal(batches[0].boxes.sum(0), batches[1].boxes.sum(0))

    with pytest.raises(Stopped):
        fusedet.train(Squares(), tmp_path / "broken", callback=stop_after(1), **options)
    fusedet.train(Squares(), tmp_path / "broken", workers=1, **options)
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "unbroken")
    model = fusedet.load_model(tmp_path / "broken")
    assert (model.classes, model.modalities) == (["square"], ("thermal",))


IMAGE, TARGET = torch.zeros(4, 8, 8), {"boxes": [[1, 1, 5, 5]], "labels": [0]}


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([], {}, "one or more items"),
        ([(IMAGE, TARGET)], {"classes": None}, r"classes=\[...\]"),
        ([(IMAGE, TARGET)], {"evaluate": True}, "val=..., or evaluate=False"),
        ([(IMAGE.byte(), TARGET)], {}, "item 0 of the training Dataset must be"),
        ([(IMAGE + 255, TARGET)], {}, r"pixels must lie in \[0, 1\]"),
        ([(IMAGE, TARGET), (IMAGE[:3], TARGET)], {}, "item 1 .* has 3 channels"),
        ([(IMAGE, TARGET | {"labels": [1]})], {}, "labels must be from 0 to 0, got 1"),
        ([(IMAGE, TARGET | {"boxes": [[4, 4, 2, 2]]})], {}, "boxes are x1, y1, x2, y2"),
    ],
)
def test_a_wrong_dataset_is_refused_with_its_cause(items, options, message, tiny, tmp_path):
    with pytest.raises(ValueError, match=message):
        fusedet.train(items, tmp_path, **tiny | {"classes": ["thing"], "evaluate": False} | options)
    assert not list(tmp_path.iterdir())
