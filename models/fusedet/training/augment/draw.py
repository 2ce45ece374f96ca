"""Drawing a step's augmentation, on the host. The modalities and the boxes share each draw, so they move together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusedet.batch import slots_for
from fusedet.boxes import Size, centres, cropped, mapped

TILES = 4
MIN_VISIBLE = 0.25  # a box that a crop cuts to less of its area than this is dropped
SHIFTED = 0.5  # the share of samples whose RGB is moved; the others teach the model to use registered frames


@dataclass(frozen=True)
class Augmentation:
    mosaic: float = 0.0  # the chance that a sample is made of crops of four frames
    scale: tuple[float, float] | None = None  # the range of zooms; None leaves frames whole, with no mosaic
    colour: float = 0.0  # the largest relative change of brightness and saturation, on RGB alone
    flip: float = 0.0
    vertical_flip: float = 0.0
    calm_share: float = 0.15  # this last share of a run has no mosaic
    rotate: float = 0.0  # the chance that a frame is turned
    max_angle: float = 180.0  # in degrees, either way
    hide_sensor: float = 0.0  # the chance that one of a sample's sensors is black, if it has several
    rgb_shift: float = 0.0  # how far RGB may move against the other sensors and the boxes, as a share of the long side
    aim: float = 0.5  # the chance that a crop is made to hold an object

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = 180 if name == "max_angle" else 1
            if name != "scale" and not 0 <= value <= most:
                raise ValueError(f"{name} must be from 0 to {most}, got {value}")
        if self.scale is not None and not (len(self.scale) == 2 and 0 < self.scale[0] <= self.scale[1] < math.inf):
            raise ValueError(f"scale must be the least and the greatest zoom, such as 0.6,1.6; got {self.scale}")


class Tiles(NamedTuple):
    """Each sample is four tiles that meet at a point: top left, top right, bottom left, bottom right.

    Without a mosaic the first is all of it. Every array starts with the axes (sample, tile).
    """

    frames: np.ndarray
    """Which of the step's frames the tile shows."""
    windows: np.ndarray
    """Its left, top, right and bottom in the sample, in whole pixels."""
    matrices: np.ndarray
    """The (2, 3) affine map into the sample, from a frame whose x and y run from 0 to 1."""
    colours: np.ndarray
    """The factors of the saturation, and then of R, G and B."""
    shown: np.ndarray
    """Whether each sensor works."""
    offsets: np.ndarray
    """How far each sensor's picture moves along x and y, in the sample's pixels."""


def draw_tiles(
    objects: Sequence[np.ndarray],
    sizes: Sequence[Size],
    canvas: Size,
    sensors: Sequence[str],
    how: Augmentation,
    random: np.random.Generator,
) -> Tiles:
    """One sample for each frame. `objects` are in the frames' 0 to 1, and `sizes` are the frames' at a zoom of 1.

    A new kind of draw goes last, so that a run that began without it resumes with the same draws.
    """
    count, whole = len(objects), np.array(canvas[::-1], float)
    mosaic = random.random(count) < (how.mosaic if how.scale else 0)
    # Every frame of a step is in four mosaics, with other frames as far as the step has them.
    offsets = np.resize([0, *1 + random.permutation(count - 1)], TILES)
    partners = random.permuted((np.arange(count)[:, None] + offsets) % count, axis=1)
    frames = np.where(mosaic[:, None], partners, np.arange(count)[:, None])

    meeting = np.where(mosaic[:, None], (whole * random.uniform(0.25, 0.75, (count, 2))).round(), whole)[:, None]
    is_far = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)
    start, end = np.where(is_far, meeting, 0), np.where(is_far, whole, meeting)
    length = np.array(sizes, float)[frames][..., ::-1]
    if how.scale:
        length = length * np.exp(random.uniform(np.log(how.scale[0]), np.log(how.scale[1]), (count, TILES, 1)))
        room, shift = end - start, _shifts(objects, frames, length, end - start, how.aim, random)
    else:
        room, shift = length, np.zeros_like(length)

    flipped = random.random((count, TILES, 2)) < (how.flip, how.vertical_flip)
    stretch, origin = np.where(flipped, -length, length), start + np.where(flipped, room - shift, shift)
    matrices = np.concatenate([stretch[..., None] * np.eye(2), origin[..., None]], axis=-1)
    saturation, brightness, balance = np.split(how.colour * random.uniform(-1, 1, (count, TILES, 5)), [1, 2], axis=-1)
    colours = np.concatenate([1 + saturation, (1 + brightness) * (1 + balance / 4)], axis=-1)
    faults = _sensor_faults(count, sensors, whole.max(), how, random)
    if how.rotate:
        degrees = how.max_angle * random.uniform(-1, 1, frames.shape) * (random.random(frames.shape) < how.rotate)
        matrices = _turned(matrices, np.radians(degrees), start + room / 2)
    windows = np.concatenate([start, end], axis=-1)
    return Tiles(frames, windows, matrices, colours, *(each[:, None].repeat(TILES, axis=1) for each in faults))


