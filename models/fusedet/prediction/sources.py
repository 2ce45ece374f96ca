"""What `fusedet predict` can be pointed at, as one stream of frames."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedet.data.dataset import Frame, read_planes
from fusedet.data.feeding import Frames, feed_in_groups
from fusedet.data.files import IMAGE_EXTENSIONS, holds, split_name
from fusedet.data.find.layouts import LAYOUTS
from fusedet.data.find.pairing import Listing, files_in, paired, pairing_fault
from fusedet.data.find.sensors import holds_both_sensors
from fusedet.data.images import read_pixels
from fusedet.data.index import probe_pair
from fusedet.data.options import DataOptions
from fusedet.data.planes import Planes
from fusedet.data.problems import FAULT, Problem, announce, log
from fusedet.data.record import inherit_options, load_data_record, open_as_trained
from fusedet.prediction.video import VIDEO_EXTENSIONS, frame_rate, read_videos
from fusedet.stopwatch import phase

_STACKS = frozenset({".npy"})
_BORDERS = {size: border for layout in LAYOUTS for size, border in layout.borders.items()}
_WHITE = 0.97


class Shot(NamedTuple):
    stem: str
    file_name: str
    image: torch.Tensor
    """As the file has it, with any blank border."""
    border: int = 0


@dataclass(frozen=True)
class Source:
    shots: Callable[[torch.device, int, int | None], Iterator[list[Shot]]]
    """Given a device, the most frames in a batch and the number of workers."""
    length: int | None = None
    rate: Fraction | None = None
    """Frames a second, for video."""


def _blank_border(image: torch.Tensor) -> int:
    """The width of the white frame around a DroneVehicle image, which its models never saw."""
    border = _BORDERS.get((image.shape[2], image.shape[1]), 0)
    if not border:
        return 0
    sides = image[:, :border], image[:, -border:], image[:, :, :border], image[:, :, -border:]
    return border if all(side.mean() > _WHITE for side in sides) else 0


def _whole_planes(frames: Sequence[Frame], options: DataOptions, index: int) -> Planes:
    return read_planes(replace(frames[index], borders=(0, 0)), options)


def _file_shots(
    frames: Sequence[Frame], options: DataOptions, device: torch.device, batch: int, workers: int | None
) -> Iterator[list[Shot]]:
    sizes = {index: frame.size for index, frame in enumerate(frames)}
    for decoded, group in zip(*feed_in_groups(partial(_whole_planes, frames, options), sizes, batch, device, workers)):
        yield [
            Shot(frame.stem, Path(frame.rgb).name, image, frame.borders[0] or _blank_border(image))
            for frame, image in zip((frames[index] for index in group), decoded.images())
        ]


def _video_shots(
    name: str, frames: Iterator[Planes], device: torch.device, batch: int, workers: int | None
) -> Iterator[list[Shot]]:
    """A video can only be decoded in order, so it has no use for workers."""
    fault = None
    for start in itertools.count(0, batch):
        group: list[Planes] = []
        try:
            with phase("waiting"):
                group.extend(itertools.islice(frames, batch))
        except (ValueError, OSError) as error:  # the frames before the break still count
            fault = error
        if group:
            images = enumerate(Frames.stack(group).map(lambda plane: plane.to(device)).images(), start)
            yield [Shot(f"{index:06d}", f"{name}#{index}", image) for index, image in images]
        if fault:
            raise fault
        if len(group) < batch:
            return


def _is_grey(path: str, frame: Frame) -> bool:
    pixels = read_pixels(path, "RGB", mend=frame.truncated)
    return bool(pixels.ndim == 2 or (pixels == pixels[..., :1]).all())


def _warn_if_swapped(frame: Frame) -> None:
    if frame.rgb != frame.thermal and _is_grey(frame.rgb, frame) and not _is_grey(frame.thermal, frame):
        log.warning("%s is grey and %s is in colour: is RGB given first, and thermal second?", frame.rgb, frame.thermal)


def _checked(pairs: Iterable[tuple[str, str, str]], problems: list[Problem], options: DataOptions) -> Source:
    frames = []
    for pair in pairs:
        try:
            frame, _, found = probe_pair(*pair, options)
        except (ValueError, OSError) as fault:
            problems.append(Problem(FAULT, str(fault)))
        else:
            frames.append(frame)
            problems += found
    announce(problems, skip_bad=options.skip_bad)
    if not frames:
        raise ValueError("no usable frame to predict on")
    _warn_if_swapped(frames[0])
    return Source(partial(_file_shots, frames, options), len(frames))


def _folders(rgb_folder: Path, thermal_folder: Path, extensions: frozenset[str], options: DataOptions) -> Source:
    rgb, thermal = (Listing(files_in(folder), extensions) for folder in (rgb_folder, thermal_folder))
    if not rgb_folder.samefile(thermal_folder):
        rgb, thermal = paired(rgb, thermal)
    problems = [Problem("not images, left out", stray) for stray in sorted({*rgb.strays, *thermal.strays})]
    pairs = []
    for stem in sorted(rgb.paths.keys() | thermal.paths.keys()):
        if fault := pairing_fault(stem, rgb, thermal):
            problems.append(fault)
        else:
            pairs.append((stem, rgb.paths[stem], thermal.paths[stem]))
    return _checked(pairs, problems, options)


def _kind(path: Path) -> str:
    if not path.exists():
        raise FileNotFoundError(f"{path} doesn't exist")
    if path.is_dir():
        if holds(path, _STACKS):
            return "folder of .npy frames"
        return "folder of images" if holds(path, IMAGE_EXTENSIONS) else "data set"
    kinds = {"image": IMAGE_EXTENSIONS, ".npy frame": _STACKS, "video": VIDEO_EXTENSIONS, "data set": {".yaml", ".yml"}}
    for kind, extensions in kinds.items():
        if path.suffix.lower() in extensions:
            return kind
    raise ValueError(f"{path}: not an image, a video, a .npy frame or a data set's YAML file")


def _is_data_set(folder: Path) -> bool:
    """A set's top folder may hold a stray picture, such as a sheet from `fusedet inspect`."""
    return sum(child.is_dir() for child in folder.iterdir()) >= 2 or holds_both_sensors(folder)


