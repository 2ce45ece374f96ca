"""Running a detector on frames, whole or in tiles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from fusedet.boxes import Boxes, joined, parted
from fusedet.prediction.scenes import Scene
from fusedet.prediction.tiles import Tiling
from fusedet.stopwatch import phase

MAX_DETECTIONS = 300
_KEYS = ("boxes", "corners", "labels", "scores")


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
        return parted({key: found[key].cpu() for key in _KEYS if key in found}, counts)


def detect_in(model: nn.Module, scenes: Sequence[Scene], tiling: Tiling | None = None) -> list[Boxes]:
    if tiling is None:
        with phase("stepping"):
            return detect(model, [scene.image() for scene in scenes])
    results = []
    for scene in scenes:
        windows, by_tile = tiling.windows(scene.size), []
        for start in range(0, len(windows), tiling.batch):
            by_tile += detect(model, [scene.cut(window) for window in windows[start : start + tiling.batch]])
        results.append(tiling.merged(by_tile, scene.size))
    return results
