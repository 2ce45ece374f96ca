"""What `fusedet predict` can be pointed at, as one stream of frames."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fusedet.data.dataset import Frame
from fusedet.data.files import IMAGE_EXTENSIONS, holds, split_name
from fusedet.data.find.pairing import Listing, files_in, paired, pairing_fault
from fusedet.data.find.sensors import holds_both_sensors
from fusedet.data.images import read_pixels
from fusedet.data.index import probe_pair
from fusedet.data.options import DataOptions
from fusedet.data.problems import FAULT, Problem, announce, log
from fusedet.data.record import inherit_options, load_data_record, open_as_trained
from fusedet.prediction.arrays import registered
from fusedet.prediction.scenes import require_sensors
from fusedet.prediction.shots import Source, file_shots, size_check, video_shots
from fusedet.prediction.video import VIDEO_EXTENSIONS, frame_rate, read_videos

_STACKS = frozenset({".npy"})
_SENSORS = ("rgb", "thermal")
_WITHOUT = "; --blank {} predicts without it"


def _is_grey(path: str, frame: Frame) -> bool:
    pixels = read_pixels(path, "RGB", mend=frame.truncated)
    return bool(pixels.ndim == 2 or (pixels == pixels[..., :1]).all())


def _warn_if_swapped(frame: Frame) -> None:
    if frame.rgb != frame.thermal and _is_grey(frame.rgb, frame) and not _is_grey(frame.thermal, frame):
        log.warning("%s is grey and %s is in colour: is RGB given first, and thermal second?", frame.rgb, frame.thermal)


def _checked(
    pairs: Iterable[tuple[str, str, str, str | None]], problems: list[Problem], options: DataOptions
) -> list[Frame]:
    """Each has a stem and two files, or one file twice and its sensor."""
    frames = []
    for stem, rgb, thermal, sensor in pairs:
        try:
            frame, _, found = probe_pair(stem, rgb, thermal, options, sensor)
        except (ValueError, OSError) as fault:
            problems.append(Problem(FAULT, str(fault)))
        else:
            frames.append(replace(frame, sensor=sensor))
            problems += found
    announce(problems, skip_bad=options.skip_bad)
    if not frames:
        raise ValueError("no usable frame to predict on")
    _warn_if_swapped(frames[0])
    return frames


def _folders(
    folders: Sequence[Path],
    extensions: frozenset[str],
    sensor: str | None,
    unpaired: Sequence[str],
    options: DataOptions,
) -> list[Frame]:
    """`sensor` is that of a lone folder. A file of one of the `unpaired` sensors needs no twin."""
    rgb, thermal = (Listing(files_in(folder), extensions) for folder in folders)
    if not folders[0].samefile(folders[1]):
        rgb, thermal = paired(rgb, thermal)
    if unpaired and rgb.paths.keys().isdisjoint(thermal.paths):
        raise ValueError(f"no image in {folders[0]} has a twin in {folders[1]}; they are paired by stem")
    problems = [Problem("not images, left out", stray) for stray in sorted({*rgb.strays, *thermal.strays})]
    pairs: list[tuple[str, str, str, str | None]] = []
    for stem in sorted(rgb.paths.keys() | thermal.paths.keys()):
        (own, files), *twin = (each for each in zip(_SENSORS, (rgb, thermal)) if stem in each[1].paths)
        if not twin and own in unpaired and not files.ambiguity(stem):
            problems.append(Problem(f"frames with no twin, predicted from {own} alone", files.paths[stem]))
            pairs.append((stem, files.paths[stem], files.paths[stem], own))
        elif fault := pairing_fault(stem, rgb, thermal):
            hint = "" if twin or unpaired else "; --unpaired predicts from the one sensor"
            problems.append(fault._replace(where=fault.where + hint))
        else:
            pairs.append((stem, rgb.paths[stem], thermal.paths[stem], sensor))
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


def _needed(modalities: Sequence[str], blank: str | None, sensor: str | None) -> list[str]:
    """The sensors that the inputs must have: the model's, less those that were said to be missing."""
    if blank is not None and blank not in modalities:
        raise ValueError(f"can't blank {blank!r}; this model reads {', '.join(modalities)}")
    if not (needed := [name for name in modalities if name != blank and sensor in (None, name)]):
        raise ValueError(f"this model reads {', '.join(modalities)}, and would be left with no sensor")
    return needed


