"""Holding out frames of a set that ships no split to validate on."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from fusedet.data.files import natural_key

_RUNS = 5
_SHORTEST_RUN = 20


def held_out_stems(stems: Iterable[str], share: float) -> set[str]:
    """A few contiguous runs of frames. In video a frame's neighbours are near copies, so a random split would leak.

    Large sequences, such as `frame_*` by day and `nframe_*` by night, each give their share.
    """
    ordered = sorted(stems, key=natural_key)
    by_prefix = defaultdict(list)
    for stem in ordered:
        by_prefix[re.split(r"\d", stem, maxsplit=1)[0]].append(stem)
    sequences = list(by_prefix.values())
    if len(sequences) > _RUNS or any(len(sequence) * share < 1 for sequence in sequences):
        sequences = [ordered]
    held = set()
    for sequence in sequences:
        count = min(max(round(len(sequence) * share), 1), len(sequence) - 1)
        runs = min(max(count // _SHORTEST_RUN, 1), _RUNS)
        for run in range(runs):
            end = len(sequence) * (run + 1) // runs
            length = count * (run + 1) // runs - count * run // runs
            held.update(sequence[end - length : end])
    return held


def authors_test_stems(labelled: Iterable[str]) -> set[str]:
    """The tri-modal authors' test side: scikit-learn's `train_test_split(test_size=0.2, random_state=42)` of the
    sorted names of the frames that have a box."""
    ordered = sorted(labelled, key=lambda stem: f"{stem}.npy")
    order = np.random.RandomState(42).permutation(len(ordered))
    return {ordered[index] for index in order[: math.ceil(0.2 * len(ordered))]}
