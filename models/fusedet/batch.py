"""The one form in which images and their boxes reach a network and its loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedet.boxes import Boxes, Size, rows_of

PAD_MULTIPLE = 32
FEWEST_SLOTS = 64


def padded(length: int) -> int:
    return -(-length // PAD_MULTIPLE) * PAD_MULTIPLE


def slots_for(boxes: int) -> int:
    """Room for this many boxes an image. The sizes are few, since each needs a captured step of its own."""
    slots = FEWEST_SLOTS
    while slots < boxes:
        slots *= 4
    return slots


class Batch(NamedTuple):
    pixels: Tensor
    """(B, C, H, W): the model's own channels, normalised, channels-last, with zeros below and to the right."""
    boxes: Tensor
    """(B, slots, 4), or (B, slots, 8) for oriented boxes, in these pixels."""
    labels: Tensor
    mask: Tensor
    """(B, slots): which slots hold a box."""
    sizes: Sequence[Size]
    """Each image's size without its padding."""

    @classmethod
    def of(cls, pixels: Tensor, targets: Sequence[Boxes], sizes: Sequence[Size]) -> "Batch":
        shape = len(targets), max(1, *(len(target["labels"]) for target in targets))
        boxes = pixels.new_zeros(*shape, rows_of(targets[0]).shape[1], dtype=torch.float32)
        labels = pixels.new_full(shape, -1, dtype=torch.long)
        for index, target in enumerate(targets):
            boxes[index, : len(target["labels"])] = rows_of(target)
            labels[index, : len(target["labels"])] = target["labels"]
        return cls(pixels, boxes, labels, labels >= 0, sizes)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.pixels, self.boxes, self.labels, self.mask

    def split(self, images: int) -> list["Batch"]:
        return [Batch(*(field[at : at + images] for field in self)) for at in range(0, len(self.sizes), images)]  # type: ignore[arg-type]

    def with_slots(self, slots: int) -> "Batch":
        """The same batch with at least this many slots."""
        more = slots - self.mask.shape[1]
        if more <= 0:
            return self
        pad = torch.nn.functional.pad
        boxes, labels, mask = pad(self.boxes, (0, 0, 0, more)), pad(self.labels, (0, more)), pad(self.mask, (0, more))
        return self._replace(boxes=boxes, labels=labels, mask=mask)