def open_source(
    run: Path, first: Path, second: Path | None, modalities: Sequence[str], split: str, given: dict[str, Any]
) -> Source:
    """Check the inputs of a model with these modalities. One sensor's files are enough for a model of one sensor."""
    kind = _kind(first)
    if "thermal" not in modalities:  # the RGB files stand in for the thermal ones
        given = given | {"palette": "none", "thermal_range": None}
    if second is None and (kind == "data set" or (kind == "folder of images" and _is_data_set(first))):
        dataset = open_as_trained(run, first, split, given, need_labels=False)
        if missing := [name for name in modalities if name not in dataset.modalities]:
            raise ValueError(f"this model reads {missing[0]}, and {first} has only {', '.join(dataset.modalities)}")
        return Source(partial(_file_shots, dataset.frames, dataset.options), len(dataset))
    if second is not None:
        if empty := next((path for path in (first, second) if path.is_dir() and _kind(path) == "data set"), None):
            raise ValueError(f"{empty} holds no images")
        if _kind(second) != kind or ".npy" in kind or kind == "data set":
            raise ValueError(f"give two images, two folders of images or two videos, not {first} and {second}")
        if first.samefile(second) and len(modalities) > 1:
            raise ValueError(f"{first} was given as both the RGB and the thermal input")
    if ".npy" not in kind:
        if "event" in modalities:
            raise ValueError("this model reads an event channel, so it needs five-channel .npy frames")
        if second is None and len(modalities) > 1:
            raise ValueError(f"this model reads RGB and thermal: give the thermal {kind} after {first}")
    second = second or first
    options = inherit_options(load_data_record(run), given)
    if kind == "video":
        shots = partial(_video_shots, first.name, read_videos(first, second, options.thermal_range, options.palette))
        frame_rate(second)  # refuses a broken file before anything is written
        return Source(shots, rate=frame_rate(first))
    if first.is_dir():
        return _folders(first, second, _STACKS if ".npy" in kind else IMAGE_EXTENSIONS, options)
    return _checked([(split_name(first.name)[0], str(first), str(second))], [], options)
