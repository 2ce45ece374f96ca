"""A frame as it is decoded and as it travels: whole numbers, one plane for each modality, each at its own size."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.data.thermal import to_unit_range

Planes = dict[str, np.ndarray]
"""By modality, (H, W, C) uint8 or uint16, whose largest value is white."""


def to_plane(pixels: np.ndarray, bounds: Sequence[float] | None = None) -> np.ndarray:
    """Pixels of any depth. Deep ones are stretched over 16 bits, which keeps all of a 16-bit camera's counts apart."""
    if pixels.dtype != np.uint8:
        unit = to_unit_range(pixels, bounds)
        unit *= 65535
        pixels = np.rint(unit, out=unit).astype(np.uint16)
    return pixels if pixels.ndim == 3 else pixels[..., None]


def white(plane: Tensor) -> int:
    return torch.iinfo(plane.dtype).max


def to_image(planes: Mapping[str, np.ndarray | Tensor], size: Sequence[int] | None = None) -> Tensor:
    """Float channels (C, H, W) in [0, 1], all resized to `size`: by default the first plane's height and width."""
    tensors = [plane if isinstance(plane, Tensor) else torch.tensor(plane) for plane in planes.values()]
    size, counts = tuple(size or tensors[0].shape[:2]), [plane.shape[2] for plane in tensors]
    image = torch.empty(sum(counts), *size, device=tensors[0].device)
    for channels, plane in zip(image.split(counts), tensors):
        if plane.shape[:2] == size:
            channels.copy_(plane.permute(2, 0, 1)).div_(white(plane))
        else:
            own = plane.permute(2, 0, 1)[None].float() / white(plane)
            channels.copy_(F.interpolate(own, size, mode="bilinear", antialias=True)[0]).clamp_(0, 1)
    return image
