import pytest
import torch

from fusedet.training import graphs
from fusedops.runtime import launch
from kernels_bench import cases
from kernels_bench.__main__ import parse
from kernels_bench.timing import commands, train
from kernels_bench.timing.errors import REFUSED
from kernels_bench.timing.results import Log
from kernels_bench.timing.trials import Judge
from kernels_bench.timing.variants import VARIANTS
from tests.detect.training.recording import RecordedGraphs


def test_every_block_agrees_with_its_plain_form_and_is_timed(bench):
    code, document = bench("blocks", "--shape", 32, 6, 7, "--layout", "channels_last")
    assert code == 0
    assert {row["name"] for row in document["rows"]} == set(cases.BLOCKS)
    assert {(row["variant"], row["status"]) for row in document["rows"]} == {
        (variant, "ok") for variant in ("torch", "plain", "sdpa")
    }


def test_a_block_passes_in_bfloat16_and_compiled(bench):
    options = ("--only", "mage-bite", "--layout", "contiguous", "--dtype", "bfloat16", "--compiler", "eager")
    _, document = bench("blocks", "--shape", 16, 6, 7, *options, "--variants", "torch", "sdpa-compiled")
    assert [row["status"] for row in document["rows"]] == ["ok", "ok"]


def test_training_and_inference_are_timed(bench, capsys):
    code, document = bench("train", "--size", 64, "--variants", "torch", "--tasks", "training", "inference")
    training, inference = document["rows"]
    assert (code, training["status"], inference["status"]) == (0, "ok", "ok")
    assert (list(training["steps"]), list(inference["steps"])) == (["step"], ["predict", "network"])
    assert training["steps"]["step"]["peak_bytes"] > 2 * inference["steps"]["predict"]["peak_bytes"]
    assert "images/s" in capsys.readouterr().out


def test_the_captured_step_that_is_timed_is_the_trainers(monkeypatch):
    case = next(train.chosen_cases(parse(["train", "--device", "cpu", "--size", "32", "--models", "cmee-n"]), None))
    capture = case.build(VARIANTS["torch"], torch.float32).self_capturing["step"]
    with pytest.raises(RuntimeError):  # so an eager step is never timed as a graph
        capture()
    monkeypatch.setattr(graphs, "graphs_for", lambda device: RecordedGraphs)
    replay, before = capture(), RecordedGraphs.replays
    assert replay()[0].sum() > 0 and RecordedGraphs.replays == before + 1


def test_whole_commands_are_timed_from_jpeg_files_and_split_into_phases(bench, capsys, monkeypatch):
    monkeypatch.setattr(commands, "DECODED_FRAMES", 4)
    monkeypatch.setattr(commands, "usable_cores", lambda: 1)
    code, document = bench("train", "--size", 32, "--tasks", "commands", "--frames", 4, "--batch", 4)
    *rows, decoding = document["rows"]
    assert code == 0 and decoding["ours"] > 0 < decoding["pillow"]
    names = ["train", "eval", "predict", "predict --no-pictures"]
    assert [(row["name"], row["images"]) for row in rows] == [(f"cmee-n {n}", 12 if n == "train" else 1) for n in names]
    for row in rows:
        *parts, total = row["seconds"].values()
        assert sum(parts) < total and sum(part > 0 for part in parts) == (3 if "predict" in row["name"] else 4)
    assert "in which Pillow decodes it" in capsys.readouterr().out


def test_the_trimodal_step_runs_on_the_plain_equations(tmp_path):
    words = ["train", "--device", "cpu", "--size", "32", "--batch", "1", "--models", "trimodal-b0"]
    case = next(train.chosen_cases(parse(words), Log(tmp_path / "log.json", {}, 1)))
    with VARIANTS["plain"].scope():
        trial = case.build(VARIANTS["plain"], torch.float32)
        assert Judge(case).check(trial) < 1e-4
        assert list(trial.steps) == ["step"] and trial.steps["step"]()[0].sum() > 0


def test_the_batch_halves_until_the_plain_form_fits(tmp_path):
    arguments = parse(["train", "--device", "cuda", "--models", "cmee-paper"])
    log, seen = Log(tmp_path / "log.json", {}, 1), []
    for case in train.chosen_cases(arguments, log):
        batch = case.setting.shape[0]
        log.rows.append(case.labels | {"variant": "plain", "status": "out of memory" if batch > 4 else "ok"})
        seen.append((case.name.split()[1], batch, case.variants[-1]))
    eager = [("training", batch, "sdpa") for batch in (16, 8, 4)]
    assert seen == [*eager, ("inference", 1, "sdpa"), ("training", 16, "torch-compiled")]


@pytest.mark.parametrize(("words", "cause"), [(("--models", "cmee-x"), "unknown model"), (("--size", 8), "size must")])
def test_train_names_a_bad_option(bench, capsys, words, cause):
    assert bench("train", *words) == (REFUSED, None)
    assert cause in capsys.readouterr().err


def test_the_launch_cost_runs_the_launchers_but_no_kernel(bench, monkeypatch):
    monkeypatch.setattr(launch, "interpret", lambda *details: pytest.fail("the interpreter ran"))
    code, document = bench("launch")
    assert code == 0 and "Triton's own launcher is excluded" in document["method"]
    kernels = [row for row in document["rows"] if row["variant"] == "triton"]
    assert len(kernels) == 5
    assert all(row["launches"] >= 2 and list(row["steps"]) == ["forward", "forward_backward"] for row in kernels)
    assert launch.interceptor is None
