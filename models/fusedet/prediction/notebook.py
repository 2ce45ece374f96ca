"""`fusedet.predict`: detections from a program or a notebook."""

import copy
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from fusedet.data.options import CAMERA_OPTIONS, DataOptions
from fusedet.devices import usable_device
from fusedet.modalities import MODALITIES
from fusedet.nets.detector import Detector
from fusedet.nets.folding import folded
from fusedet.nets.weights import load_model
from fusedet.prediction.arrays import is_path, planes_of
from fusedet.prediction.inference import detecting
from fusedet.prediction.scenes import Scene, require_sensors
from fusedet.prediction.shots import Shot, blank_border, detect_in_shots, size_check
from fusedet.prediction.tiles import OVERLAP, Tiling

_FILE_OPTIONS = (*CAMERA_OPTIONS, "stretch")


@dataclass(frozen=True, eq=False)
class Prediction:
    """One frame's detections, best first, on the CPU and in the pixels of the first sensor that was given."""

    boxes: Tensor
    """(N, 4): left, top, right and bottom."""
    corners: Tensor | None
    """(N, 4, 2) from a model of oriented boxes."""
    labels: Tensor
    scores: Tensor
    names: list[str]
    """Each detection's class."""
    missing: tuple[str, ...]
    """The sensors that the model reads and had to do without."""
    _draw: Callable[[], Image.Image] = field(repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def plot(self) -> Image.Image:
        """The sensors side by side, with the boxes."""
        return self._draw()

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.plot().save(content, "PNG")
        return content.getvalue()


def _model(model_or_run: Any, device: Any, size: int | None) -> Detector:
    if is_path(model_or_run):
        model = folded(load_model(Path(model_or_run).expanduser(), usable_device(device)))
    elif not isinstance(model_or_run, Detector):
        kind = type(model_or_run).__name__
        raise TypeError(f"the first argument must be a detector, a run's folder or a weights file, got {kind}")
    elif device is not None:
        raise ValueError("device is for a run that is to be loaded; move a model with model.to(device)")
    else:
        model = copy.copy(model_or_run)  # the same layers, under settings of its own
    if size is not None:
        model.config = replace(model.config, size=size, short_side=None)
    return model


def _frames(inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """From each sensor's list to each frame's sensors."""
    lengths = {sensor: len(each) if isinstance(each, list | tuple) else "no list" for sensor, each in inputs.items()}
    if len(set(lengths.values())) > 1:
        got = ", ".join(f"{sensor}: {length}" for sensor, length in lengths.items())
        raise ValueError(f"give every sensor one image, or every sensor a list of the same length; got {got}")
    rows = [inputs.values()] if "no list" in lengths.values() else zip(*inputs.values())
    return [{sensor: image for sensor, image in zip(inputs, row) if image is not None} for row in rows]


def _shot(wanted: tuple[str, ...], options: DataOptions, inputs: Mapping[str, Any]) -> Shot:
    if not inputs:
        raise ValueError(f"a frame has no image; give at least one of {', '.join(wanted)}")
    planes = planes_of(inputs, options)
    if planes.keys().isdisjoint(wanted):
        require_sensors(wanted, tuple(planes), "the input", "; give it as {}=")
    scene = Scene.of_planes(planes)
    return Shot("", "", scene, tuple(planes), blank_border(scene)).fed_to(wanted)


def predict(
    model_or_run: Detector | str | Path,
    rgb: Any = None,
    thermal: Any = None,
    event: Any = None,
    *,
    conf: float = 0.25,
    nms_iou: float | None = None,
    max_detections: int | None = None,
    size: int | None = None,
    tile: bool = False,
    tile_overlap: float = OVERLAP,
    batch: int = 8,
    device: Any = None,
    **camera: Any,
) -> Prediction | list[Prediction]:
    """Detect objects in one frame, or in lists of frames. Each image is a path, a Pillow image or a numpy array.

    A sensor that is None is fed as black. The options are the flags of `fusedet predict`; `camera` are `bgr`,
    `thermal_range`, `palette`, `align` and `stretch`, by default as in training. A model is left as it was.
    """
    if unknown := camera.keys() - _FILE_OPTIONS:
        known = ", ".join([*(predict.__kwdefaults__ or ()), *_FILE_OPTIONS])
        raise TypeError(f"unknown option {min(unknown)!r}; choose from {known}")
    for name, share in (("conf", conf), ("nms_iou", nms_iou)):
        if share is not None and (isinstance(share, str) or not 0 <= share <= 1):
            raise ValueError(f"{name} must be from 0 to 1, got {share!r}")
    for name, count in (("batch", batch), ("max_detections", max_detections)):
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1, got {count}")
    inputs = {sensor: given for sensor, given in zip(MODALITIES, (rgb, thermal, event)) if given is not None}
    if not inputs:
        raise ValueError("there is no image to predict on; give rgb, thermal or both")
    frames, model = _frames(inputs), _model(model_or_run, device, size)
    options = DataOptions(**model.config.camera | camera)
    read = partial(_shot, model.modalities, options)
    checked = list if isinstance(model_or_run, Detector) else size_check(Path(model_or_run).expanduser(), options)
    tiling, step, classes = Tiling.of(model, tile_overlap, batch) if tile else None, 1 if tile else batch, model.classes

    def draw(frame: Shot | Mapping[str, Any], found: dict[str, Tensor]) -> Image.Image:
        return (frame if isinstance(frame, Shot) else read(frame)).picture(found, classes, tile)

    results = []
    with detecting(model, score_threshold=conf, nms_iou=nms_iou, max_detections=max_detections):
        for start in range(0, len(frames), step):
            shots = checked([read(frame) for frame in frames[start : start + step]])
            for frame, shot, found in zip(frames[start:], shots, detect_in_shots(model, shots, tiling)):
                read_again = len(frames) > step and all(map(is_path, frame.values()))  # not to fill the memory
                kept = frame if read_again else shot
                tensors = found["boxes"], found.get("corners"), found["labels"], found["scores"]
                names = [classes[label] for label in found["labels"].tolist()]
                results.append(Prediction(*tensors, names, shot.lacks(model.modalities), partial(draw, kept, found)))
    return results if isinstance(next(iter(inputs.values())), list | tuple) else results[0]
