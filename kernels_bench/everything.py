"""Run the GPU tests and then every benchmark, in parts of under 9 minutes that save as they go, and report."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from kernels_bench import report
from kernels_bench.timing import machine, session, train
from kernels_bench.timing.errors import FAILED, UNFINISHED, Refusal
from kernels_bench.timing.meters import meter_for

PART_SECONDS = 530
# A benchmark starts no measurement later than this, which leaves the last one time to end.
PART_MINUTES = "7"
MOST_CONTINUATIONS = 8
TESTS = ("ops", "nn", "dropin", "detect")


def benchmarks(device: str) -> dict[str, list[str]]:
    """Each part's command. Its result file is named after it."""
    parts = {"commands": ["train", "--models", "cmee-n", "--tasks", "commands"]}
    parts |= {name: [name] for name in ("tune", "ops", "launch", "blocks")}
    models = train.DEFAULT_MODELS[device]
    for model in models:
        options = ["--tasks", "training", "inference", "--variants", *_variants(device, train.EAGER_VARIANTS)]
        parts[f"train-{model}"] = ["train", "--models", model, *options]
    for model in models if device == "cuda" else ():
        options = ["--tasks", "training", "--variants", "triton", "torch-compiled"]
        parts[f"train-{model}-compiled"] = ["train", "--models", model, *options]
    return parts


def _variants(device: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if device == "cuda" or name != "triton"]


def parts(device: str, folder: Path) -> dict[str, list[str]]:
    """The arguments that Python is given for each part, in order."""
    workers = str(min(4, os.cpu_count() or 1))
    commands = {
        f"test-{name}": ["-m", "pytest", f"tests/{name}", "-q", "-n", workers, f"--junitxml={folder}/test-{name}.xml"]
        for name in TESTS
    }
    for name, words in benchmarks(device).items():
        options = ["--device", device, "--minutes", PART_MINUTES, "--out", str(folder / f"{name}.json")]
        commands[name] = ["-m", "kernels_bench", *words, *options]
    return commands


def add_arguments(parser: argparse.ArgumentParser) -> None:
    session.add_device(parser)
    out = "the folder of results, continued if it exists (default: kernels_bench/results/HARDWARE/DATE)"
    parser.add_argument("--out", type=Path, help=out)
    parser.add_argument("--part", metavar="NAME", help="run only this part, once")
    parser.add_argument("--list", action="store_true", help="print the parts' names, and run nothing")
    parser.add_argument("--tune", action="store_true", help="tune before the benchmarks, which rewrites the table")


def run(arguments: argparse.Namespace) -> int:
    meter_for(arguments.device, seconds=1)  # For its refusals, before any part has run.
    default = report.RESULTS / machine.slug(machine.hardware_name(arguments.device)) / date.today().isoformat()
    folder = (arguments.out or default).resolve()
    commands = parts(arguments.device, folder)
    if arguments.list:
        print(*commands, sep="\n")
        return 0
    if arguments.part not in (None, *commands):
        raise Refusal(f"there is no part {arguments.part!r}; choose from {', '.join(commands)}")
    if not (machine.CHECKOUT / "tests").is_dir():
        raise Refusal("all runs from a checkout of fusedops, for its tests and docs; run ops, blocks and train singly")
    if arguments.part:
        return run_part(commands[arguments.part])

    codes = {}
    for name, command in commands.items():
        if name == "tune" and not arguments.tune:
            continue
        for _ in range(MOST_CONTINUATIONS):
            print(f"\n== {name}", flush=True)
            codes[name] = run_part(command)
            if codes[name] != UNFINISHED:
                break
    codes["report"] = run_part(["-m", "kernels_bench", "report", str(report.RESULTS), str(folder)])
    print("", *(f"{name}: {f'exit code {code}' if code else 'ok'}" for name, code in codes.items()), sep="\n")
    return FAILED if any(codes.values()) else 0


def run_part(words: Sequence[str]) -> int:
    """In a fresh process, so that a part that breaks the GPU's context costs the others nothing."""
    with subprocess.Popen([sys.executable, *words], cwd=machine.CHECKOUT, start_new_session=True) as process:
        try:
            return process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"Stopped after {PART_SECONDS} s. The rows measured so far are saved, and compiled code is cached.")
            return FAILED
        finally:
            if process.poll() is None:  # With its workers, which would otherwise keep the GPU busy.
                os.killpg(process.pid, signal.SIGKILL)
