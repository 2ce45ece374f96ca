"""The batches of a run. Each is a function of the seed and the step alone, so a run can resume anywhere."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import median_high

import numpy as np
import torch

from fusedet.batch import Batch
from fusedet.boxes import COORDINATES, Size
from fusedet.data import PairedDataset
from fusedet.data.feeding import Feed, Frames
from fusedet.devices import upload
from fusedet.nets.detector import Detector
from fusedet.stopwatch import phase
from fusedet.training.augment.draw import draw_tiles, place_boxes
from fusedet.training.augment.warp import checked_warp, warp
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
        self, data: PairedDataset, order: Order, model: Detector, dtype: torch.dtype, workers: int | None = None
    ) -> None:
        self.data, self.order, self.model, self.dtype = data, order, model, dtype
        pixels = max(math.prod(f.size) for f in data.frames) * order.recipe.images_per_step // order.processes.count
        self.feed = Feed(partial(data.planes, modalities=model.modalities), order, model.mean.device, workers, pixels)
        # The frames' median shape as the model sees it, so that little of a batch is padding.
        heights, widths = zip(*self._scaled_sizes(range(len(data))))
        self.usual_canvas = model.config.padded_size(median_high(heights), median_high(widths))

    def _scaled_sizes(self, indices: Sequence[int]) -> list[Size]:
        return [self.model.config.scaled_size(*self.data.frames[index].size[::-1]) for index in indices]

    def __iter__(self) -> Iterator[list[Batch]]:
        for step, (frames, indices) in enumerate(zip(self.feed, self.order), self.order.first_step):
            with phase("stepping"):
                whole = self.augmented(frames, indices, step)
            yield whole.split(len(indices) // self.order.recipe.accumulate)

    def augmented(self, frames: Frames, indices: Sequence[int], step: int) -> Batch:
        order, model, how = self.order, self.model, self.order.recipe.augmentation
        if step >= (1 - how.calm_share) * order.total_steps:
            how = replace(how, mosaic=0.0)
        sizes, canvas = self._scaled_sizes(indices), self.usual_canvas
        if how.scale is None:
            canvas = model.config.padded_size(*map(max, zip(*sizes)))
        listed = [self.data.frames[index] for index in indices]
        objects = [frame.objects / (*frame.size * (COORDINATES // 2), 1) for frame in listed]
        tiles = draw_tiles(objects, sizes, canvas, how, np.random.default_rng([order.seed, step, order.processes.rank]))
        pixels = (checked_warp if step == order.first_step else warp)(
            frames, tiles, canvas, model.mean, model.std, self.dtype
        )
        boxes, labels = (upload(array, pixels.device) for array in place_boxes(objects, tiles))
        return Batch(pixels, boxes, labels, labels >= 0, [canvas] * len(sizes) if how.scale else sizes)
