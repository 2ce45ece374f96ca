"""The batches of a run. Each is a function of the seed and the step alone, so a run can resume anywhere."""

import math
from collections.abc import Iterator
from itertools import islice
from random import Random
from statistics import median_high
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fusedet.batch import padded
from fusedet.boxes import Boxes, Size
from fusedet.nets.detector import Detector
from fusedet.training import augment
from fusedet.training.augment import Sample
from fusedet.training.processes import Processes
from fusedet.training.recipes import Recipe

Batch = tuple[list[Tensor], list[Boxes]]
Draw = tuple[int, int, int]  # a step, a place among that step's images, and the frame that goes there
CACHE_BYTES = 400 * 2**20


class TrainingSamples(Dataset[Sample]):
    """Augmented frames, in an order that is shuffled every epoch."""

    def __init__(self, frames: Any, model: Detector, recipe: Recipe, seed: int) -> None:
        self.frames, self.recipe, self.seed = frames, recipe, seed
        self.scaled_size = model.config.scaled_size
        self.steps_per_epoch = math.ceil(len(frames) / recipe.images_per_step)
        self.total_steps = min(self.steps_per_epoch * recipe.epochs, recipe.max_steps or 2**62)
        self.canvas = self._usual_shape()
        self._decoded: dict[int, Sample] = {}

    def _frame(self, index: int) -> Sample:
        """A small set is decoded only once, since a mosaic reads four frames a sample."""
        sample = self._decoded.get(index) or self.frames[index]
        if sample[0].nbytes * len(self.frames) <= CACHE_BYTES:
            self._decoded[index] = sample
        return sample

    def _usual_shape(self) -> Size:
        """The frames' median shape as the model sees it, so that little of a batch is padding."""
        probes = range(0, len(self.frames), math.ceil(len(self.frames) / 9))
        sizes = [self.scaled_size(*self.frames[index][0].shape[1:]) for index in probes]
        longest = median_high(max(size) for size in sizes)
        height, width = (median_high(lengths) for lengths in zip(*sizes))
        return min(padded(height), longest), min(padded(width), longest)

    def draws(self, first_step: int, processes: Processes) -> Iterator[list[Draw]]:
        """This process's share of each batch. An epoch's last step is filled up from its first frames."""
        order: list[int] = []
        for step in range(first_step, self.total_steps):
            epoch, offset = divmod(step, self.steps_per_epoch)
            if not order or offset == 0:
                order = Random(f"{self.seed} order {epoch}").sample(range(len(self.frames)), len(self.frames))
            first = offset * self.recipe.images_per_step
            for start in range(0, self.recipe.images_per_step, self.recipe.batch):
                places = range(start + processes.rank, start + self.recipe.batch, processes.count)
                yield [(step, place, order[(first + place) % len(order)]) for place in places]

    def __getitem__(self, draw: Draw) -> Sample:
        step, place, index = draw
        how, random = self.recipe.augmentation, Random(f"{self.seed} sample {step} {place}")
        samples = [self._frame(index)]
        if how.scale is None:
            image, target = augment.flip(samples[0], how, random)
            return augment.jitter_colour(image, how.colour, random), target
        if step < (1 - how.calm_share) * self.total_steps and random.random() < how.mosaic:
            samples += [self._frame(random.randrange(len(self.frames))) for _ in range(3)]
            random.shuffle(samples)
        sizes = [self.scaled_size(*image.shape[1:]) for image, _ in samples]
        return augment.collage(samples, sizes, self.canvas, how, random)


def step_batches(
    samples: TrainingSamples, first_step: int, processes: Processes, workers: int
) -> Iterator[list[Batch]]:
    """For each optimiser step from `first_step` on, its batches on this process's device."""
    device = processes.device
    loader = DataLoader(
        samples,
        batch_sampler=samples.draws(first_step, processes),
        num_workers=workers,
        collate_fn=_pack,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or the loader would draw from the model's random numbers
    )
    batches = (_unpack(packed, device) for packed in loader)
    while step := list(islice(batches, samples.recipe.accumulate)):
        yield step


def _pack(samples: list[Sample]) -> dict[str, Any]:
    """Three tensors a batch: each one that a worker sends holds a file descriptor, and those run out."""
    return {
        "pixels": torch.cat([image.flatten() for image, _ in samples]),
        "shapes": [tuple(image.shape) for image, _ in samples],
        "boxes": torch.cat([target["boxes"] for _, target in samples]),
        "labels": torch.cat([target["labels"] for _, target in samples]),
        "counts": [len(target["labels"]) for _, target in samples],
    }


def _unpack(packed: dict[str, Any], device: torch.device) -> Batch:
    pixels, boxes, labels = (packed[key].to(device, non_blocking=True) for key in ("pixels", "boxes", "labels"))
    shapes, counts = packed["shapes"], packed["counts"]
    images = [flat.view(*shape) for flat, shape in zip(pixels.split([math.prod(s) for s in shapes]), shapes)]
    return images, [{"boxes": b, "labels": l} for b, l in zip(boxes.split(counts), labels.split(counts))]
