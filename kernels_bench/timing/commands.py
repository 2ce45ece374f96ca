"""`fusedet train`, `eval` and `predict` as users run them, from files to files; and decoding, beside Pillow's."""

import contextlib
import functools
import io
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image

from fusedet import open_dataset
from fusedet.commands import app
from fusedet.data import PairedDataset, synthetic
from fusedet.data.feeding import Feed, in_groups
from fusedet.devices import usable_cores
from fusedet.stopwatch import Stopwatch
from kernels_bench.timing.meters import Meter
from kernels_bench.timing.results import Log, Row

FRAME = (640, 512)
DISTINCT_FRAMES = 32
EPOCHS = 3
DECODING_TURNS, DECODED_FRAMES, DECODED_TOGETHER = 3, 2048, 16


def jpeg_set(folder: Path, frames: int) -> Path:
    """Generated scenes as JPEG pairs, with a quarter as many for val. Nothing is cached, so copies serve as well."""
    counts = {"train": frames, "val": max(1, frames // 4)}
    scenes = synthetic.generate(folder / "scenes", *(min(n, DISTINCT_FRAMES) for n in counts.values()), size=768)
    for picture in scenes.glob("*/*/*.png"):
        with Image.open(picture) as image:
            image.resize(FRAME).save(picture.with_suffix(".jpg"), quality=90)
    for split, count in counts.items():
        for part, ending in (("visible", ".jpg"), ("infrared", ".jpg"), ("labels", ".txt")):
            (place := folder / "data" / part / split).mkdir(parents=True)
            files = sorted((scenes / part / split).glob(f"*{ending}"))
            for index in range(count):
                shutil.copy(files[index % len(files)], place / f"{split}_{index:06d}{ending}")
    return Path(shutil.copy(scenes / "classes.txt", folder / "data")).parent


def _run(row: Row, *words: object) -> str:
    """One command, in this process and on all its cores. Returns what it printed."""
    threads, said, watch = torch.get_num_threads(), io.StringIO(), Stopwatch()
    torch.set_num_threads(usable_cores())
    try:
        with contextlib.redirect_stdout(said):
            app(list(map(str, words)), standalone_mode=False)
    finally:
        torch.set_num_threads(threads)
    row |= {"seconds": watch.read(), "cores": usable_cores()}
    return said.getvalue()


def time_commands(model: str, data: Path, scratch: Path, flags: Sequence[object], meter: Meter, log: Log) -> None:
    """`flags` are those of `fusedet train`."""
    device, backend = ("--device", meter.device), "triton" if meter.times_kernels else "torch"
    run = scratch / model

    def train(row: Row, *more: str) -> None:
        options = ("--model", model, "--epochs", EPOCHS, "--overwrite", *flags, *device, *more)
        said = _run(row, "train", data, "--out", run, *options)
        stored = json.loads((run / "run.json").read_text())
        row["images"] = stored["result"]["step"] * stored["plan"]["batch"]
        row["last_epoch"], row["captured"] = stored["result"], "is replayed" in said and "runs eagerly" not in said

    def use(command: str, row: Row, *more: str) -> None:
        if not run.exists():  # a continued result file has the training's row, but not its weights
            train({})
        _run(row, command, run, data, "--out", scratch / command, "--overwrite", *device, *more)
        row["images"] = len(json.loads((run / "data.json").read_text())["val"])

    commands: dict[str, Callable[[Row], None]] = {"train": train}
    if meter.has_graphs:
        commands["train --no-capture"] = lambda row: train(row, "--no-capture")
    commands["eval"] = functools.partial(use, "eval")
    commands["predict"] = functools.partial(use, "predict")
    commands["predict --no-pictures"] = lambda row: use("predict", row, "--no-pictures")
    for name, measure in commands.items():
        log.row({"kind": "command", "name": f"{model} {name}", "variant": backend}, measure, meter.recover)


def time_decoding(data: Path, meter: Meter, log: Log) -> None:
    def measure(row: Row) -> None:
        dataset = open_dataset(data, "train")
        dataset.frames = [dataset.frames[index % len(dataset)] for index in range(DECODED_FRAMES)]
        turns = [[_cpu_seconds(read, dataset) for read in (_as_a_worker, _by_pillow)] for _ in range(DECODING_TURNS)]
        row["ours"], row["pillow"] = (statistics.median(seconds) / len(dataset) for seconds in zip(*turns))

    log.row({"kind": "decoding", "name": "decoding", "variant": "torch"}, measure, meter.recover)


def _cpu_seconds(read: Callable[[PairedDataset], None], dataset: PairedDataset) -> float:
    """With those of the workers that it starts and ends."""

    def clock() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    started = clock()
    read(dataset)
    return clock() - started


def _as_a_worker(dataset: PairedDataset) -> None:
    """Through a real worker, so that its start, its shared memory and the hand-over all count."""
    groups = in_groups(range(len(dataset)), lambda _: 1, DECODED_TOGETHER)
    for _ in Feed(dataset.planes, groups, torch.device("cpu"), workers=1):
        pass


def _by_pillow(dataset: PairedDataset) -> None:
    for frame in dataset.frames:
        for path in dict.fromkeys((frame.rgb, frame.thermal)):
            with Image.open(path) as image:
                image.load()
