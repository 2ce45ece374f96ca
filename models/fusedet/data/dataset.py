"""An indexed split, as a PyTorch data set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from fusedet.boxes import Boxes, from_rows
from fusedet.data.alignment import aligned, inside_borders
from fusedet.data.images import read_colour, read_stack, read_thermal
from fusedet.data.options import DataOptions
from fusedet.data.planes import Planes, to_image
from fusedet.data.problems import Problem
from fusedet.modalities import MODALITIES, modalities_in


@dataclass(frozen=True, slots=True)
class Frame:
    """One checked pair. Sizes and boxes are those of the RGB image after any border is cropped."""

    stem: str
    rgb: str
    thermal: str
    size: tuple[int, int]
    """Width and height."""
    objects: np.ndarray
    """For each object, its box's four numbers, or eight in a set opened as oriented, and then its label."""
    crowds: np.ndarray
    """The same for COCO's crowd regions, which evaluation ignores and training doesn't see."""
    channels: int = 4
    borders: tuple[int, int] = (0, 0)
    truncated: bool = False
    sensor: str | None = None
    """The frame's sensor if it has one only, and then `rgb` and `thermal` both name its file."""
    difficult: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """For each of `objects`, as DOTA and VOC mark it."""
    occlusion: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """For each of `objects`, as KAIST grades it."""
    turned: int = 0
    """How many of `objects` their file gives as oriented boxes that aren't upright."""
    misplaced: bool = False
    """The boxes were drawn on a thermal frame that isn't registered to the RGB one, so they miss the objects there."""

    @property
    def modalities(self) -> tuple[str, ...]:
        return (self.sensor,) if self.sensor else modalities_in(self.channels)


def read_planes(frame: Frame, options: DataOptions, modalities: Sequence[str] = MODALITIES) -> Planes:
    """Decode those of `modalities` that the frame has."""
    planes = _decoded(frame, options, modalities)
    if options.align is None or frame.sensor:
        return planes
    return aligned(planes, inside_borders(options.align, *frame.borders), frame.size)


def _decoded(frame: Frame, options: DataOptions, modalities: Sequence[str]) -> Planes:
    if frame.rgb.lower().endswith(".npy"):
        return {name: plane for name, plane in read_stack(frame.rgb, bgr=options.bgr).items() if name in modalities}
    planes, modalities = {}, [name for name in modalities if name in frame.modalities]
    if "rgb" in modalities:
        planes["rgb"] = read_colour(frame.rgb, mend=frame.truncated, border=frame.borders[0])
    if "thermal" in modalities:
        planes["thermal"] = read_thermal(frame.thermal, options, mend=frame.truncated, border=frame.borders[1])
    return planes


def read_frame(frame: Frame, options: DataOptions) -> torch.Tensor:
    return to_image(read_planes(frame, options))


@dataclass(eq=False)
class PairedDataset(Dataset[tuple[torch.Tensor, Boxes]]):
    """Items are `(image, {"boxes": xyxy pixels, "labels": from 0})`, in stem order, at the RGB image's size.

    Opened with `boxes="oriented"`, a target also has "corners" (N, 4, 2), which its "boxes" enclose.
    """

    path: Path
    layout: str
    split: str
    """The split that the frames came from, which is "test" where that serves as val."""
    classes: list[str]
    options: DataOptions
    frames: list[Frame] = field(repr=False)
    problems: list[Problem] = field(repr=False)
    held_out: bool = False
    """The frames are one side of a hold-out, not a split that the set ships."""
    chosen: frozenset[str] = frozenset()
    """The options that it was opened with by name, which a model's own don't replace even if they are the defaults."""

    @property
    def modalities(self) -> tuple[str, ...]:
        """The image's channels, in order."""
        return self.frames[0].modalities if self.frames else modalities_in(4)

    @property
    def stems(self) -> list[str]:
        return [frame.stem for frame in self.frames]

    @property
    def misplaced(self) -> bool:
        """Whether boxes miss their objects in RGB, so that a model must not learn from RGB without thermal."""
        return any(frame.misplaced for frame in self.frames)

    def subset(self, stems: Iterable[str]) -> "PairedDataset":
        wanted = set(stems)
        return replace(self, frames=[frame for frame in self.frames if frame.stem in wanted])

    def target(self, index: int) -> Boxes:
        """An item's boxes and labels, without reading its images."""
        objects = torch.tensor(self.frames[index].objects)
        return from_rows(objects[:, :-1].contiguous()) | {"labels": objects[:, -1].long()}

    def planes(self, index: int, modalities: Sequence[str] = MODALITIES) -> Planes:
        """An item's pixels as they are decoded, for a model to learn or be scored on its boxes."""
        if self.frames[index].misplaced and ("thermal" not in modalities or "thermal" not in self.modalities):
            raise ValueError(
                f"{self.path}: the boxes are in the thermal frames' pixels, and miss the objects in RGB, so RGB alone "
                "can't be trained on them. Give the folder of both sensors, and keep thermal among --modalities or "
                "register the sensors with --align"
            )
        return read_planes(self.frames[index], self.options, modalities)

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Boxes]:
        return read_frame(self.frames[index], self.options), self.target(index)
