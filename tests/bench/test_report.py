import json
import re
import shlex

from kernels_bench import everything, report
from kernels_bench.__main__ import main, parse
from kernels_bench.report import targets
from kernels_bench.timing import ops, train
from kernels_bench.timing.errors import REFUSED


def row(name, shape, variant, seconds, status="ok", layout="contiguous", peak=1, work=("bytes", 9)):
    timing = {"seconds": seconds, "quartiles": [seconds, seconds]}
    steps = {"main": {"python": timing, "graph": timing, "peak_bytes": peak}} if seconds else {}
    labels = {"name": name, "shape": shape, "dtype": "bfloat16", "layout": layout, "variant": variant}
    return labels | {"status": status, "main_step": "main", "work": work, "steps": steps}


def document(rows, command="ops", hardware="NVIDIA H100 80GB HBM3", date="2030-01-01"):
    origin = {"invocation": command, "commit": None, "source": "0", "date": date, "versions": {}, "method": "made up"}
    ceilings = {"copy_bytes_per_second": 10, "matmul_flops": 1, "matmul_dtype": "bfloat16"}
    machine = {"device": "cuda", "hardware": hardware, "ceilings": ceilings}
    return {"format": 1, "command": command, **origin, **machine, "rows": rows}


def outcomes(*documents):
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in targets.table(documents).splitlines()[2:]]
    return [line[3:] for line in lines if line[-1] != "unmeasured"]


def exchange(**times):
    return [row("gated_exchange", [16, 256, 80, 80], name.replace("_", "-"), time) for name, time in times.items()]


def test_a_target_is_judged_against_the_best_baseline():
    rows = exchange(triton=1, plain=3, plain_compiled=1.1)
    assert outcomes(document(rows)) == [["1.10x", "1.10x", "missed"], ["90%", "90%", "met"]]
    assert outcomes(document(rows, hardware="NVIDIA A100")) == []


def test_a_target_is_unmeasured_while_a_baseline_is_missing_or_ours_is_wrong():
    assert outcomes(document(exchange(triton=2, plain=9))) == [["45%", "45%", "missed"]]
    rows = exchange(triton=1, plain=3, plain_compiled=2)
    rows[0]["status"] = "wrong"
    assert outcomes(document(rows)) == []


def test_attention_ignores_only_the_backends_that_cannot_run():
    def rows(math_status):
        times = {"triton": 1, "sdpa-flash": 2.5, "sdpa-efficient": 4, "sdpa-cudnn": 2.4}
        timed = [row(ops.ATTENTION, [16, 6400, 8, 8], name, time) for name, time in times.items()]
        return [*timed, row(ops.ATTENTION, [16, 6400, 8, 8], "sdpa-math", None, math_status)]

    assert outcomes(document(rows("out of memory"))) == [["2.40x", "2.40x", "met"]]
    assert outcomes(document(rows("failed"))) == []


def test_training_falls_back_to_the_largest_batch_where_both_ran():
    def step(batch, *details, **more):
        return row("cmee-paper training", [batch, 4, 640, 640], *details, layout="channels_last", **more)

    rows = [step(16, "triton", 2), step(16, "plain", None, "out of memory")]
    rows += [step(8, "triton", 1, peak=10), step(8, "plain", 3, peak=15)]
    assert [line[-2:] for line in outcomes(document(rows, "train"))] == [
        ["3.00x", "met at batch 8"],
        ["1.50x", "missed at batch 8"],
    ]


def test_the_default_gpu_runs_hold_every_target(tmp_path):
    chosen = ops.chosen_cases(parse(["ops", "--device", "cuda"]))
    for model in train.DEFAULT_MODELS["cuda"]:
        words = everything.parts("cuda", tmp_path)[f"train-{model}"][2:]
        chosen.append(next(train.chosen_cases(parse(words), None)))
    rows = [
        row(case.name, list(case.setting.shape), name, 1, layout=case.setting.layout)
        for case in chosen
        for name in case.variants
    ]
    assert len(outcomes(document(rows))) == len(list(targets.targets()))


def test_the_report_replaces_only_its_own_part_with_the_newest_runs(tmp_path):
    for folder, date, plain in (("old", "2030-01-01", 7), ("new", "2030-01-02", 5)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ops.json").write_text(json.dumps(document(exchange(triton=1, plain=plain), date=date)))
    (tmp_path / "new" / report.TUNING_TABLE).write_text("{}")
    page = tmp_path / "page.md"
    page.write_text(f"Before.\n{report.START}\nstale\n{report.END}\nAfter.\n")
    assert main(["report", str(tmp_path), "--page", str(page)]) == 0
    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n")
    assert "5.00" in text and "7.00" not in text and "stale" not in text
    assert "timed on: NVIDIA H100 80GB HBM3" in text and "(new/ops.json)" in text
    assert (tmp_path / "page" / "nvidia-h100-80gb-hbm3-ops.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "broken.json").write_text("{")
    assert main(["report", str(tmp_path), "--page", str(page)]) == REFUSED
    assert page.read_text() == text


def test_the_committed_page_shows_the_committed_results():
    assert report.render(report.newest([report.RESULTS]), report.PAGE) in report.PAGE.read_text(encoding="utf-8")


def test_the_commands_on_the_page_are_valid():
    lines = re.findall(r"^python -m kernels_bench (.+)", report.PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert {parse(shlex.split(line, comments=True)).command for line in lines} >= {"all", "ops", "train", "tune"}
