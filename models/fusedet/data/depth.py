"""The counts of files with more than 8 bits a sample, where Pillow would cut or rescale them."""

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageFile

_HEADER_BYTES = 2**16


class Counts(NamedTuple):
    pixels: np.ndarray
    """(H, W) or (H, W, 3), as stored: not yet turned upright."""
    white: int


def frame_counts(frame: Any) -> np.ndarray:
    """The luma or green samples of a deep PyAV frame. A conversion to 16-bit grey would rescale them."""
    form = frame.format
    if form.components[0].bits > 16:
        return frame.to_ndarray(format="grayf32le")
    if not form.is_planar and len(form.components) > 1:
        return frame.to_ndarray(format="rgb48le")[..., 1] >> (16 - form.components[0].bits)
    plane = frame.planes[0]
    rows = np.frombuffer(plane, ">u2" if form.is_big_endian else "<u2").reshape(frame.height, -1)
    return rows[:, : frame.width].astype(np.uint16)


def _decoded(path: Path, bits: int) -> Counts:
    import av

    try:
        with av.open(io.BytesIO(path.read_bytes()), "r") as container:
            frame = next(container.decode(video=0))
    except (av.FFmpegError, StopIteration) as error:
        raise ValueError(f"its {bits}-bit samples can't be decoded ({error})") from None
    colours = np.asarray(frame.to_ndarray(format="rgb48le"), np.uint16) >> (16 - bits)
    if not frame.format.is_rgb and frame.format.components[0].bits == bits and np.ptp(colours, axis=2).max() < 16:
        return Counts(frame_counts(frame), 2**bits - 1)
    return Counts(colours, 2**bits - 1)


def _netpbm(image: ImageFile.ImageFile, path: Path, white: int) -> Counts:
    decoder, _, offset, _ = image.tile[0]
    body = path.read_bytes()[offset:]
    shape = (image.height, image.width, 3)[: 2 + (image.mode == "RGB")]
    count = int(np.prod(shape))
    if decoder == "ppm_plain":
        samples = np.array(re.sub(rb"#.*", b"", body).split()[:count]).astype(np.int64)
    else:
        samples = np.frombuffer(body, ">u2", count)
    if samples.min() < 0 or samples.max() > white:
        raise ValueError(f"a sample lies outside 0 to {white}")
    return Counts(samples.astype(np.uint16).reshape(shape), white)


def _byte_after(path: Path, marker: bytes, distance: int) -> int:
    with path.open("rb") as file:
        _, _, rest = file.read(_HEADER_BYTES).partition(marker)
    return rest[distance] if len(rest) > distance else 0


def read_counts(image: ImageFile.ImageFile, path: Path) -> Counts | None:
    """None where Pillow's own pixels are the file's. `image` is open and not yet loaded."""
    several = len(image.getbands()) > 1
    if image.format == "PPM":
        decoder, _, _, arguments = image.tile[0]
        white = arguments[-1] if decoder != "raw" and isinstance(arguments, tuple) else 0
        return _netpbm(image, path, white) if isinstance(white, int) and white > 255 else None
    if image.format == "JPEG2000":
        signed, bits = divmod(_byte_after(path, b"\xff\x4f\xff\x51", 38) + 1, 128)  # the first component in SIZ
        if not 8 < bits <= 16:
            return None
        if several or image.mode == "L":
            return _decoded(path, bits)
        pixels = np.asarray(image) >> (16 - bits)
        return Counts(pixels.astype(np.int32) - 2 ** (bits - 1) if signed else pixels, 2**bits - 1)
    if image.format == "AVIF":
        flags = _byte_after(path, b"av1C", 2)
        return _decoded(path, 12 if flags & 0x20 else 10) if flags & 0x40 else None
    return _decoded(path, 16) if image.format in ("PNG", "TIFF") and several and ";16" in str(image.tile) else None
