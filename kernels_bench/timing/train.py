"""Time a detector's whole training step and its inference beside the papers' plain equations, and whole commands."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from fusedops.cases import Setting
from kernels_bench.timing import session
from kernels_bench.timing.errors import Refusal, require_detectors
from kernels_bench.timing.meters import Meter
from kernels_bench.timing.results import Log
from kernels_bench.timing.trials import Case

DEFAULT_MODELS = {"cuda": ["cmee-paper", "trimodal-b1"], "cpu": ["cmee-n"]}
EAGER_VARIANTS = ["triton", "torch", "plain", "sdpa"]
TASKS = ("training", "inference", "commands")
DEFAULT_FRAMES = {"cuda": 4096, "cpu": 128}

# The papers' frames as (channels, height, width).
FRAMES = {"cmee": (4, 640, 640), "trimodal": (5, 301, 391)}
CPU_SIZE = 320


def add_arguments(parser: argparse.ArgumentParser) -> None:
    session.add_run_options(parser, seconds=2)
    session.add_contest_options(parser, dtypes=("bfloat16", "float32"))
    parser.add_argument("--models", nargs="+", help="default: cmee-paper and trimodal-b1 on a GPU, cmee-n on a CPU")
    size = f"the side of a square frame (default: the papers' frames on a GPU, {CPU_SIZE} on a CPU)"
    parser.add_argument("--size", type=session.positive(int), help=size)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--data", type=Path, help="the set for the commands (default: generated 640x512 JPEG pairs)")
    frames = "how many to generate (default: 4096 on a GPU, 128 on a CPU)"
    parser.add_argument("--frames", type=session.positive(int), help=frames)


def run(arguments: argparse.Namespace) -> int:
    require_detectors("train")
    from fusedet.nets.zoo import model_config

    arguments.models = arguments.models or DEFAULT_MODELS[arguments.device]
    try:
        for model in arguments.models:
            model_config(model, classes=("any",), size=arguments.size)
    except ValueError as error:
        raise Refusal(str(error)) from error
    first = functools.partial(time_whole_commands, arguments) if "commands" in arguments.tasks else None
    return session.run_contest("train", arguments, lambda log: chosen_cases(arguments, log), first)


def time_whole_commands(arguments: argparse.Namespace, meter: Meter, log: Log) -> None:
    from kernels_bench.timing import commands

    on_gpu = arguments.device == "cuda"
    size, batch = arguments.size or (None if on_gpu else CPU_SIZE), arguments.batch or (16 if on_gpu else None)
    amp = {"bfloat16": "bf16", "float32": "off"}.get(arguments.dtype)
    flags = [f"--{name}={value}" for name, value in {"size": size, "batch": batch, "amp": amp}.items() if value]
    with TemporaryDirectory() as folder:
        data = arguments.data or commands.jpeg_set(Path(folder), arguments.frames or DEFAULT_FRAMES[arguments.device])
        for model in arguments.models:
            commands.time_commands(model, data, Path(folder), flags, meter, log)
        commands.time_decoding(data, meter, log)


def chosen_cases(arguments: argparse.Namespace, log: Log) -> Iterator[Case]:
    """The compiled forms come last, since compiling a detector takes minutes."""
    from kernels_bench.timing.detectors import detector_case

    def case(model: str, task: str, batch: int, variants: list[str]) -> Case:
        channels, height, width = FRAMES[model.split("-")[0]]
        size = arguments.size or (CPU_SIZE if arguments.device == "cpu" else None)
        shape = (batch, channels, size or height, size or width)
        setting = Setting(shape, session.dtype_of(arguments), "channels_last", arguments.device)
        return detector_case(model, task, setting, variants, arguments.compiler)

    variants, trains = arguments.variants or EAGER_VARIANTS, "training" in arguments.tasks
    for model in arguments.models:
        batch = session.batch_of(arguments)
        while trains and batch:
            yield (latest := case(model, "training", batch, variants))
            # Stored scores may not fit; the comparison is then repeated at a batch where they do.
            batch = batch // 2 if log.find(latest.labels | {"variant": "plain", "status": "out of memory"}) else 0
        if "inference" in arguments.tasks:
            yield case(model, "inference", 1, variants)
    if trains and not arguments.variants and arguments.device == "cuda":
        for model in arguments.models:
            yield case(model, "training", session.batch_of(arguments), ["torch-compiled"])
