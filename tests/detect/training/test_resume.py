import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import fusedet
from fusedet.commands import app
from fusedet.evaluation import Scorer
from fusedet.nets.weights import FORMAT_VERSION, read_tensors
from fusedet.training import folder, loop
from fusedet.training.step import Step

# The command, killed as it is about to put its Nth file in place.
KILLED_AT_WRITE = """
import itertools, os, sys
from fusedet.commands import main
writes, fatal = itertools.count(1), int(sys.argv.pop(1))
os.fsync = lambda descriptor: next(writes) == fatal and os.kill(os.getpid(), 9)
main()
"""


def contents(run):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in run.iterdir()}


def weights_of(run):
    return (run / "weights.safetensors").read_bytes()


def fill_disk_at_write(patch, number):
    writes = iter(range(1, 1000))

    def fsync(descriptor):
        if next(writes) >= number:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", fsync)


def test_a_killed_run_resumes_to_the_same_bits(finished, data, flags, tmp_path):
    arguments = ["train", str(data), "--out", str(tmp_path), "--resume", *flags]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_WRITE, "8", *arguments])
    assert killed.returncode == -signal.SIGKILL and (tmp_path / ".checkpoint.safetensors.partial").exists()
    result = CliRunner().invoke(app, arguments)
    assert "resuming after step 2" in result.output
    assert weights_of(tmp_path) == weights_of(finished)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4


