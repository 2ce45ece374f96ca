"""Frames on their way from files to a detector."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from fusedet.boxes import Boxes, from_rows, rows_of
from fusedet.data.dataset import Frame, read_planes
from fusedet.data.feeding import Frames, feed_in_groups
from fusedet.data.options import DataOptions
from fusedet.data.planes import Planes
from fusedet.data.record import warn_if_resized
from fusedet.nets.detector import Detector
from fusedet.prediction.arrays import registered
from fusedet.prediction.borders import blank_border
from fusedet.prediction.drawing import side_by_side
from fusedet.prediction.inference import detect_in
from fusedet.prediction.scenes import Scene
from fusedet.prediction.tiles import Tiling
from fusedet.stopwatch import phase

_LONGEST_TILED_PANEL = 2048


class Shot(NamedTuple):
    stem: str
    file_name: str
    scene: Scene
    """As the file has it, with any blank border."""
    sensors: tuple[str, ...]
    """Those that it has."""
    border: int = 0

    def fed_to(self, wanted: Sequence[str], blank: str | None = None) -> "Shot":
        sensors = tuple(name for name in self.sensors if name != blank)
        return self._replace(scene=self.scene.feeding(wanted, self.sensors, blank), sensors=sensors)

    def lacks(self, wanted: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in wanted if name not in self.sensors)

    def picture(self, found: Boxes, classes: Sequence[str], tiled: bool) -> Image.Image:
        """A frame that needed tiles is shrunk, or its picture would take more memory than all else."""
        image, factor = self.scene.preview(_LONGEST_TILED_PANEL) if tiled else (self.scene.image(), 1)
        return side_by_side(image, found | from_rows(rows_of(found) / factor), classes)


class Reading(NamedTuple):
    device: torch.device
    batch: int
    workers: int | None
    tiled: bool
    """Frames come one by one, and stay on the host as they were decoded."""


@dataclass(frozen=True)
class Source:
    shots: Callable[[Reading], Iterator[list[Shot]]]
    length: int | None = None
    rate: Fraction | None = None
    """Frames a second, for video."""


def size_check(run: Path, options: DataOptions) -> Callable[[list[Shot]], list[Shot]]:
    """Passes shots on, and warns once of each size that the run's homography is not for."""
    warn = cache(partial(warn_if_resized, run, options))

    def checked(shots: list[Shot]) -> list[Shot]:
        for shot in shots:
            if {"rgb", "thermal"} <= set(shot.sensors):
                warn(shot.scene.within(shot.border).size[::-1])
        return shots

    return checked


def detect_in_shots(model: Detector, shots: Sequence[Shot], tiling: Tiling | None) -> list[Boxes]:
    """Detections in the pixels of the files, border and all."""
    results = detect_in(model, [shot.scene.within(shot.border) for shot in shots], tiling)
    return [found | from_rows(rows_of(found) + shot.border) for shot, found in zip(shots, results)]


def _whole_planes(frames: Sequence[Frame], options: DataOptions, index: int) -> Planes:
    frame = frames[index]
    width, height = (side + 2 * frame.borders[0] for side in frame.size)
    planes = read_planes(replace(frame, size=(width, height), borders=(0, 0)), replace(options, align=None))
    return registered(planes, options, frame.thermal)


def _shot(frame: Frame, scene: Scene) -> Shot:
    return Shot(frame.stem, Path(frame.rgb).name, scene, frame.modalities, frame.borders[0] or blank_border(scene))


def file_shots(frames: Sequence[Frame], options: DataOptions, reading: Reading) -> Iterator[list[Shot]]:
    """Only frames with the same sensors share a batch, so those that lack one come last."""
    read = partial(_whole_planes, frames, options)
    for sensor in sorted({frame.sensor or "" for frame in frames}):
        sizes = {index: frame.size for index, frame in enumerate(frames) if (frame.sensor or "") == sensor}
        if reading.tiled:
            yield from ([_shot(frames[index], Scene.of_planes(read(index)))] for index in sizes)
            continue
        for decoded, group in zip(*feed_in_groups(read, sizes, reading.batch, reading.device, reading.workers)):
            yield [_shot(frames[index], Scene.of_image(image)) for index, image in zip(group, decoded.images())]


def _scenes(group: list[Planes], reading: Reading) -> Iterator[Scene]:
    if reading.tiled:
        return map(Scene.of_planes, group)
    return map(Scene.of_image, Frames.stack(group).map(lambda plane: plane.to(reading.device)).images())


def video_shots(name: str, frames: Iterator[Planes], reading: Reading) -> Iterator[list[Shot]]:
    """A video can only be decoded in order, so it has no use for workers."""
    fault, batch = None, 1 if reading.tiled else reading.batch
    for start in itertools.count(0, batch):
        group: list[Planes] = []
        try:
            with phase("waiting"):
                group.extend(itertools.islice(frames, batch))
        except (ValueError, OSError) as error:  # the frames before the break still count
            fault = error
        if group:
            scenes = enumerate(_scenes(group, reading), start)
            yield [Shot(f"{index:06d}", f"{name}#{index}", scene, tuple(group[0])) for index, scene in scenes]
        if fault:
            raise fault
        if len(group) < batch:
            return
