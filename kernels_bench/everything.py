"""Compile on all cores, then check, train, time and tune in order of worth, saving every result as it comes."""

import argparse
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import IO

from fusedops.runtime import verdicts
from kernels_bench import report
from kernels_bench.timing import machine, session, train
from kernels_bench.timing.errors import FAILED, UNFINISHED, Refusal
from kernels_bench.timing.meters import meter_for

PART_SECONDS = 530
# A benchmark starts no measurement later than this, which leaves the last one time to end.
PART_MINUTES = "7"
MOST_CONTINUATIONS = 8


def parts(device: str, folder: Path, tune_first: bool = False) -> dict[str, list[str]]:
    """The arguments that Python is given for each part, the most valuable first."""

    def bench(file: str, *words: str) -> list[str]:
        options = ["--device", device, "--minutes", PART_MINUTES, "--out", str(folder / f"{file}.json")]
        return ["-m", "kernels_bench", *words, *options]

    def test(name: str) -> list[str]:
        workers = str(min(8, os.cpu_count() or 1))
        return ["-m", "pytest", f"tests/{name}", "-q", "-n", workers, f"--junitxml={folder}/test-{name}.xml"]

    on_gpu, models = device == "cuda", train.DEFAULT_MODELS[device]
    tuning = {"tune": bench("tune", "tune")} if on_gpu or tune_first else {}
    commands = {"compile": ["-m", "kernels_bench", "compile"]} if on_gpu else {}
    commands["check"] = ["-m", "fusedops", "--device", device, "--dtype", "bfloat16"]
    commands |= tuning if tune_first else {}
    commands["commands"] = bench("commands", "train", "--models", "cmee-n", "--tasks", "commands")
    commands["headline"] = bench("ops", "ops", "--headline")
    commands["test-ops"] = test("ops")
    variants = [name for name in train.EAGER_VARIANTS if on_gpu or name != "triton"]
    for model in models:
        options = ["--models", model, "--tasks", "training", "inference", "--variants", *variants]
        commands[f"train-{model}"] = bench(f"train-{model}", "train", *options)
    commands |= {name: bench(name, name) for name in ("ops", "launch", "blocks")}
    commands |= {f"test-{name}": test(name) for name in ("nn", "dropin", "detect")}
    for model in models if on_gpu else ():
        options = ["--models", model, "--tasks", "training", "--variants", "triton", "torch-compiled"]
        commands[f"train-{model}-compiled"] = bench(f"train-{model}-compiled", "train", *options)
    return commands | tuning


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
    commands = parts(arguments.device, folder, arguments.tune)
    if arguments.list:
        print(*commands, sep="\n")
        return 0
    if arguments.part not in (None, *commands):
        raise Refusal(f"there is no part {arguments.part!r}; choose from {', '.join(commands)}")
    if not (machine.CHECKOUT / "tests").is_dir():
        raise Refusal("all runs from a checkout of fusedops, for its tests and docs; run ops, blocks and train singly")

    def run_once(name: str) -> int:
        # Unless asked for, tuning must not change the configs that the results beside it were measured with.
        aside = {"FUSEDOPS_TUNING": str(folder / report.TUNING_TABLE)} if name == "tune" and not arguments.tune else {}
        return run_part(commands[name], folder / "logs" / f"{name}.txt", aside)

    if arguments.part:
        return run_once(arguments.part)
    codes = {}
    for name in commands:
        log = folder / "logs" / f"{name}.txt"
        # Triton's cache may not have come with the folder.
        done = name != "compile" and log.exists() and log.read_bytes().endswith(_ending(0))
        codes[name] = 0 if done else UNFINISHED
        for _ in range(MOST_CONTINUATIONS):
            if codes[name] == UNFINISHED:
                print(f"\n== {name}", flush=True)
                codes[name] = run_once(name)
    reporting = ["-m", "kernels_bench", "report", str(report.RESULTS), str(folder)]
    codes["report"] = run_part(reporting, folder / "logs" / "report.txt", {})
    print("", *(f"{name}: {f'exit code {code}' if code else 'ok'}" for name, code in codes.items()), sep="\n")
    return FAILED if any(codes.values()) else 0


def _ending(code: int) -> bytes:
    return f"Exit code {code}, with the source {verdicts.source_digest()}.\n".encode()


def run_part(words: Sequence[str], log: Path, environment: Mapping[str, str]) -> int:
    """In a fresh process, so that a part that breaks the GPU's context costs the others nothing."""
    log.parent.mkdir(parents=True, exist_ok=True)
    command, environment = [sys.executable, "-u", *words], {**os.environ, **environment}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        log.open("ab", buffering=0) as file,
        subprocess.Popen(command, cwd=machine.CHECKOUT, env=environment, start_new_session=True, **output) as process,  # type: ignore[call-overload]
    ):
        (copier := threading.Thread(target=_copy, args=(process.stdout, file))).start()
        try:
            code = process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"Stopped after {PART_SECONDS} s. The rows measured so far are saved, and compiled code is cached.")
            code = FAILED
        finally:
            with suppress(ProcessLookupError):  # With its workers, which would keep the GPU busy and the pipe open.
                os.killpg(process.pid, signal.SIGKILL)
            copier.join()
        file.write(_ending(code))
    return code


def _copy(output: IO[bytes], file: IO[bytes]) -> None:
    while chunk := os.read(output.fileno(), 2**16):
        file.write(chunk)
        print(chunk.decode(errors="replace"), end="", flush=True)
