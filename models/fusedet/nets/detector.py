"""What both detectors share: images in at any size, losses or boxes out in each image's own pixels."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedet.boxes import Boxes, Size
from fusedet.nets.config import ModelConfig

PAD_MULTIPLE = 32


def padded(length: int) -> int:
    return -(-length // PAD_MULTIPLE) * PAD_MULTIPLE


def resize(image: Tensor, size: Size, antialias: bool = True) -> Tensor:
    if tuple(image.shape[-2:]) == size:
        return image
    return F.interpolate(image[None].float(), size, mode="bilinear", antialias=antialias)[0].to(image.dtype)


def scale_boxes(boxes: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    if tuple(old) == tuple(new):
        return boxes
    x, y = boxes[:, 0::2] * (new[1] / old[1]), boxes[:, 1::2] * (new[0] / old[0])
    return torch.stack([x, y], dim=2).flatten(1)


class Detector(nn.Module):
    """`model(images, targets)` gives a dict of losses, and `model.eval()(images)` one dict of boxes per image.

    An image is a float tensor in [0, 1] with channels R, G, B, thermal and, if there is one, event. The model
    picks the channels of its own modalities.

    A subclass works on a padded batch, as `prepare` makes it, in `losses` and `detect`.
    """

    mean: Tensor
    std: Tensor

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

    def losses(self, batch: Tensor, sizes: list[Size], targets: list[Boxes]) -> dict[str, Tensor]:
        raise NotImplementedError

    def detect(self, batch: Tensor, sizes: list[Size]) -> list[Boxes]:
        raise NotImplementedError

    def forward(
        self, images: Tensor | Sequence[Tensor], targets: Sequence[Boxes] | None = None
    ) -> dict[str, Tensor] | list[Boxes]:
        if isinstance(images, Tensor) and images.ndim != 4:
            raise ValueError(f"images must be a (B, C, H, W) batch or a list of images, got {tuple(images.shape)}")
        images = [self.pick_channels(image) for image in images]
        if targets is None:
            if self.training:
                raise ValueError("a model in training mode needs targets; call model.eval() to predict")
            return self._predict(images)
        if len(targets) != len(images) or not images:
            raise ValueError(f"need one target for each image, got {len(targets)} for {len(images)} images")
        batch, sizes = self.prepare(images)
        scaled = [
            {"boxes": scale_boxes(t["boxes"].reshape(-1, 4).float(), image.shape[1:], size), "labels": t["labels"]}
            for t, image, size in zip(targets, images, sizes)
        ]
        return self.losses(batch, sizes, scaled)

    def pick_channels(self, image: Tensor) -> Tensor:
        """Take the model's own channels from a (C, H, W) image."""
        if image.ndim != 3 or not image.is_floating_point():
            raise ValueError(f"an image must be a float (C, H, W) in [0, 1], got {image.dtype} {tuple(image.shape)}")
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
        """Scale images of the model's own channels, and pad them below and to the right with `mean`."""
        sizes = [self.config.scaled_size(image.shape[1], image.shape[2]) for image in images]
        height, width = (padded(max(lengths)) for lengths in zip(*sizes))
        batch = self.mean.expand(len(images), -1, height, width).clone(memory_format=torch.contiguous_format)
        for index, (image, size) in enumerate(zip(images, sizes)):
            batch[index, :, : size[0], : size[1]] = resize(image, size, antialias=not self.config.short_side)
        return batch, sizes

    def normalise(self, batch: Tensor) -> Tensor:
        return (batch - self.mean) / self.std

    def _predict(self, images: list[Tensor]) -> list[Boxes]:
        # The fusions pool over the whole map, padding included. Batching only frames of one size keeps an
        # image's result independent of the others in its batch.
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            by_size[image.shape[1], image.shape[2]].append(index)
        results = {}
        for (height, width), indices in by_size.items():
            batch, sizes = self.prepare([images[index] for index in indices])
            for index, found in zip(indices, self.detect(batch, sizes)):
                boxes = scale_boxes(found["boxes"].float(), sizes[0], (height, width))
                boxes = boxes.minimum(boxes.new_tensor([width, height, width, height]))
                results[index] = {"boxes": boxes, "labels": found["labels"], "scores": found["scores"].float()}
        return [results[index] for index in range(len(images))]