def _check_sensors(needed: Sequence[str], unwanted: Sequence[str], present: Sequence[str], holder: object) -> None:
    """`unwanted` are those of the model that --sensor says are not there."""
    require_sensors(needed, present, holder, _WITHOUT if needed[1:] else "")
    if surplus := [name for name in unwanted if name in present]:
        raise ValueError(
            f"--sensor names the sensor of a lone input, but {holder} has {', '.join(present)}"
            + _WITHOUT.format(surplus[0])
        )


def _check_pair(first: Path, second: Path, kind: str, needed: Sequence[str]) -> None:
    if empty := next((path for path in (first, second) if path.is_dir() and _kind(path) == "data set"), None):
        raise ValueError(f"{empty} holds no images")
    if _kind(second) != kind or ".npy" in kind or kind == "data set":
        raise ValueError(f"give two images, two folders of images or two videos, not {first} and {second}")
    if first.samefile(second) and len(needed) > 1:
        raise ValueError(f"{first} was given as both the RGB and the thermal input")


def _videos(first: Path, second: Path, sensor: str | None, options: DataOptions) -> Source:
    rgb, thermal = None if sensor == "thermal" else first, None if sensor == "rgb" else second
    frames = read_videos(rgb, thermal, options.thermal_range, options.palette)
    frame_rate(second)  # refuses a broken file before anything is written
    shots = partial(video_shots, first.name, (registered(planes, options, second) for planes in frames))
    return Source(shots, rate=frame_rate(first))


def _watched(source: Source, run: Path, options: DataOptions) -> Source:
    return replace(source, shots=lambda reading: map(size_check(run, options), source.shots(reading)))


def open_source(
    run: Path,
    first: Path,
    second: Path | None,
    modalities: Sequence[str],
    split: str,
    given: dict[str, Any],
    *,
    blank: str | None = None,
    unpaired: bool = False,
) -> Source:
    """Check the inputs of a model with these modalities. A sensor may be absent only where the user has said so."""
    kind, needed = _kind(first), _needed(modalities, blank, given.get("sensor"))
    check_sensors = partial(_check_sensors, needed, [name for name in modalities if name not in (*needed, blank)])
    if "thermal" not in needed:
        given = given | {"palette": "none", "thermal_range": None}
    if unpaired and (second is None or kind != "folder of images"):
        raise ValueError("--unpaired is for a folder of RGB images and one of thermal images")
    if second is None and (kind == "data set" or (kind == "folder of images" and _is_data_set(first))):
        dataset = open_as_trained(run, first, split, given, need_labels=False)
        check_sensors(dataset.modalities, first)
        source = Source(partial(file_shots, dataset.frames, dataset.options), len(dataset))
        return _watched(source, run, dataset.options)
    if second is not None:
        if "sensor" in given:
            raise ValueError(f"--sensor names the sensor of a lone input, but {first} and {second} were given")
        _check_pair(first, second, kind, needed)
    if ".npy" not in kind:
        if "event" in needed:
            without = _WITHOUT.format("event") if needed[1:] else ""
            raise ValueError(f"this model reads an event channel, so it needs five-channel .npy frames{without}")
        if second is None and len(needed) > 1:
            raise ValueError(
                f"this model reads RGB and thermal: give the thermal {kind} after {first}. To predict from this one "
                "alone, say what it is: --sensor rgb or --sensor thermal"
            )
    sensor = needed[0] if ".npy" not in kind and first.samefile(second or first) else None
    second, options = second or first, inherit_options(load_data_record(run), given)
    if kind == "video":
        return _watched(_videos(first, second, sensor, options), run, options)
    if first.is_dir():
        extensions = _STACKS if ".npy" in kind else IMAGE_EXTENSIONS
        frames = _folders((first, second), extensions, sensor, needed if unpaired else (), options)
    else:
        frames = _checked([(split_name(first.name)[0], str(first), str(second), sensor)], [], options)
    for frame in frames if ".npy" in kind else ():
        check_sensors(frame.modalities, frame.rgb)
    return _watched(Source(partial(file_shots, frames, options), len(frames)), run, options)