def _sensor_faults(
    count: int, sensors: Sequence[str], long_side: float, how: Augmentation, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each sample and sensor, whether it works and how far it moves."""
    # Evenly spaced lots hide about as many samples in every step, which keeps BatchNorm's statistics steady.
    lots = (random.permutation(count) + random.random())[:, None] / count
    limits = np.linspace(0, how.hide_sensor if len(sensors) > 1 else 0, len(sensors) + 1)
    shown = (lots < limits[:-1]) | (lots >= limits[1:])
    is_rgb = np.array(sensors) == "rgb"
    # With no other sensor in view, a shift would only misplace the boxes.
    moves = (random.random(count) < SHIFTED) & shown[:, ~is_rgb].any(axis=1)
    offsets = how.rgb_shift * long_side * random.uniform(-1, 1, (count, 1, 2))
    return shown, offsets * (moves[:, None] & is_rgb)[..., None]


def _turned(matrices: np.ndarray, angles: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(angles), np.sin(angles)
    turns = np.stack([cos, -sin, sin, cos], axis=-1).reshape(*angles.shape, 2, 2)
    turned = turns @ matrices
    turned[..., 2] += pivots - (turns @ pivots[..., None])[..., 0]
    return turned


def _shifts(
    objects: Sequence[np.ndarray],
    frames: np.ndarray,
    length: np.ndarray,
    room: np.ndarray,
    aim: float,
    random: np.random.Generator,
) -> np.ndarray:
    """Where each zoomed frame starts in its tile: anywhere that shows the most of it, or so as to show an object."""
    counts = np.array([len(rows) for rows in objects])
    middles = centres(np.concatenate([*objects, np.zeros((1, objects[0].shape[1]))])[:, :-1])
    chosen = (counts.cumsum() - counts)[frames] + (random.random(frames.shape) * counts[frames]).astype(int)
    aimed = ((random.random(frames.shape) < aim) & (counts[frames] > 0))[..., None] & (length > room)
    slack = room - length
    on_object = room * random.uniform(0.15, 0.85, room.shape) - middles[chosen] * length
    return np.where(aimed, on_object.clip(slack, 0), slack * random.random(room.shape))


def place_boxes(objects: Sequence[np.ndarray], tiles: Tiles) -> tuple[np.ndarray, np.ndarray]:
    """The samples' boxes and labels, in as many slots as the fullest needs. An empty slot has the label -1."""
    shown = [objects[frame] for frame in tiles.frames.flat]
    rows, tile = np.concatenate(shown), np.repeat(np.arange(len(shown)), [len(each) for each in shown])
    moved = mapped(rows[:, :-1], tiles.matrices.reshape(-1, 2, 3)[tile])
    visible, share = cropped(moved, tiles.windows.reshape(-1, 4)[tile])
    kept = share > MIN_VISIBLE
    counts = np.bincount(tile[kept] // TILES, minlength=len(tiles.frames))
    filled = np.arange(slots_for(counts.max())) < counts[:, None]
    boxes, labels = np.zeros((*filled.shape, moved.shape[1]), np.float32), np.full(filled.shape, -1, np.int64)
    boxes[filled], labels[filled] = visible[kept], rows[kept, -1]
    return boxes, labels
