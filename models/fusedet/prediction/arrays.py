"""A frame from what a program has at hand: paths, Pillow images or numpy arrays."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fusedet.data.alignment import aligned, check_overlap
from fusedet.data.images import probe_image, probe_stack, read_pixels, read_stack
from fusedet.data.index import MOST_STRETCH, misshape
from fusedet.data.limits import check_image_size
from fusedet.data.options import DataOptions
from fusedet.data.palettes import to_heat
from fusedet.data.planes import Planes, to_plane
from fusedet.data.thermal import range_fault
from fusedet.prediction.borders import blank_border
from fusedet.prediction.scenes import Scene


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _pixels(sensor: str, given: Any, palette: str) -> np.ndarray:
    if is_path(given):
        path = Path(given).expanduser()
        if path.is_dir():
            raise ValueError(f"{path} is a folder; give a list of its images, or run `fusedet predict` on it")
        return read_pixels(path, "RGB" if sensor == "rgb" else "L", mend=probe_image(path).truncated, palette=palette)
    if isinstance(given, Image.Image):
        picture = ImageOps.exif_transpose(given)
        return np.asarray(picture if picture.mode.startswith(("I", "F")) else picture.convert("RGB"))
    if not isinstance(given, np.ndarray):
        hint = "; a tensor goes to the model itself, as model([image])" if hasattr(given, "requires_grad") else ""
        raise TypeError(f"{sensor} must be a path, a Pillow image or a numpy array, got {type(given).__name__}{hint}")
    pixels = given[..., 0] if given.ndim == 3 and given.shape[2] == 1 else given
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise ValueError(f"{sensor} must have the shape (H, W, 3) or (H, W), got {given.shape}; several go in a list")
    if pixels.dtype.kind not in "uif":
        raise ValueError(f"{sensor} must hold numbers, got {pixels.dtype}")
    check_image_size(sensor, pixels.shape[1], pixels.shape[0])
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        return pixels.astype(np.float32)
    if pixels.dtype != np.uint8 and sensor == "rgb" and pixels.dtype != np.uint16:
        span = f"{pixels.dtype} from {pixels.min():g} to {pixels.max():g}"
        raise ValueError(f"rgb must be uint8, uint16 or floats from 0 to 1, got {span}")
    return pixels.copy()


def _plane(sensor: str, given: Any, options: DataOptions) -> np.ndarray:
    pixels, name = _pixels(sensor, given, options.palette), given if is_path(given) else sensor
    bounds = options.thermal_range if sensor == "thermal" else None
    if isinstance(given, np.ndarray) and pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        bounds = bounds if bounds and bounds[1] <= 1 else (0, 1)  # scaled already
    if sensor == "rgb":
        plane = to_plane(pixels, bounds) if bounds or pixels.ndim == 2 else pixels
        return plane if plane.shape[2] == 3 else plane.repeat(3, axis=2)
    if pixels.ndim == 3 and pixels.dtype == np.uint8:
        pixels = to_heat(Image.fromarray(pixels), options.palette, name)
    elif pixels.ndim == 3:
        if not (pixels == pixels[..., :1]).all():
            raise ValueError(f"{sensor} in false colour must be uint8, got {pixels.dtype}")
        pixels = pixels[..., 0]
    if fault := range_fault(pixels, bounds):
        raise ValueError(f"{name}: {fault}")
    return to_plane(pixels, bounds)


def registered(planes: Planes, options: DataOptions, name: object) -> Planes:
    """With thermal warped onto RGB, if there are both and a homography."""
    if options.align is None or not {"rgb", "thermal"} <= planes.keys():
        return planes
    colour, heat = (planes[sensor].shape[1::-1] for sensor in ("rgb", "thermal"))
    check_overlap(options.align, heat, colour, name)
    if border := blank_border(Scene.of_planes({"thermal": planes["thermal"]})):  # or the warp would bring it into view
        inside = planes["thermal"][border:-border, border:-border]
        planes = planes | {"thermal": np.pad(inside, [(border, border), (border, border), (0, 0)])}
    return aligned(planes, options.align, colour)


def planes_of(inputs: Mapping[str, Any], options: DataOptions) -> Planes:
    """`inputs` has the sensors that are there, in order. A `.npy` file in RGB's place holds them all."""
    if is_path(stack := inputs.get("rgb")) and str(stack).lower().endswith(".npy"):
        if len(inputs) > 1:
            raise ValueError(f"{stack} holds every sensor, so give nothing beside it")
        probe_stack(str(stack), options)
        return registered(read_stack(str(stack), bgr=options.bgr), options, stack)
    planes = registered({name: _plane(name, given, options) for name, given in inputs.items()}, options, "thermal")
    (first, size), *others = ((sensor, plane.shape[1::-1]) for sensor, plane in planes.items())
    for sensor, own in others:
        if misshape(size, own) > MOST_STRETCH and not options.stretch:
            sizes = "{} is {}x{} and {} is {}x{}".format(first, *size, sensor, *own)
            raise ValueError(f"{sizes}: one is turned or cropped. If they do show the same view, give stretch=True")
    return planes
