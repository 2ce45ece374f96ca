"""All that a warp needs to know of each tile, as one row of numbers."""

import numpy as np

from fusedet.data.feeding import Frames
from fusedet.training.augment.draw import Tiles

# Where each field starts in a row.
FRAME = 0
WINDOW = 1  # left, top, right, bottom
INVERSE = 5  # the (2, 3) affine map from the sample's pixels to a frame whose x and y run from 0 to 1
COLOUR = 11  # the factors of the saturation, R, G and B
PLANES = 15  # the fields below follow for each plane

LENGTH = 0  # its width and height
REACH = 2  # of the filter along each, in the plane's own pixels
OFFSET = 4  # added to the frame's x and y. Beyond the frame, its edge is repeated
SHOWN = 6  # 1, or 0 for a plane that is black
PER_PLANE = 7

LUMA = (0.2989, 0.587, 0.114)


def tile_table(tiles: Tiles, frames: Frames) -> np.ndarray:
    """(sample, tile, field). The reach is that of one output pixel, so that a frame that shrinks doesn't alias."""
    back = np.linalg.inv(tiles.matrices[..., :2])
    inverse = np.concatenate([back, -back @ tiles.matrices[..., 2:]], axis=-1).reshape(*tiles.frames.shape, 6)
    fields = [tiles.frames[..., None], tiles.windows, inverse, tiles.colours]
    offsets = -tiles.offsets @ back.swapaxes(-1, -2)
    for plane, sizes in enumerate(frames.sizes.values()):
        lengths = sizes[tiles.frames][..., ::-1]
        reaches = np.maximum(1, lengths * np.linalg.norm(back, axis=-1))
        fields += [lengths, reaches, offsets[..., plane, :], tiles.shown[..., plane, None]]
    return np.concatenate(fields, axis=-1, dtype=np.float32)
