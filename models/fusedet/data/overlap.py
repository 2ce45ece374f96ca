"""Frames that two splits share: the same files, or copies of them under any name."""

import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path

from fusedet.data.catalog import Entry
from fusedet.data.dataset import Frame
from fusedet.data.problems import Problem

_SAMPLE = 4096


def _sample(path: str) -> int:
    with Path(path).open("rb") as file:
        file.seek(os.fstat(file.fileno()).st_size // 2)
        return hash(file.read(_SAMPLE))


def _digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def shared_frames(train: Sequence[Frame | Entry], other: Sequence[Frame | Entry]) -> list[tuple[str, str]]:
    """Each frame of `other` whose files all have the bytes of a training frame's, with that frame.

    Sizes rule out nearly all compressed files, and a sample the rest, so few are read whole.
    """
    sides = [[(frame.rgb, frame.thermal) for frame in frames] for frames in (train, other)]
    measures: tuple[Callable[[str], Hashable], ...] = (os.path.getsize, _sample, _digest)
    for measure in map(cache, measures):
        keys = [[tuple(map(measure, files)) for files in side] for side in sides]
        common = set(keys[0]).intersection(keys[1])
        kept = [[(key, files) for key, files in zip(*side) if key in common] for side in zip(keys, sides)]
        sides = [[files for _, files in side] for side in kept]
    originals = dict(reversed(kept[0]))
    return [(files[0], originals[key][0]) for key, files in kept[1]]


def overlap(train: Sequence[Frame | Entry], other: Sequence[Frame | Entry], name: str) -> list[Problem]:
    kind = f"frames in both train and {name}, which inflates scores"
    return [Problem(kind, own if own == first else f"{own} = {first}") for own, first in shared_frames(train, other)]
