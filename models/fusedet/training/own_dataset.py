"""Training on a user's own `Dataset`. Its items may change from read to read, so boxes travel with their pixels."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fusedet.boxes import Boxes, Size, has_area, rows_of
from fusedet.data.feeding import Frames, as_it_is, received
from fusedet.data.options import DataOptions
from fusedet.data.planes import Planes
from fusedet.devices import default_workers
from fusedet.modalities import CHANNELS, channels_of, modalities_in
from fusedet.nets.detector import PIXEL_SLACK

SIZES_SAMPLED = 15
Loaded = tuple[Frames, list[np.ndarray], list[Size]]
"""A step's frames, and for each its rows of coordinates and a label, and its size."""


class OwnDataset(Dataset[tuple[Tensor, Boxes]]):
    """Checks each item of a map-style data set whose items are those of a `PairedDataset`."""

    def __init__(self, items: Any, classes: Sequence[str] | None, options: DataOptions, path: str) -> None:
        """`path` is what messages call it."""
        if not (hasattr(items, "__getitem__") and hasattr(items, "__len__") and len(items)):
            raise ValueError(f"{path} must have a length and one or more items by index, got {type(items).__name__}")
        classes = getattr(items, "classes", None) if classes is None else classes
        if isinstance(classes, str) or not classes:
            raise ValueError(f"{path} has no list `classes`; give the names of its labels as classes=[...]")
        self.items, self.classes, self.options, self.path = items, list(classes), options, path
        with _seeded([0]):
            self.modalities = modalities_in(len(self._image_and_target(0)[0]))
            images = (self[index][0] for index in range(0, len(self), 1 + len(self) // SIZES_SAMPLED))
            self.some_sizes = [(image.shape[1], image.shape[2]) for image in images]

    def __len__(self) -> int:
        return len(self.items)

    def _image_and_target(self, index: int) -> tuple[Tensor, Boxes]:
        match self.items[index]:
            case (Tensor() as image, {"boxes": _, "labels": _} as target) if (
                image.is_floating_point() and image.ndim == 3 and len(image) in (1, 3, 4, 5)
            ):
                keys = [key for key in ("boxes", "corners", "labels") if key in target]
                return image, {key: torch.as_tensor(target[key]).as_subclass(Tensor) for key in keys}
        raise ValueError(
            f'item {index} of {self.path} must be (image, {{"boxes": ..., "labels": ...}}), where the image is a '
            "float tensor (C, H, W) with the channels R, G, B, thermal, event as far as it has them, or thermal alone"
        )

    def __getitem__(self, index: int) -> tuple[Tensor, Boxes]:
        image, target = self._image_and_target(index)
        where, labels = f"item {index} of {self.path}", target["labels"]
        if modalities_in(len(image)) != self.modalities:
            raise ValueError(f"{where} has {len(image)} channels, and the first has {', '.join(self.modalities)}")
        if not -PIXEL_SLACK <= image.min() <= image.max() <= 1 + PIXEL_SLACK:
            raise ValueError(f"{where}: pixels must lie in [0, 1], got {image.min():g} to {image.max():g}")
        if labels.ndim != 1 or target["boxes"].numel() != 4 * len(labels) or len(rows_of(target)) != len(labels):
            raise ValueError(f"{where}: boxes must be (N, 4), any corners (N, 4, 2) and labels (N,)")
        if len(unknown := labels[~torch.isin(labels, torch.arange(len(self.classes)))]):
            raise ValueError(f"{where}: labels must be from 0 to {len(self.classes) - 1}, got {unknown[0].item()}")
        if not (rows_of(target).isfinite().all() and has_area(rows_of(target)).all()):
            raise ValueError(f"{where} has a box with no area; boxes are x1, y1, x2, y2 in pixels")
        return image, target | {"boxes": target["boxes"].reshape(-1, 4).float(), "labels": labels.long()}

    def planes_of(self, image: Tensor, modalities: Sequence[str]) -> Planes:
        pixels = (image.detach().float().clamp(0, 1) * 65535).round().permute(1, 2, 0).cpu().numpy().astype(np.uint16)
        first = channels_of(self.modalities)[0]
        return {name: pixels[..., CHANNELS[name].start - first : CHANNELS[name].stop - first] for name in modalities}


@contextmanager
def _seeded(key: Sequence[int]) -> Iterator[None]:
    """The global generators, which a data set's transforms draw from, as a function of `key` for a while."""
    states, seed = (random.getstate(), np.random.get_state()), int(np.random.SeedSequence(key).generate_state(1)[0])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@dataclass
class _Steps(Dataset[Any]):
    data: OwnDataset
    modalities: Sequence[str]

    def __getitem__(self, request: tuple[Sequence[int], Sequence[int]]) -> Loaded | ValueError:
        key, indices = request
        try:
            with _seeded(key):
                images, targets = zip(*(self.data[index] for index in indices))
        except ValueError as refusal:  # raised in a worker, its message would become a traceback
            return refusal
        frames = Frames.stack([self.data.planes_of(image, self.modalities) for image in images])
        objects = [np.column_stack([rows_of(target), target["labels"]]) for target in targets]
        return frames, objects, [(image.shape[1], image.shape[2]) for image in images]


def load_steps(
    data: OwnDataset,
    requests: Iterable[tuple[Sequence[int], Sequence[int]]],
    modalities: Sequence[str],
    device: torch.device,
    workers: int | None,
) -> Iterator[Loaded]:
    """A request is a key for the random numbers, and a step's indices."""
    loader = DataLoader(
        _Steps(data, modalities),
        batch_size=None,
        sampler=requests,
        num_workers=default_workers(device) if workers is None else workers,
        collate_fn=as_it_is,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or the loader would draw from the model's random numbers
    )
    for frames, objects, sizes in received(loader):
        yield frames.map(lambda plane: plane.to(device, non_blocking=True)), objects, sizes
