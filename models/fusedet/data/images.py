"""Checking and decoding image files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fusedet.data.files import IMAGE_EXTENSIONS
from fusedet.data.limits import MAX_PIXELS, check_image_size
from fusedet.data.planes import Planes
from fusedet.modalities import CHANNELS, modalities_in

_FORMATS = tuple({name for ending, name in Image.registered_extensions().items() if ending in IMAGE_EXTENSIONS})
_END_OF_JPEG = b"\xff\xd9"


class Probe(NamedTuple):
    size: tuple[int, int]
    """Width and height, the right way up."""
    truncated: bool = False
    channels: int = 4


@contextmanager
def _opened(path: str | Path, *, mend: bool = False) -> Iterator[ImageFile.ImageFile]:
    """`mend` ends a JPEG that was cut short, so that it decodes as far as it goes."""
    try:
        source = io.BytesIO(Path(path).read_bytes() + _END_OF_JPEG) if mend else path
        with Image.open(source, formats=_FORMATS) as image:
            check_image_size(path, *image.size)
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path}: the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} doesn't exist") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        if str(error).startswith(f"{path}: "):
            raise
        reason = "not an image of a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"{path}: corrupt image: {reason}") from None


def probe_image(path: str | Path, *, mend: bool = False) -> Probe:
    """Check that a file decodes, at the least cost: a JPEG at an eighth of its size, a PNG by its checksums."""
    with _opened(path, mend=mend) as image:
        size = image.size
        # A TIFF's size is upright already, and searching a PNG for EXIF would decode it.
        may_be_turned = "exif" in image.info or image.format not in ("PNG", "TIFF")
        if may_be_turned and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            size = size[::-1]
        if image.format == "PNG":
            image.verify()
            return Probe(size)
        image.draft("L", (1, 1))
        try:
            image.load()
        except OSError as error:
            if mend or image.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                raise
            return probe_image(path, mend=True)
        return Probe(size, truncated=mend)


def _deep_colour(path: str | Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which is all but constant in a thermal image."""
    import av

    with av.open(io.BytesIO(Path(path).read_bytes()), "r") as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb48le")


def read_pixels(path: str | Path, mode: str, *, mend: bool = False) -> np.ndarray:
    """(H, W, 3) for mode "RGB" or (H, W) for "L", at the file's own depth."""
    with _opened(path, mend=mend) as image:
        if mode == "L" and len(image.getbands()) > 1 and ";16" in str(image.tile) and image.format != "BMP":
            return _deep_colour(path)[..., 1]
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            deep = np.asarray(image)
            return deep if mode == "L" else np.stack([deep] * 3, axis=-1)
        image.info.pop("transparency", None)
        return np.asarray(image if image.mode == mode else image.convert(mode))


def open_stack(path: str | Path) -> np.ndarray:
    """An (H, W, 5) or (H, W, 4) uint8 `.npy` frame, mapped rather than read, so a false header costs nothing."""
    try:
        stack = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(f"{path}: not a plain .npy array (pickles are never loaded): {error}") from None
    if stack.ndim != 3 or stack.shape[2] not in (4, 5) or stack.dtype != np.uint8:
        raise ValueError(f"{path}: expected (H, W, 5) uint8, got {stack.shape} {stack.dtype}")
    check_image_size(path, stack.shape[1], stack.shape[0])
    return stack


def read_stack(path: str | Path, *, bgr: bool = False) -> Planes:
    stack = np.array(open_stack(path))
    planes = {name: stack[..., CHANNELS[name].start : CHANNELS[name].stop] for name in modalities_in(stack.shape[2])}
    return planes | {"rgb": planes["rgb"][..., ::-1].copy()} if bgr else planes
