"""The white frame around DroneVehicle's images, which its models never saw."""

import torch

from fusedet.data.find.layouts import LAYOUTS
from fusedet.modalities import CHANNELS
from fusedet.prediction.scenes import Scene, Window

_BORDERS = {size: border for layout in LAYOUTS for size, border in layout.borders.items()}
_WHITE = 0.97


def blank_border(scene: Scene) -> int:
    """Its width, or 0 if the scene has none."""
    height, width = scene.size
    if not (border := _BORDERS.get((width, height), 0)):
        return 0
    whole = Window(0, 0, width, height)
    sides = {"bottom": border, "top": height - border, "right": border, "left": width - border}
    strips = torch.stack([scene.cut(whole._replace(**{side: at})).mean((1, 2)) for side, at in sides.items()])
    sensors = strips.split(len(CHANNELS["rgb"]), dim=1)  # one is enough: the other may be dead, or moved by --align
    return border if any((sensor > _WHITE).all() for sensor in sensors) else 0
