import pytest

from fusedops.runtime import verdicts
from kernels_bench import everything
from kernels_bench.__main__ import main, parse
from kernels_bench.timing.errors import FAILED, REFUSED, UNFINISHED


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_part_is_a_valid_command_with_a_file_of_its_own(device, tmp_path):
    parts = everything.parts(device, tmp_path).items()
    files = {name: getattr(parse(words[2:]), "out", None) for name, words in parts if words[1] == "kernels_bench"}
    assert files.pop("headline") == files["ops"]  # which continues it
    assert len(set(files.values())) == len(files) >= 5


def test_a_gpu_compiles_first_and_tunes_last_unless_asked(tmp_path):
    names = list(everything.parts("cuda", tmp_path))
    assert names[:4] == ["compile", "check", "commands", "headline"] and names[-1] == "tune"
    assert list(everything.parts("cuda", tmp_path, tune_first=True))[:4] == ["compile", "check", "tune", "commands"]


@pytest.fixture
def run_all(monkeypatch, tmp_path, capsys):
    """Each part prints its name and any table of its own, and ends with the next of its codes."""

    def run(*options, **codes):
        def part(name):
            script = f"import os, sys; print('ran {name}', os.environ.get('FUSEDOPS_TUNING', ''))"
            return ["-S", "-c", f"{script}; sys.exit({codes[name].pop(0) if codes.get(name) else 0})"]

        run_part = everything.run_part
        with monkeypatch.context() as patch:
            patch.setattr(everything, "parts", lambda *_: dict.fromkeys(["compile", "check", "ops", "tune"]))
            patch.setattr(
                everything, "run_part", lambda _, log, environment: run_part(part(log.stem), log, environment)
            )
            code = main(["all", "--device", "cpu", "--out", str(tmp_path), *options])
        return code, [line[4:].strip() for line in capsys.readouterr().out.splitlines() if line.startswith("ran ")]

    return run


def test_all_continues_unfinished_parts_and_later_only_what_did_not_pass(run_all, tmp_path, monkeypatch):
    tune = f"tune {tmp_path / 'tuning.json'}"
    everything_once = ["compile", "check", "ops", tune, "report"]
    assert run_all(check=[1], ops=[UNFINISHED]) == (FAILED, ["compile", "check", "ops", "ops", tune, "report"])
    assert (tmp_path / "logs" / "ops.txt").read_text().count("ran ops") == 2
    assert run_all() == (0, ["compile", "check", "report"])
    monkeypatch.setattr(verdicts, "source_digest", lambda: "edited")
    assert run_all() == (0, everything_once)


def test_one_part_runs_alone(run_all):
    assert run_all("--part", "tune", "--tune") == (0, ["tune"])
    assert run_all("--part", "typo") == (REFUSED, [])


def test_a_part_is_stopped_at_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(everything, "PART_SECONDS", 0.1)
    assert everything.run_part(["-c", "import signal; signal.pause()"], tmp_path / "log.txt", {}) == FAILED
