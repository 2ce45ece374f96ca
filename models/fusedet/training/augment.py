"""Augmentation. The modalities are channels of one image, so they and the boxes can only move together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor
from torchvision.ops import box_area
from torchvision.transforms.v2 import functional as transforms

from fusedet.boxes import Boxes, Size, scaled
from fusedet.nets.detector import resize

Sample = tuple[Tensor, Boxes]
FILL = 0.5
MIN_VISIBLE = 0.25  # a box that a crop cuts to less of its area than this is dropped
AIM_AT_OBJECT = 0.5  # the share of crops that are made to hold an object


@dataclass(frozen=True)
class Augmentation:
    mosaic: float = 0.0  # the chance that a sample is made of crops of four frames
    scale: tuple[float, float] | None = None  # the range of zooms; None leaves frames whole, with no mosaic
    colour: float = 0.0  # the largest relative change of brightness and saturation, on RGB alone
    flip: float = 0.0
    vertical_flip: float = 0.0
    calm_share: float = 0.15  # this last share of a run has no mosaic


def flip(sample: Sample, settings: Augmentation, random: Random) -> Sample:
    image, target = sample
    boxes = target["boxes"].clone()
    for axis, chance in enumerate((settings.flip, settings.vertical_flip)):
        if random.random() < chance:
            image = image.flip(-1 - axis)
            boxes[:, [axis, axis + 2]] = image.shape[-1 - axis] - boxes[:, [axis + 2, axis]]
    return image, {"boxes": boxes, "labels": target["labels"]}


def jitter_colour(image: Tensor, strength: float, random: Random) -> Tensor:
    """Change the saturation, brightness and white balance of the first three channels."""
    if not strength:
        return image
    rgb = transforms.adjust_saturation(image[:3], 1 + random.uniform(-strength, strength))
    brightness = 1 + random.uniform(-strength, strength)
    gains = torch.tensor([brightness * (1 + random.uniform(-strength, strength) / 4) for _ in range(3)])
    return torch.cat([(rgb * gains[:, None, None]).clamp(0, 1), image[3:]])


def collage(
    samples: Sequence[Sample], sizes: Sequence[Size], canvas: Size, how: Augmentation, random: Random
) -> Sample:
    """Fill a canvas with a random crop of one frame, or of each of four. `sizes` are the frames' at a zoom of 1."""
    assert how.scale is not None
    height, width = canvas
    regions = [(0, 0, width, height)]
    if len(samples) == 4:
        x, y = round(width * random.uniform(0.25, 0.75)), round(height * random.uniform(0.25, 0.75))
        regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]

    image = torch.full((len(samples[0][0]), height, width), FILL)
    boxes, labels = [], []
    for sample, size, (left, top, right, bottom) in zip(samples, sizes, regions):
        zoom = math.exp(random.uniform(*map(math.log, how.scale))) * max(size) / max(sample[0].shape[1:])
        tile, target = flip(_crop(sample, zoom, (bottom - top, right - left), random), how, random)
        left, top = random.randint(left, right - tile.shape[2]), random.randint(top, bottom - tile.shape[1])
        image[:, top : top + tile.shape[1], left : left + tile.shape[2]] = jitter_colour(tile, how.colour, random)
        boxes.append(target["boxes"] + torch.tensor([left, top, left, top]))
        labels.append(target["labels"])
    return image, {"boxes": torch.cat(boxes), "labels": torch.cat(labels)}


def _crop(sample: Sample, zoom: float, room: Size, random: Random) -> Sample:
    """A random part of the zoomed frame, as large as fits in `room`."""
    image, target = sample
    boxes = target["boxes"]
    aim = None
    if len(boxes) and random.random() < AIM_AT_OBJECT:
        aim = boxes[random.randrange(len(boxes))].view(2, 2).mean(dim=0).tolist()
    top, height = _window(image.shape[1], room[0] / zoom, aim[1] if aim else None, random)
    left, width = _window(image.shape[2], room[1] / zoom, aim[0] if aim else None, random)
    size = (min(room[0], math.ceil(height * zoom)), min(room[1], math.ceil(width * zoom)))

    cut = (boxes - torch.tensor([left, top, left, top])).clamp(min=0).minimum(torch.tensor([width, height] * 2))
    visible = box_area(cut) > MIN_VISIBLE * box_area(boxes)
    target = {"boxes": scaled(cut[visible], (height, width), size), "labels": target["labels"][visible]}
    return resize(image[:, top : top + height, left : left + width], size), target


def _window(full: int, wanted: float, aim: float | None, random: Random) -> tuple[int, int]:
    """The start and length of a window along one axis, around `aim` if there is one."""
    length = min(full, math.ceil(wanted))
    start = random.uniform(0, full - length) if aim is None else aim - length * random.uniform(0.15, 0.85)
    return min(max(round(start), 0), full - length), length
