"""Checking and decoding image files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fusedet.data.depth import read_counts
from fusedet.data.files import IMAGE_EXTENSIONS
from fusedet.data.limits import MAX_PIXELS, check_image_size
from fusedet.data.options import DataOptions
from fusedet.data.palettes import GREY_CHROMA, chroma, is_coloured, to_heat
from fusedet.data.planes import Planes, to_plane
from fusedet.data.thermal import range_fault
from fusedet.modalities import CHANNELS, modalities_in

_FORMATS = tuple({name for ending, name in Image.registered_extensions().items() if ending in IMAGE_EXTENSIONS})
_END_OF_JPEG = b"\xff\xd9"
_PHOTOMETRIC = ExifTags.Base.PhotometricInterpretation
_GREY_MODES = ("1", "L", "I", "F")  # how their names start


class Probe(NamedTuple):
    size: tuple[int, int]
    """Width and height, the right way up."""
    truncated: bool = False
    channels: int = 4
    plain_grey: bool = False
    """Known to have no false colour."""


@contextmanager
def _opened(path: str | Path, *, mend: bool = False) -> Iterator[ImageFile.ImageFile]:
    """`mend` ends a JPEG that was cut short, so that it decodes as far as it goes."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF with its turned size, which garbles it.
        with Path(path).open("rb") as file:
            source = io.BytesIO(file.read() + _END_OF_JPEG) if mend else file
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


def probe_image(path: str | Path, *, mend: bool = False, thermal: bool = False) -> Probe:
    """Check that a file decodes, at the least cost: a JPEG at an eighth of its size, a PNG by its checksums."""
    with _opened(path, mend=mend) as image:
        size, grey = image.size, image.mode.startswith(_GREY_MODES)
        # A TIFF's size is upright already, and searching a PNG for EXIF would decode it.
        may_be_turned = "exif" in image.info or image.format not in ("PNG", "TIFF")
        if may_be_turned and _orientation(image) in (5, 6, 7, 8):
            size = size[::-1]
        if image.format == "PNG":
            image.verify()
            return Probe(size, plain_grey=grey)
        if image.format == "PPM" and read_counts(image, Path(path)):  # Pillow takes seconds over these
            return Probe(size, plain_grey=grey)
        image.draft("RGB" if thermal else "L", (1, 1))
        try:
            image.load()
        except OSError as error:
            if mend or image.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                raise
            return probe_image(path, mend=True, thermal=thermal)
        if thermal and image.mode == "RGB":  # a strict test, since shrinking dilutes a small patch of colour
            grey = chroma(np.asarray(image)).max() <= GREY_CHROMA // 8
        return Probe(size, truncated=mend, plain_grey=grey)


def probe_thermal(path: str | Path, options: DataOptions) -> Probe:
    """Also check that the palette and the thermal range fit, which may take decoding the file."""
    probe = probe_image(path, thermal=True)
    if options.thermal_range is not None or not (probe.plain_grey or options.palette == "none"):
        _check_range(path, read_pixels(path, "L", mend=probe.truncated, palette=options.palette), options)
    return probe


def _check_range(path: str | Path, pixels: np.ndarray, options: DataOptions) -> None:
    if fault := range_fault(pixels, options.thermal_range):
        raise ValueError(f"{path}: {fault}")


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def reoriented(pixels: np.ndarray, transpose: bool, mirror: bool, flip: bool) -> np.ndarray:
    """Rows and columns swapped, then left and right, then top and bottom."""
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return np.ascontiguousarray(pixels[:: -1 if flip else 1, :: -1 if mirror else 1])


def _deep_pixels(image: ImageFile.ImageFile, path: Path, mode: str, palette: str) -> np.ndarray | None:
    turn = _orientation(image) if image.format != "PNG" or "exif" in image.info else 1
    if (counts := read_counts(image, path)) is None:
        return None
    pixels = reoriented(counts.pixels, turn in (5, 6, 7, 8), turn in (2, 3, 6, 7), turn in (3, 4, 7, 8))
    if pixels.ndim == 2:
        return pixels
    if mode == "RGB":
        return (pixels * np.float32(65535 / counts.white)).round().astype(np.uint16)
    picture = Image.fromarray((pixels * np.float32(255 / counts.white)).round().astype(np.uint8))
    return to_heat(picture, palette, path) if palette != "none" and is_coloured(picture) else pixels[..., 1].copy()


def read_pixels(path: str | Path, mode: str, *, mend: bool = False, palette: str = "auto") -> np.ndarray:
    """Upright, at the file's own depth: (H, W) of heat for mode "L", and (H, W, 3) for "RGB" unless deep and grey."""
    with _opened(path, mend=mend) as image:
        if (deep := _deep_pixels(image, Path(path), mode, palette)) is not None:
            return deep
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            # Pillow turns an 8-bit TIFF whose zero is white, but not a deeper one.
            turned = image.mode.startswith("I;16") and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
            return ~np.asarray(image) if turned else np.asarray(image)
        image.info.pop("transparency", None)
        wanted = mode if image.mode.startswith(_GREY_MODES) else "RGB"
        picture = image if image.mode == wanted else image.convert(wanted)
        return np.asarray(picture) if wanted == mode else to_heat(picture, palette, path)


def _crop(pixels: np.ndarray, border: int) -> np.ndarray:
    return pixels[border:-border, border:-border] if border else pixels


def read_colour(path: str | Path, *, mend: bool = False, border: int = 0) -> np.ndarray:
    """An RGB file's plane. A deep grey camera's frames are stretched as thermal ones are."""
    pixels = _crop(read_pixels(path, "RGB", mend=mend), border)
    return pixels if pixels.ndim == 3 else to_plane(pixels).repeat(3, axis=2)


def read_thermal(path: str | Path, options: DataOptions, *, mend: bool = False, border: int = 0) -> np.ndarray:
    """A thermal file's plane. `probe_thermal` has checked that the options fit it."""
    return to_plane(_crop(read_pixels(path, "L", mend=mend, palette=options.palette), border), options.thermal_range)


def probe_stack(path: str | Path, options: DataOptions) -> Probe:
    stack = open_stack(path)
    _check_range(path, stack, options)
    return Probe((stack.shape[1], stack.shape[0]), channels=stack.shape[2])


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
