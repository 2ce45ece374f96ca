"""The batches of a run. Each is a function of the seed and the step alone, so a run can resume anywhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import median_high

import numpy as np
import torch

from fusedet.batch import Batch
from fusedet.boxes import Size, as_kind
from fusedet.data import PairedDataset
from fusedet.data.dataset import Frame
from fusedet.data.feeding import Feed
from fusedet.devices import upload
from fusedet.nets.detector import Detector
from fusedet.stopwatch import phase
from fusedet.training.augment.draw import draw_tiles, place_boxes
from fusedet.training.augment.warp import checked_warp, warp
from fusedet.training.own_dataset import Loaded, OwnDataset, load_steps
from fusedet.training.processes import Processes
from fusedet.training.recipes import Recipe


@dataclass(frozen=True)
class Order:
    """This process's frames for each step from `first_step` on. Every epoch is shuffled afresh."""

    frames: int
    recipe: Recipe
    seed: int
    processes: Processes
    first_step: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.frames / self.recipe.images_per_step)

    @property
    def total_steps(self) -> int:
        return min(self.steps_per_epoch * self.recipe.epochs, self.recipe.max_steps or 2**62)

    def ends_epoch(self, steps_taken: int) -> bool:
        return steps_taken % self.steps_per_epoch == 0 or steps_taken == self.total_steps

    def __len__(self) -> int:
        return self.total_steps - self.first_step

    def __iter__(self) -> Iterator[list[int]]:
        """An epoch's last step is filled up from its first frames."""
        batch, per_step, order = self.recipe.batch, self.recipe.images_per_step, list[int]()
        share = range(self.processes.rank, batch, self.processes.count)
        for step in range(self.first_step, self.total_steps):
            epoch, offset = divmod(step, self.steps_per_epoch)
            if not order or offset == 0:
                order = Random(f"{self.seed} order {epoch}").sample(range(self.frames), self.frames)
            starts = range(offset * per_step, (offset + 1) * per_step, batch)
            yield [order[(start + place) % self.frames] for start in starts for place in share]


class Batches:
    """For each step of `order`, its batches on the model's device."""

    def __init__(
        self,
        data: PairedDataset | OwnDataset,
        order: Order,
        model: Detector,
        dtype: torch.dtype,
        workers: int | None = None,
    ) -> None:
        self.data, self.order, self.model, self.dtype, self.workers = data, order, model, dtype, workers
        # Boxes that lie in the thermal frames' pixels would teach RGB alone the wrong places.
        self.needs_thermal = isinstance(data, PairedDataset) and data.misplaced
        sizes = data.some_sizes if isinstance(data, OwnDataset) else [_size_of(frame) for frame in data.frames]
        # The frames' median shape as the model sees it, so that little of a batch is padding.
        heights, widths = zip(*(model.config.scaled_size(*size) for size in sizes))
        self.usual_canvas = model.config.padded_size(median_high(heights), median_high(widths))

    def _key(self, step: int) -> list[int]:
        return [self.order.seed, step, self.order.processes.rank]

    def _loaded(self) -> Iterator[Loaded]:
        data, order, modalities, device = self.data, self.order, self.model.modalities, self.model.mean.device
        if isinstance(data, OwnDataset):
            requests = ((self._key(step), indices) for step, indices in enumerate(order, order.first_step))
            yield from load_steps(data, requests, modalities, device, self.workers)
            return
        pixels = max(math.prod(f.size) for f in data.frames) * order.recipe.images_per_step // order.processes.count
        feed = Feed(partial(data.planes, modalities=modalities), order, device, self.workers, pixels)
        for frames, indices in zip(feed, order):
            listed = [data.frames[index] for index in indices]
            yield frames, [frame.objects for frame in listed], [_size_of(frame) for frame in listed]

    def __iter__(self) -> Iterator[list[Batch]]:
        for step, loaded in enumerate(self._loaded(), self.order.first_step):
            with phase("stepping"):
                whole = self.augmented(loaded, step)
            yield whole.split(len(whole.sizes) // self.order.recipe.accumulate)

    def augmented(self, loaded: Loaded, step: int) -> Batch:
        (frames, objects, own_sizes), order, model = loaded, self.order, self.model
        how = order.recipe.augmentation
        if step >= (1 - how.calm_share) * order.total_steps:
            how = replace(how, mosaic=0.0)
        sizes, canvas = [model.config.scaled_size(*size) for size in own_sizes], self.usual_canvas
        if how.scale is None:
            canvas = model.config.padded_size(*map(max, zip(*sizes)))
        objects = [_in_unit_frame(rows, size, model.config.boxes) for rows, size in zip(objects, own_sizes)]
        tiles = draw_tiles(objects, sizes, canvas, list(frames.planes), how, np.random.default_rng(self._key(step)))
        if self.needs_thermal:
            tiles.shown[..., list(frames.planes).index("thermal")] = True
        pixels = (checked_warp if step == order.first_step else warp)(
            frames, tiles, canvas, model.mean, model.std, self.dtype
        )
        boxes, labels = (upload(array, pixels.device) for array in place_boxes(objects, tiles))
        return Batch(pixels, boxes, labels, labels >= 0, [canvas] * len(sizes) if how.scale or how.rotate else sizes)


def _size_of(frame: Frame) -> Size:
    return frame.size[1], frame.size[0]


def _in_unit_frame(objects: np.ndarray, size: Size, kind: str) -> np.ndarray:
    boxes = as_kind(objects[:, :-1], kind)
    return np.column_stack([boxes / np.resize(size[::-1], boxes.shape[1]), objects[:, -1]])
