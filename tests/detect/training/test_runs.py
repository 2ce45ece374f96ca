import csv
import json
import math
import re
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

import fusedet
from fusedet.commands import app
from fusedet.data import synthetic
from fusedet.evaluation import evaluate
from fusedet.training import reports
from fusedet.training.settings import Settings
from fusedet.training.splits import splits_of
from fusedet.training.transfer import transfer


def log_of(run):
    return list(csv.DictReader((run / "log.csv").read_text().splitlines()))


def test_a_run_leaves_weights_a_log_curves_and_its_split(finished, data):
    model, log = fusedet.load_model(finished), log_of(finished)
    assert model.classes == ["person", "car"] and model.size == 64
    assert [(row["epoch"], row["step"]) for row in log] == [("1", "2"), ("2", "4"), ("3", "6")]
    assert float(log[-1]["mAP50"]) == pytest.approx(evaluate(model, fusedet.open_dataset(data, "val")).map50)
    assert Image.open(finished / "curves.png").width > 600
    assert len(json.loads((finished / "data.json").read_text())["val"]) == 5


def test_flags_reach_the_model_and_max_steps_counts_optimiser_steps(data, flags, tmp_path):
    options = [
        "--stages=3,4",
        "--no-efem",
        "--batch=2",
        "--accumulate=2",
        "--max-steps=3",
        "--no-eval",
        "--optimizer=sgd",
        "--scale=none",
        "--classes=car",
    ]
    result = CliRunner().invoke(app, ["train", str(data), "--out", str(tmp_path / "[red]"), *flags, *options])
    assert result.exit_code == 0 and "[red]" in result.output
    config = fusedet.load_model(tmp_path / "[red]").config
    assert (config.stages, config.efem, config.classes) == ((3, 4), False, ("car",))
    plan = json.loads((tmp_path / "[red]/run.json").read_text())["plan"]
    assert (plan["optimizer"], plan["clip_norm"], plan["augmentation"]["scale"]) == ("sgd", 10, None)
    assert [row["step"] for row in log_of(tmp_path / "[red]")] == ["2", "3"]
    assert "mAP50" not in log_of(tmp_path / "[red]")[0]


def test_an_oriented_run_turns_its_frames_and_hands_its_boxes_on(data, flags, tmp_path):
    options = ["--boxes=oriented", "--streams=1", "--max-steps=1"]
    assert CliRunner().invoke(app, ["train", str(data), "--out", str(tmp_path / "a"), *flags, *options]).exit_code == 0
    assert json.loads((tmp_path / "a/run.json").read_text())["plan"]["augmentation"]["rotate"] > 0
    fusedet.train(data, tmp_path / "b", weights=tmp_path / "a", max_steps=1, evaluate=False, device="cpu")
    config = fusedet.load_model(tmp_path / "b").config
    assert (config.boxes, config.streams) == ("oriented", 1)
    with pytest.raises(ValueError, match="opened with 'horizontal'"):
        fusedet.train(fusedet.open_dataset(data), tmp_path / "c", boxes="oriented", evaluate=False)


def test_open_data_sets_keep_one_way_of_reading(data, tmp_path):
    moved = [[1, 0, 3], [0, 1, 0], [0, 0, 1]]
    with pytest.raises(ValueError, match="align is .*, but the data is opened with None"):
        fusedet.train(fusedet.open_dataset(data), tmp_path, align=moved, evaluate=False)
    settings = Settings(val=fusedet.open_dataset(data, "val"))
    train, val = splits_of(fusedet.open_dataset(data, align=moved), None, {}, settings)
    assert val.options.align == train.options.align is not None


def test_modalities_default_to_the_datas(tiny, tmp_path):
    data = synthetic.generate(tmp_path / "data", 4, 1, size=64, event=True)
    fusedet.train(data, tmp_path / "run", max_steps=1, **tiny)
    assert fusedet.load_model(tmp_path / "run").modalities == ("rgb", "thermal", "event")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modalities": "rgb,event"}, "no event channel; choose from rgb, thermal"),
        ({"heads": 3}, "heads"),
        ({"recipe": "fast"}, "choose from default, paper"),
        ({"backend": "cuda"}, "choose from auto, triton, torch"),
        ({"amp": "fp8"}, "choose from auto, off, bf16, fp16"),
        ({"device": "abacus"}, "cannot use the device 'abacus'"),
        ({"wieght_decay": 0}, "unknown option 'wieght_decay'; did you mean weight_decay"),
        ({"warmup": 0}, "did you mean warmup_steps"),
        ({"skip_bad": True}, "give it as data_options"),
        ({"freeze": "body"}, "parts are backbone.streams, backbone.fusions, neck, head"),
        ({"freeze": "*"}, "leaves nothing to train"),
        ({"patience": 2, "evaluate": False}, "patience watches the val score"),
        ({"classes": ["car"]}, "the classes come from the data"),
        ({"batch": 0}, "batch must be above 0"),
        ({"lr": math.nan}, "lr must be above 0"),
        ({"resume": True, "overwrite": True}, "not both"),
    ],
)
def test_impossible_runs_are_refused_before_anything_is_written(options, message, data, tiny, tmp_path):
    with pytest.raises(ValueError, match=message):
        fusedet.train(data, tmp_path / "run", **tiny | options)
    assert not (tmp_path / "run").exists()


