"""What both detectors share: images in at any size, losses or boxes out in each image's own pixels."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.batch import Batch
from fusedet.boxes import Boxes, Size, as_kind, clipped, from_rows, joined, parted, rows_of, scaled
from fusedet.nets.config import ModelConfig
from fusedet.nets.inputs import as_images, check_image, check_targets

PIXEL_SLACK = 0.5  # a user's own resizing or noise may overshoot [0, 1] a little


def resize(image: Tensor, size: Size, antialias: bool = True) -> Tensor:
    if tuple(image.shape[-2:]) == size:
        return image
    return F.interpolate(image[None].float(), size, mode="bilinear", antialias=antialias)[0].to(image.dtype)


class Detector(nn.Module):
    """`model(images, targets)` gives a dict of losses, and `model.eval()(images)` one dict of boxes per image.

    An image is a float tensor in [0, 1] with channels R, G, B, thermal and, if there is one, event. The model
    picks the channels of its own modalities.

    A subclass works on the pixels of a `Batch`: `features` and then `losses`, or `decode` and then `detections`.
    """

    mean: Tensor
    std: Tensor
    one_stage: ClassVar[bool]
    """No proposals: `losses` has fixed shapes too, and `decode` gives finished boxes and scores."""
    output_layers: ClassVar[tuple[str, ...]]
    """How the names of the heads' parameters start."""

    def __init__(self, config: ModelConfig, score_threshold: float, nms_iou: float) -> None:
        super().__init__()
        self.config = config
        self.score_threshold = score_threshold
        self.nms_iou = nms_iou
        self.max_detections = 300
        for name, values in (("mean", config.mean), ("std", config.std)):
            self.register_buffer(name, torch.tensor(values)[config.channels, None, None], persistent=False)

    @property
    def classes(self) -> list[str]:
        return list(self.config.classes)

    @property
    def modalities(self) -> tuple[str, ...]:
        return self.config.modalities

    @property
    def size(self) -> int | None:
        return self.config.size

    @property
    def fusions(self) -> dict[int, nn.Module]:
        """Each fused stage's module, for forward hooks. It returns the fused map, or a tuple that starts with it."""
        raise NotImplementedError

    def sample_rois(self, per_image: int) -> None:
        """Set how many proposals an image gives the box head in training, if there is one."""

    def output_rows(self, key: str, classes: Sequence[str]) -> list[Hashable]:
        """What each row of this tensor of the state dict would predict with these classes; empty for other layers."""
        raise NotImplementedError

    def features(self, pixels: Tensor) -> list[Tensor]:
        """All that depends on the pixels alone. Its shapes are fixed, and it never waits on the host."""
        raise NotImplementedError

    def losses(self, features: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def decode(self, pixels: Tensor) -> Sequence[Tensor]:
        """The last tensors before any NMS."""
        return self.features(pixels)

    def detections(self, decoded: Sequence[Tensor], pixels: Tensor, size: Size) -> list[Boxes]:
        """For images that all have this size without their padding. Traceable."""
        raise NotImplementedError

    def compile_features(self, **options: Any) -> None:
        """Run the backbone and any neck through `torch.compile`."""
        for name, part in self.named_children():
            if name in ("backbone", "neck"):
                part.compile(**options)

    def forward(
        self, images: Tensor | Sequence[Tensor], targets: Sequence[Boxes] | None = None
    ) -> dict[str, Tensor] | list[Boxes]:
        images = as_images(images)
        images = [self.pick_channels(image) for image in images]
        _check_pixels(images)
        if targets is None:
            if self.training:
                raise ValueError("a model in training mode needs targets; call model.eval() to predict")
            return self._predict(images)
        batch = self.batch(images, targets)
        return self.losses(self.features(batch.pixels), batch)

    def pick_channels(self, image: Tensor) -> Tensor:
        """Take the model's own channels from a (C, H, W) image."""
        check_image(image)
        channels, count = self.config.channels, len(image)
        # Without RGB, the model's own one or two channels cannot be mistaken for anything else.
        if count == len(channels) and (count < 3 or channels[-1] == count - 1):
            return image
        if not channels[-1] < count <= 5:
            raise ValueError(
                f"this model reads {', '.join(self.modalities)}, so an image needs the first {channels[-1] + 1} "
                f"of the channels R, G, B, thermal, event; got {count}"
            )
        return torch.stack([image[channel] for channel in channels])

    def prepare(self, images: Sequence[Tensor]) -> tuple[Tensor, list[Size]]:
        """From images of the model's own channels to the pixels and sizes of a `Batch`."""
        sizes = [self.config.scaled_size(image.shape[1], image.shape[2]) for image in images]
        height, width = self.config.padded_size(*map(max, zip(*sizes)))
        pixels = self.mean.expand(len(images), -1, height, width).clone(memory_format=torch.channels_last)
        for index, (image, size) in enumerate(zip(images, sizes)):
            pixels[index, :, : size[0], : size[1]] = resize(image, size, antialias=not self.config.short_side)
        return self.normalise(pixels), sizes

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def batch(self, images: Sequence[Tensor], targets: Sequence[Boxes]) -> Batch:
        """Images of the model's own channels, and their targets in their own pixels."""
        check_targets(targets, len(images), len(self.classes))
        pixels, sizes = self.prepare(images)
        moved = []
        for target, image, size in zip(targets, images, sizes):
            rows = as_kind(rows_of(target).float(), self.config.boxes)
            moved.append(from_rows(scaled(rows, image.shape[1:], size)) | {"labels": target["labels"]})
        return Batch.of(pixels, moved, sizes)

    @torch.no_grad()
    def _predict(self, images: list[Tensor]) -> list[Boxes]:
        # The fusions pool over the whole map, padding included. Batching only frames of one size keeps an
        # image's result independent of the others in its batch.
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            by_size[image.shape[1], image.shape[2]].append(index)
        results: dict[int, Boxes] = {}
        for own_size, indices in by_size.items():
            pixels, (size, *_) = self.prepare([images[index] for index in indices])
            found, counts = joined(self.detections(self.decode(pixels), pixels, size))
            found |= from_rows(clipped(scaled(rows_of(found).float(), size, own_size), own_size))
            results.update(zip(indices, parted(found | {"scores": found["scores"].float()}, counts)))
        return [results[index] for index in range(len(images))]


def _check_pixels(images: Sequence[Tensor]) -> None:
    if not images:
        return
    extremes = torch.stack([extreme for image in images for extreme in image.detach().aminmax()]).tolist()
    if outside := [value for value in extremes if not -PIXEL_SLACK <= value <= 1 + PIXEL_SLACK]:
        raise ValueError(
            f"pixels must lie in [0, 1], got {outside[0]:g}: divide 8-bit values by 255, and leave normalising to "
            "the model"
        )