# Before the plan, the first checkpoint, the second weights, and the final mark.
@pytest.mark.parametrize("write", [1, 3, 8, 17])
def test_a_full_disk_spoils_nothing(write, finished, data, tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space.*{tmp_path.name}"):
        fill_disk_at_write(patch, write)
        fusedet.train(data, tmp_path, evaluate=False, **tiny)
    assert not list(tmp_path.glob(".*.partial"))
    fusedet.train(data, tmp_path, evaluate=False, resume=True, **tiny)
    assert weights_of(tmp_path) == weights_of(finished)


def test_a_model_that_draws_random_numbers_resumes_to_the_same_bits(tmp_path, monkeypatch):
    options = {"model": "trimodal-b0", "recipe": "paper", "size": 32, "epochs": 2, "batch": 2, "evaluate": False}
    options |= {"device": "cpu", "stages": "1"}
    few = fusedet.data.synthetic.generate(tmp_path / "data", 2, 1, size=32)
    fusedet.train(few, tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        fill_disk_at_write(patch, 4)
        fusedet.train(few, tmp_path / "broken", **options)
    fusedet.train(few, tmp_path / "broken", resume=True, **options)
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "unbroken")


def log_without_times(run):
    rows = csv.DictReader((run / "log.csv").read_text().splitlines())
    return [{key: row[key] for key in ("epoch", "step", "loss", "box", "mAP")} for row in rows]


def test_a_long_epoch_is_saved_by_the_clock_and_resumes_within_it(finished, data, tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        fill_disk_at_write(patch, 5)
        fusedet.train(data, tmp_path, **tiny)
    assert read_tensors(tmp_path / "checkpoint.safetensors", "checkpoint")[1]["step"] == 1
    fusedet.train(data, tmp_path, resume=True, **tiny)
    assert weights_of(tmp_path) == weights_of(finished) and log_without_times(tmp_path) == log_without_times(finished)


@pytest.mark.parametrize("epoch", [1, 3])
def test_a_failed_validation_loses_neither_the_epoch_nor_its_score(epoch, finished, data, tiny, tmp_path, monkeypatch):
    score, calls = Scorer.__call__, iter(range(1, 9))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Scorer, "__call__", lambda *a: score(*a) if next(calls) < epoch else 1 / 0)
        fusedet.train(data, tmp_path, **tiny)
    assert read_tensors(tmp_path / "checkpoint.safetensors", "checkpoint")[1]["step"] == 2 * epoch
    fusedet.train(data, tmp_path, resume=True, **tiny)
    assert weights_of(tmp_path) == weights_of(finished) and log_without_times(tmp_path) == log_without_times(finished)


def test_exports_and_scores_do_not_outlive_their_run(finished, data, tiny, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "eval-val").mkdir()
    for name in ("model.onnx", "model-2.onnx", "eval-val/scores.json", "mine.onnx"):
        (run / name).write_text("earlier")
    fusedet.train(data, run, overwrite=True, max_steps=1, **tiny)
    assert [path.name for path in (*run.glob("*.onnx"), *run.glob("eval*"))] == ["mine.onnx"]


def test_a_finished_run_is_left_alone_unless_overwritten(finished, data, tiny, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "checkpoint.safetensors").unlink()
    before = contents(run)
    assert fusedet.train(data, run, resume=True, **tiny)["step"] == 6
    with pytest.raises(FileExistsError, match="--resume, --overwrite"):
        fusedet.train(data, run, **tiny)
    with pytest.raises(ValueError, match="seed was 0, is now 1"):
        fusedet.train(data, run, resume=True, seed=1, **tiny)
    with pytest.raises(ValueError, match="fusion was cmee, is now add"):
        fusedet.train(data, run, resume=True, fusion="add", **tiny)
    with pytest.raises(ValueError, match="heads"):
        fusedet.train(data, run, overwrite=True, heads=3, **tiny)
    assert contents(run) == before
    assert fusedet.train(data, run, overwrite=True, max_steps=1, **tiny)["step"] == 1


@pytest.mark.parametrize("name", ["log.csv", "run.json", "weights.safetensors"])
def test_files_of_no_run_are_not_replaced(name, data, tiny, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises((FileExistsError, ValueError), match=name):
        fusedet.train(data, tmp_path, resume=True, **tiny)
    assert (tmp_path / name).read_text() == "mine"


def test_two_runs_cannot_share_a_folder(data, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_WAIT_SECONDS", 0)
    with folder.RunFolder(tmp_path, {}).locked(), pytest.raises(OSError, match="another run"):
        fusedet.train(data, tmp_path, **tiny)


@pytest.mark.parametrize("fault", ["loss", "weights"])
def test_a_non_finite_step_stops_the_run_at_its_last_good_checkpoint(fault, data, flags, tmp_path, monkeypatch):
    update = Step.update

    def spoil(step):  # step 4 ends the second epoch
        update(step)
        if step.state.step + 1 == {"loss": 3, "weights": 4}[fault]:
            step.model.head.predictors[0].bias.data.fill_(torch.nan)

    monkeypatch.setattr(Step, "update", spoil)
    result = CliRunner().invoke(app, ["train", str(data), "--out", str(tmp_path), "--no-eval", *flags])
    assert result.exit_code == 1 and f"the {fault}" in result.output and "step 4" in result.output
    tensors, header = read_tensors(tmp_path / "checkpoint.safetensors", "checkpoint")
    assert header["step"] == 2 and all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_of_each_format_version_loads_and_resumes(version, tmp_path):
    """Each archive has a run that was stopped after the first of two epochs, its data, and its outputs then."""
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = load_file(tmp_path / "expected.safetensors")
    model = fusedet.load_model(tmp_path / "run")
    boxes, scores = model.decode(model.normalise(expected["batch"]))
    torch.testing.assert_close((boxes, scores), (expected["boxes"], expected["scores"]), rtol=1e-4, atol=1e-4)

    options = {"width": 1 / 64, "size": 32, "stages": "4", "epochs": 2, "batch": 2, "device": "cpu"}
    with pytest.raises(ValueError, match="hide_sensor was 0.0, is now 0.25"):
        fusedet.train(tmp_path / "data", tmp_path / "run", resume=True, hide_sensor=0.25, **options)
    assert fusedet.train(tmp_path / "data", tmp_path / "run", resume=True, **options)["step"] == 2
    assert fusedet.load_model(tmp_path / "run").config == model.config
    plan = json.loads((tmp_path / "run/run.json").read_text())["plan"]
    drawn = plan["augmentation"]
    rates = [plan[name] for name in ("lr", "momentum", "adam_lr_ratio", "pretrained_lr_ratio")]
    assert (rates, drawn["scale"], drawn["aim"]) == ([0.01, 0.9, 0.2, 0.2], [0.6, 1.6], 0.5)
    assert drawn["hide_sensor"] == drawn["rgb_shift"] == 0
    assert (tmp_path / "run/log.csv").read_text().splitlines()[1].startswith("1,1,")


def test_a_format_1_run_whose_range_did_nothing_resumes_with_the_range_that_says_so(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    plan = tmp_path / "run/run.json"
    plan.write_text(plan.read_text().replace('"thermal_range": null', '"thermal_range": [7000, 9000]'))
    options = {"width": 1 / 64, "size": 32, "stages": "4", "epochs": 2, "batch": 2, "device": "cpu", "resume": True}
    with pytest.raises(ValueError, match="thermal_range was"):
        fusedet.train(tmp_path / "data", plan.parent, **options)
    assert (
        fusedet.train(tmp_path / "data", plan.parent, data_options={"thermal_range": (0, 255)}, **options)["step"] == 2
    )
