"""From files to a device. Workers only decode, and frames travel as whole numbers."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from fusedet.data.planes import Planes, to_image
from fusedet.devices import BATCHES_A_WORKER, default_workers
from fusedet.stopwatch import phase

STEPS_AHEAD = 2  # of a GPU: enough for a copy to overlap the step before
BYTES_PER_PIXEL = 5  # RGB with 16-bit thermal, or with 8-bit thermal and events
GROUP_PIXELS = 2**25  # frames that are scored or predicted on together; each is held as floats at its own size


def _fresh_bytes(modality: str, count: int) -> Tensor:
    return torch.from_numpy(np.zeros(count, np.uint8))


@dataclass(frozen=True)
class Frames:
    """Several frames' planes."""

    planes: dict[str, Tensor]
    """By modality, (N, H, W, C) uint8 or uint16, with each frame in the top left corner and any values around it."""
    sizes: dict[str, np.ndarray]
    """By modality, each frame's own height and width."""

    @classmethod
    def stack(cls, frames: Sequence[Planes], memory: Callable[[str, int], Tensor] = _fresh_bytes) -> "Frames":
        """`memory` gives a modality that many bytes."""
        by_modality = {name: [frame[name] for frame in frames] for name in frames[0]}
        sizes = {name: np.array([plane.shape[:2] for plane in planes]) for name, planes in by_modality.items()}
        return cls({name: _stacked(planes, partial(memory, name)) for name, planes in by_modality.items()}, sizes)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Frames":
        return replace(self, planes={name: function(plane) for name, plane in self.planes.items()})

    def pin_memory(self) -> "Frames":  # the loader calls this, on a thread of its own
        return self.map(Tensor.pin_memory)

    def images(self) -> list[Tensor]:
        """Each frame as a data set gives it."""
        own = [
            [frame[:height, :width] for frame, (height, width) in zip(plane, self.sizes[name].tolist())]
            for name, plane in self.planes.items()
        ]
        return [to_image(dict(zip(self.planes, planes))) for planes in zip(*own)]


def _stacked(planes: Sequence[np.ndarray], memory: Callable[[int], Tensor]) -> Tensor:
    shape = len(planes), *map(max, zip(*(plane.shape for plane in planes)))
    depth = max(plane.itemsize for plane in planes)
    stack = memory(math.prod(shape) * depth).view((torch.uint8, torch.uint16)[depth - 1]).view(shape)
    for place, plane in zip(stack.numpy(), planes):
        place[: plane.shape[0], : plane.shape[1]] = plane if plane.itemsize == depth else plane * np.uint16(257)
    return stack


class _Decoder(Dataset[Any]):
    def __init__(self, read: Callable[[int], Planes]) -> None:
        self.read = read
        self.rings: dict[str, deque[Tensor]] = defaultdict(deque)

    def _shared_bytes(self, modality: str, count: int) -> Tensor:
        """A worker takes its buffers in turn, since fresh shared pages cost over half as much as decoding."""
        ring = self.rings[modality]
        buffer = ring.popleft() if len(ring) == BATCHES_A_WORKER else None
        if buffer is None or len(buffer) < count:
            buffer = torch.empty(count, dtype=torch.uint8).share_memory_()
        ring.append(buffer)
        return buffer[:count]

    def __getitem__(self, group: Sequence[int]) -> Frames | ValueError | OSError:
        try:
            frames = [self.read(index) for index in group]
            return Frames.stack(frames, self._shared_bytes if get_worker_info() else _fresh_bytes)
        except (ValueError, OSError) as refusal:  # raised in a worker, its message would become a traceback
            return refusal


def as_it_is(item: Any) -> Any:
    return item


class Feed:
    """The frames of each group of indices, on `device`. Its workers last as long as it does.

    On a CPU, frames are only valid until the next are fetched.
    """

    def __init__(
        self, read: Callable[[int], Planes], groups: Any, device: torch.device, workers: int | None, pixels: int = 1
    ) -> None:
        """`groups` has a length, and is iterated afresh for each pass. The largest of them has about `pixels`."""
        self.device = device
        if workers is None:
            workers = min(default_workers(device, BYTES_PER_PIXEL * pixels), len(groups) - 1)
        self._loader = DataLoader(
            _Decoder(read),
            batch_size=None,
            sampler=groups,
            num_workers=max(workers, 0),
            prefetch_factor=BATCHES_A_WORKER - 1 if workers > 0 else None,
            collate_fn=as_it_is,
            pin_memory=device.type == "cuda",
            persistent_workers=workers > 0,
            generator=torch.Generator(),  # or the loader would draw from the model's random numbers
        )

    def __iter__(self) -> Iterator[Frames]:
        if self.device.type == "cuda":
            return _copied_ahead(received(self._loader), self.device)
        return (frames.map(lambda plane: plane.to(self.device)) for frames in received(self._loader))


def received(loader: Iterable[Any]) -> Iterator[Any]:
    """Its items, with the waits timed. An error that a worker returned in place of one is raised."""
    with phase("waiting"):
        items = iter(loader)
    while True:
        with phase("waiting"):
            item = next(items, None)
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        yield item


def _copied_ahead(decoded: Iterable[Frames], device: torch.device) -> Iterator[Frames]:
    """Copies run on a stream of their own, beside the steps that the host has queued."""
    copier, queued = torch.cuda.Stream(device), deque[torch.cuda.Event]()
    for pinned in decoded:
        main = torch.cuda.current_stream(device)
        with torch.cuda.stream(copier):
            frames = pinned.map(lambda plane: plane.to(device, non_blocking=True))
        main.wait_stream(copier)
        for plane in frames.planes.values():
            plane.record_stream(main)
        yield frames
        queued.append(main.record_event())
        if len(queued) > STEPS_AHEAD:
            with phase("stepping"):
                queued.popleft().synchronize()


def feed_in_groups(
    read: Callable[[int], Planes],
    sizes: Mapping[int, Sequence[int]],
    most: int,
    device: torch.device,
    workers: int | None,
) -> tuple[Feed, list[list[int]]]:
    """A feed of the frames whose indices and sizes are given, in that order, and its groups."""
    groups = in_groups(sizes, lambda index: math.prod(sizes[index]), most)
    pixels = max((len(group) * math.prod(sizes[index]) for group in groups for index in group), default=1)
    return Feed(read, groups, device, workers, pixels), groups


def in_groups(indices: Iterable[int], pixels: Callable[[int], int], most: int) -> list[list[int]]:
    """Consecutive groups of at most `most` frames, and of fewer where they are very large."""
    groups: list[list[int]] = []
    for index in indices:
        if groups and len(groups[-1]) < min(most, GROUP_PIXELS // max(map(pixels, [*groups[-1], index]))):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
