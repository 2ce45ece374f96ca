"""Time and memory of opening a split: `python tests/data/measure_indexing.py PAIRS [WIDTH HEIGHT]`. Needs Linux."""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from fusedet import open_dataset

LINKS_PER_FILE = 50_000


def write_set(root, pairs, size):
    """YOLO pairs of JPEGs with five boxes each, as hard links to a few files."""
    blobs = np.random.default_rng(0).integers(0, 256, (size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
    picture = Image.fromarray(blobs).resize(size)
    (root / "classes.txt").write_text("car\n")
    for folder, name, save in (
        ("visible", "{}.jpg", picture.save),
        ("infrared", "{}.jpg", picture.convert("L").save),
        ("labels", "{}.txt", lambda path: Path(path).write_text("0 0.5 0.5 0.2 0.2\n" * 5)),
    ):
        (root / folder / "train").mkdir(parents=True)
        template = f"{root}/{folder}/train/{name}"
        for number in range(pairs):
            if offset := number % LINKS_PER_FILE:
                os.link(template.format(number - offset), template.format(number))
            else:
                save(template.format(number))


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    pairs, *size = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as root:
        write_set(Path(root), pairs, tuple(size) or (32, 32))
        memory, cpu, wall = peak_mib(), time.process_time(), time.perf_counter()
        dataset = open_dataset(root, "train")
        cpu, wall, memory = time.process_time() - cpu, time.perf_counter() - wall, peak_mib() - memory
        print(f"{len(dataset):,} pairs: {cpu:.1f} s of CPU, {wall:.1f} s elapsed, peak memory up {memory:.0f} MiB")