def test_workers_and_evaluation_do_not_change_the_weights(finished, data, tiny, tmp_path):
    fusedet.train(data, tmp_path, workers=2, evaluate=False, **tiny)
    assert (tmp_path / "weights.safetensors").read_bytes() == (finished / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_mixed_precision_trains_float32_weights(amp, finished, data, tiny, tmp_path):
    fusedet.train(data, tmp_path, amp=amp, evaluate=False, **tiny | {"epochs": 1})
    ours, plain = (float(log_of(run)[0]["loss"]) for run in (tmp_path, finished))
    assert ours != plain and ours == pytest.approx(plain, rel=0.05)
    assert load_file(tmp_path / "weights.safetensors")["head.predictors.0.weight"].dtype == torch.float32


def test_compile_runs_the_network_and_keeps_the_files_format(finished, data, tiny, tmp_path):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=record):
        fusedet.train(data, tmp_path, compile=True, evaluate=False, fusion="add", **tiny | {"epochs": 1})
    assert len(graphs) == 2  # the backbone and the neck, each whole and once
    assert fusedet.load_model(tmp_path).config.fusion == "add"


def test_another_fusion_on_earlier_weights_takes_its_own_defaults(finished, data, tmp_path):
    fusedet.train(data, tmp_path, weights=finished, fusion="bite", max_steps=1, evaluate=False)
    config = fusedet.load_model(tmp_path).config
    assert (config.feedback, config.kv_stride) == (False, 1)


def test_a_run_starts_from_earlier_weights_with_other_classes(finished, data, tmp_path):
    options = {"max_steps": 1, "lr": 1e-9, "evaluate": False, "data_options": {"classes": ["car"]}}
    fusedet.train(data, tmp_path, weights=finished, **options)
    earlier, later = fusedet.load_model(finished), fusedet.load_model(tmp_path)
    assert (later.classes, later.size) == (["car"], 64)
    torch.testing.assert_close(later.neck.halve_8[0].weight, earlier.neck.halve_8[0].weight)
    torch.testing.assert_close(
        later.head.predictors[0].weight[:6], earlier.head.predictors[0].weight[[0, 1, 2, 3, 4, 6]]
    )
    with pytest.raises(ValueError, match="cannot start a cmee-s"):
        fusedet.train(data, tmp_path / "other", "cmee-s", weights=finished)
    with pytest.raises(ValueError, match="which this run writes to"):
        fusedet.train(data, tmp_path, weights=tmp_path, overwrite=True)


def test_faster_rcnns_class_rows_are_carried_over_by_name():
    earlier, later = (fusedet.create_model("trimodal-b0", classes=names) for names in (["a", "b"], ["c", "d", "a"]))
    assert transfer(later, earlier.state_dict(), earlier.classes) == []
    old, new = earlier.roi_heads.box_predictor, later.roi_heads.box_predictor
    assert torch.equal(new.cls_score.weight[[0, 3]], old.cls_score.weight[:2])
    assert torch.equal(new.bbox_pred.weight[12:], old.bbox_pred.weight[4:8])


def test_a_piped_log_shows_the_speed_and_the_time_left_within_an_epoch_too(data, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reports, "PIPED_LINE_SECONDS", 0)
    row = fusedet.train(data, tmp_path, evaluate=False, **tiny | {"epochs": 1})
    said = capsys.readouterr().out
    assert re.search(r"^step 1/2  loss [\d.]+  [\d.]+ images/s  0:\d\d:\d\d left$", said, re.MULTILINE)
    assert f"{row['images_per_second']:.1f} images/s  0:00:00 left" in said
    assert row["images_per_second"] == pytest.approx(8 / row["seconds"], rel=0.1)


def test_a_val_split_with_no_box_is_refused_rather_than_scored(finished, data, tiny, tmp_path):
    empty = shutil.copytree(data, tmp_path / "data")
    for file in (empty / "labels/val").iterdir():
        file.write_text("")
    with pytest.raises(ValueError, match="have no box.*--no-eval"):
        fusedet.train(empty, tmp_path / "run", **tiny)
    assert "have no box" in str(CliRunner().invoke(app, ["eval", str(finished), str(empty)]).exception)
    assert "mAP" not in fusedet.train(empty, tmp_path / "run", evaluate=False, max_steps=1, **tiny)


def test_a_set_with_one_sensor_trains_and_is_scored(finished, data, tiny, tmp_path):
    alone = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("visible"))
    fusedet.train(alone, tmp_path / "run", max_steps=1, **tiny)
    model, val = fusedet.load_model(tmp_path / "run"), fusedet.open_dataset(alone, "val")
    assert model.modalities == ("thermal",) and evaluate(model, val, blank="thermal").images == 5
    with pytest.raises(ValueError, match="reads rgb, and the data has only thermal"):
        evaluate(fusedet.load_model(finished), val)
