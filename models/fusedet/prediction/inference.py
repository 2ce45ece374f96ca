"""Running a detector on whole images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from fusedet.boxes import Boxes, joined, parted
from fusedet.stopwatch import phase

MAX_DETECTIONS = 300


@contextmanager
def detecting(model: nn.Module, **settings: float | None) -> Iterator[None]:
    """Eval mode without gradients, with the given `score_threshold`, `nms_iou` or `max_detections`, for one block."""
    modes = {module: module.training for module in model.modules()}
    before = {
        name: getattr(model, name) for name, value in settings.items() if value is not None and hasattr(model, name)
    }
    try:
        model.eval()
        for name in before:
            setattr(model, name, settings[name])
        with torch.no_grad():
            yield
    finally:
        for name, value in before.items():
            setattr(model, name, value)
        for module, training in modes.items():
            module.training = training


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def detect(model: nn.Module, images: Sequence[torch.Tensor]) -> list[Boxes]:
    """Each image's detections, on the CPU."""
    like = next(model.parameters(), torch.empty(0))
    with phase("stepping"):
        found, counts = joined(model([image.to(like) for image in images]))
        return parted({key: found[key].cpu() for key in ("boxes", "labels", "scores")}, counts)
