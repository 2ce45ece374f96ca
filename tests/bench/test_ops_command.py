import dataclasses
import subprocess
import sys

import pytest
import torch

from fusedops.cases import OPS
from kernels_bench import cases
from kernels_bench.__main__ import parse
from kernels_bench.timing import meters, ops, trials
from kernels_bench.timing.errors import FAILED, REFUSED, UNFINISHED

TINY = ("--shape", 8, 6, 8, "--compiler", "eager")
EXCHANGE = ("ops", *TINY, "--only", "gated_exchange", "--layout", "contiguous", "--variants", "torch", "plain")


def statuses(document):
    return {row["variant"]: row["status"] for row in document["rows"]}


def replace_exchange(monkeypatch, **forms):
    monkeypatch.setitem(OPS, "gated_exchange", dataclasses.replace(OPS["gated_exchange"], **forms))


def test_a_cpu_run_checks_and_times_every_form_but_the_kernels(bench, capsys):
    code, document = bench("ops", *TINY, "--layout", "channels_last")
    assert code == 0
    assert {row["name"] for row in document["rows"]} == set(cases.PLAIN)
    timed = ["torch", "plain", "plain-compiled", "plain-loop", "sdpa-flash", "sdpa-math"]
    assert statuses(document) == dict.fromkeys(timed, "ok")
    for row in document["rows"]:
        assert row["error"] < 1e-5
        assert list(row["steps"]) == ["forward", "forward_backward"]
        assert all(step["python"]["seconds"] > 0 and step["peak_bytes"] > 0 for step in row["steps"].values())
    assert document["versions"]["torch"] == torch.__version__
    assert document["hardware"] and document["ceilings"]["copy_bytes_per_second"] > 0
    assert "--out" not in document["invocation"]
    printed = capsys.readouterr().out
    assert "times the PyTorch forms" in printed and "G scores/s" in printed and "% of copy" in printed


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x * 1.01, lambda x: x * float("nan"), lambda x: x.detach() * 0.5 + x * 0.5],
    ids=["value", "nan", "gradient"],
)
def test_a_wrong_result_is_not_timed(bench, monkeypatch, spoil):
    replace_exchange(monkeypatch, call=lambda *inputs: [spoil(out) for out in cases.plain.gated_exchange(*inputs)])
    code, document = bench(*EXCHANGE)
    assert (code, statuses(document)) == (FAILED, {"torch": "wrong", "plain": "ok"})
    assert document["rows"][0]["steps"] == {}


def test_baselines_that_cannot_run_are_rows(bench, monkeypatch):
    def too_large(x):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(cases.plain, "dynamic_dilated_conv_loop", too_large)
    code, document = bench("ops", *TINY, "--only", ops.DYNAMIC_CONV, "--variants", "plain-loop", "torch")
    assert (code, statuses(document)) == (0, {"plain-loop": "out of memory", "torch": "ok"})
    code, document = bench("ops", *TINY, "--only", ops.ATTENTION, "--variants", "sdpa-cudnn", "torch", out="b.json")
    assert (code, statuses(document)) == (0, {"sdpa-cudnn": "unsupported", "torch": "ok"})


def test_a_run_that_is_out_of_time_continues_and_keeps_its_rows(bench):
    _, first = bench(*EXCHANGE)
    code, stopped = bench(*EXCHANGE, "--batch", 3, "--minutes", 1e-9)
    assert (code, stopped["rows"]) == (UNFINISHED, first["rows"])
    code, continued = bench(*EXCHANGE, "--batch", 3)
    assert (code, continued["rows"][:2], len(continued["rows"])) == (0, first["rows"], 4)


def test_other_results_and_other_files_are_never_overwritten(bench, tmp_path, capsys):
    _, first = bench(*EXCHANGE)
    assert bench("launch") == (REFUSED, first)
    assert "another command" in capsys.readouterr().err
    (tmp_path / "mine.json").write_text("[1]")
    assert bench(*EXCHANGE, out="mine.json") == (REFUSED, [1])


def test_the_interpreter_is_never_timed(bench, monkeypatch, capsys):
    assert bench("ops", "--variants", "triton") == (REFUSED, None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(meters.hardware, "is_interpreting", lambda: True)
    assert bench("ops", device="cuda") == (REFUSED, None)
    assert capsys.readouterr().err.count("the interpreter is never timed") == 2


def test_the_gpu_set_has_every_baseline_and_starts_with_the_largest_maps():
    chosen = ops.chosen_cases(parse(["ops", "--device", "cuda"]))
    assert chosen[0].labels["shape"] == [16, 256, 80, 80] and chosen[0].labels["dtype"] == "bfloat16"
    attention = [case for case in chosen if case.name == ops.ATTENTION]
    assert {case.setting.shape[3] for case in attention} == {8, 16, 32, 64}
    assert {"triton", "sdpa-flash", "sdpa-efficient", "sdpa-cudnn", "sdpa-math"} <= set(attention[0].variants)


def test_the_headline_is_a_quick_part_of_the_whole_set():
    whole, headline = (
        {(*map(str, case.labels.values()), name) for case in ops.chosen_cases(parse(words)) for name in case.variants}
        for words in (["ops", "--device", "cuda"], ["ops", "--device", "cuda", "--headline"])
    )
    assert headline < whole and {row[0] for row in headline} == set(cases.PLAIN)
    assert not any(row[-1].endswith("compiled") for row in headline)


def test_the_tolerance_follows_plain_pytorch_in_that_dtype():
    case = ops.op_case("gated_exchange", OPS["gated_exchange"], cases.Setting((2, 8, 6, 8), device="cpu"))
    trial = case.build(ops.Variant(), torch.bfloat16)
    assert 1e-4 < trials.Judge(case).check(trial) < 1e-2
    with pytest.raises(trials.WrongResult):
        trials.Judge(case).check(
            dataclasses.replace(
                trial, evidence=lambda: [[g[0] * 1.05] for g in trial.evidence()[:4]] + trial.evidence()[4:]
            )
        )


def test_the_cpu_peak_is_the_most_held_at_once():
    def step():
        torch.ones(2**18).sum()
        return [torch.ones(2**16), torch.ones(2**16)]

    assert meters.Meter(1).peak_bytes(step) == pytest.approx(2**20, abs=64)


def test_timings_are_medians_without_the_warm_up():
    times = iter([9.0, 9.0, 9.0, 1.0, 3.0])
    (timing,) = meters.summarise([lambda count: [next(times) for _ in range(count)]], seconds=1)
    assert timing == {"seconds": 2.0, "quartiles": [1.5, 2.5], "samples": 2}


def test_ops_and_blocks_need_nothing_from_the_detect_extra(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["fusedet", "torchvision", "timm", "matplotlib", "rich", "typer"]))
from kernels_bench.__main__ import main
options = "--device cpu --shape 8 4 4 --seconds 1e-6 --layout contiguous --variants torch --only".split()
assert main(["ops", *options, "gated_exchange"]) == main(["blocks", *options, "MAGE"]) == 0
assert main(["train"]) == main(["report"]) == main(["blocks", *options, "cmee"]) == 2
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("fusedops[detect]") == 3
    assert sorted(path.name for path in tmp_path.glob("runs/bench/*/*")) == ["blocks.json", "ops.json"]
