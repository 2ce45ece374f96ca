"""What the timing commands share: their options, and the opening and closing of a run."""

import argparse
import shlex
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path

import torch

from fusedops.cases import DTYPES, LAYOUTS
from fusedops.runtime import configs
from kernels_bench.timing import contest, machine, tables
from kernels_bench.timing.errors import FAILED, UNFINISHED, Refusal, Unfinished
from kernels_bench.timing.meters import Meter, meter_for
from kernels_bench.timing.results import Document, Log
from kernels_bench.timing.trials import Case
from kernels_bench.timing.variants import VARIANTS


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return value

    return number


def add_device(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default, help="default: a GPU if there is one")


def add_run_options(parser: argparse.ArgumentParser, seconds: float = 0.3) -> None:
    add_device(parser)
    parser.add_argument("--out", type=Path, help="the result file, continued if it exists (default: under runs/bench)")
    parser.add_argument("--seconds", type=positive(float), default=seconds, help="to spend on each timing")
    parser.add_argument("--minutes", type=positive(float), default=7, help="start no measurement later than this")


def add_contest_options(parser: argparse.ArgumentParser, dtypes: Sequence[str] = tuple(DTYPES)) -> None:
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, metavar="NAME", help=", ".join(VARIANTS))
    parser.add_argument("--dtype", choices=dtypes, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument("--batch", type=positive(int), help="default: 16 on a GPU, 2 on a CPU")
    parser.add_argument("--compiler", default="inductor", help="the backend of torch.compile")


def add_map_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    add_run_options(parser)
    add_contest_options(parser)
    names = list(names)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--layout", choices=LAYOUTS, help="default: both")
    shape = "C H W, in place of the default sizes; for the attention op, tokens, heads and head width"
    parser.add_argument("--shape", type=positive(int), nargs=3, metavar="N", help=shape)
    parser.add_argument("--full", action="store_true", help="every size of cmee-paper, cmee-n and trimodal-b1")


def dtype_of(arguments: argparse.Namespace) -> torch.dtype:
    return DTYPES[arguments.dtype or ("bfloat16" if arguments.device == "cuda" else "float32")]


def batch_of(arguments: argparse.Namespace) -> int:
    return arguments.batch or (16 if arguments.device == "cuda" else 2)


def layouts_of(arguments: argparse.Namespace) -> list[str]:
    return [arguments.layout] if arguments.layout else list(LAYOUTS)


def open_log(command: str, arguments: argparse.Namespace, method: str, **more: object) -> Log:
    path = arguments.out or Path("runs", "bench", f"{datetime.now():%Y%m%d-%H%M%S}", f"{command}.json")
    header = {"command": command, **machine.describe(arguments.device), "method": method, **more}
    words = arguments.words
    # Without --out, whose path means nothing on another machine.
    kept = [word for previous, word in zip(["", *words], words) if previous != "--out" and not word.startswith("--out")]
    return Log(path, header, arguments.minutes, f"python -m kernels_bench {shlex.join(kept)}")


def conduct(meter: Meter, log: Log, work: Callable[[], object], table: Callable[[Document], str]) -> int:
    """Do the work, print the table of whatever was measured, and return the exit code."""
    stopped = None
    try:
        with meter.session():
            work()
    except Unfinished as reason:
        stopped = str(reason)
    print(f"\n{tables.provenance(log.document)}\n\n{table(log.document)}\n\nSaved in {log.path}")
    if stopped:
        print(f"Unfinished: {stopped}. To continue, run the same command with --out {log.path}")
        return UNFINISHED
    return FAILED if contest.ours_failed(log.rows) else 0


def run_contest(
    command: str,
    arguments: argparse.Namespace,
    cases: Callable[[Log], Iterable[Case]],
    first: Callable[[Meter, Log], None] | None = None,
) -> int:
    """`first` adds rows of other kinds, before the cases' rows."""
    meter = meter_for(arguments.device, arguments.seconds)
    if not meter.times_kernels:
        if kernels := [name for name in arguments.variants or () if VARIANTS[name].backend == "triton"]:
            raise Refusal(f"the variant {kernels[0]} needs a GPU: the interpreter is never timed")
        print("On a CPU this times the PyTorch forms, not the Triton kernels.")
    try:
        tuned = configs.tuning(machine.describe(arguments.device)["architecture"]).configs
    except ValueError as error:
        raise Refusal(str(error)) from error
    log = open_log(command, arguments, meter.method, compiler=arguments.compiler, tuning=tuned)

    def work() -> None:
        if "ceilings" not in log.document:
            log.document["ceilings"] = machine.ceilings(meter, dtype_of(arguments))
        if first:
            first(meter, log)
        for case in cases(log):
            contest.run_case(case, meter, log)

    return conduct(meter, log, work, tables.contest)
