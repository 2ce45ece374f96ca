"""Registering thermal to RGB by a homography.

It is given as OpenCV finds it: between the two files' own pixels, whose centres are at whole numbers.
"""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fusedet.data.files import read_bytes, read_text
from fusedet.data.labels import numbers
from fusedet.data.limits import MAX_YAML_BYTES

Homography = tuple[tuple[float, ...], ...]
_LEAST_COVER = 0.02  # of the RGB frame; a narrow thermal lens beside a wide one covers a tenth
_EXPECTED = "a homography is three rows of three numbers"


def _read(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such homography file")
    if path.suffix.lower() == ".npy":
        try:
            return np.lib.format.read_array(io.BytesIO(read_bytes(path, MAX_YAML_BYTES)))
        except ValueError as error:
            raise ValueError(f"{path}: not an array of numbers ({error})") from None
    text = re.sub(r"#.*", "", read_text(path, MAX_YAML_BYTES))
    if bracketed := re.search(r"\[.*\]", text, re.DOTALL):  # JSON, YAML or a printed array, perhaps under a key
        text = bracketed[0]
    return numbers([field for field in re.findall(r'[^\s,;\[\]"]+', text) if field != "-"], f"{path}: {_EXPECTED}")


def homography_of(given: Any) -> Homography | None:
    """From a matrix, or a file of one as text or `.npy`. None and "none" give none."""
    if given is None or (isinstance(given, str) and given == "none"):
        return None
    is_file = isinstance(given, str | Path)
    origin, values = (given, _read(Path(given).expanduser())) if is_file else ("align", given)
    try:
        matrix = np.asarray(values, float)
    except (TypeError, ValueError):
        raise ValueError(f"{origin}: {_EXPECTED}") from None
    if matrix.size != 9:
        raise ValueError(f"{origin}: {_EXPECTED}, got {matrix.size} numbers")
    matrix = matrix.reshape(3, 3)
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < 3:
        raise ValueError(f"{origin}: this matrix has no inverse, so it is no homography")
    return tuple(map(tuple, matrix.tolist()))


def _shift(pixels: float) -> np.ndarray:
    return np.array([[1, 0, pixels], [0, 1, pixels], [0, 0, 1]])


def inside_borders(homography: Any, rgb_border: int, thermal_border: int) -> np.ndarray:
    """The same map between the images with their borders cropped."""
    return _shift(-rgb_border) @ homography @ _shift(thermal_border)


def on_edges(homography: Any) -> np.ndarray:
    """The same map where whole numbers are the pixels' edges, as they are for boxes."""
    return _shift(0.5) @ homography @ _shift(-0.5)


def projected(points: np.ndarray, homography: np.ndarray) -> np.ndarray:
    mapped = points @ homography[:, :2].T + homography[:, 2]
    return mapped[..., :2] / mapped[..., 2:]


def check_overlap(homography: Any, thermal: Sequence[int], rgb: Sequence[int], name: object) -> None:
    """Refuse a homography that is not for frames of these widths and heights."""
    matrix, corners = on_edges(homography), np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * thermal
    depths = corners @ matrix[2, :2] + matrix[2, 2]
    folds = depths.min() <= 0 <= depths.max()
    if folds or np.ptp(projected(corners, matrix).clip(0, rgb), axis=0).prod() < _LEAST_COVER * rgb[0] * rgb[1]:
        raise ValueError(
            "{}: the homography doesn't put this {}x{} frame on the {}x{} RGB one; it must map thermal to RGB pixels, "
            "row by row".format(name, *thermal, *rgb)
        )


def aligned(planes: dict[str, np.ndarray], homography: Any, size: Sequence[int]) -> dict[str, np.ndarray]:
    """The planes with thermal warped onto the RGB frame of this width and height. What it doesn't see is black."""
    if "thermal" not in planes:
        return planes
    plane, backwards = planes["thermal"][..., 0], np.linalg.inv(on_edges(homography))
    coefficients = (backwards / backwards[2, 2]).ravel()[:8].tolist()
    source = Image.fromarray(plane.astype(np.float32))  # Pillow truncates whole numbers
    warped = source.transform((size[0], size[1]), Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR)
    return planes | {"thermal": np.asarray(warped).round().astype(plane.dtype)[..., None]}
