"""Turning false-colour thermal pictures back into levels of heat."""

from functools import cache

import numpy as np
from PIL import Image

# From cold to hot, evenly spaced. None stands for Matplotlib's map of that name, which OpenCV's follows.
_PALETTES = {
    "iron": "000000 000060 300092 6a009c 9e009a bf0695 d01e79 df3a3e e95209 ef6a01 f48600 faa200 fec000 fed90d "
    "ffec5a fff7ba ffffff",
    "rainbow": "0000ff 00ffff 00ff00 ffff00 ff0000",
    **dict.fromkeys(["jet", "turbo", "hot", "inferno", "magma", "plasma", "viridis"]),
}
CHOICES = ("auto", "none", *_PALETTES, *(f"{name}_r" for name in _PALETTES))

GREY_CHROMA = 24  # compression and tints leave a grey picture's channels this far apart at most
_COLOURED_SHARE = 0.001
_STEP = 4  # pictures are judged by every fourth row and column
_SAMPLES = 64
_BAND = 16_000  # pixels at a time, so that the temporaries stay in the cache
# Distances in RGB: what compression moves most pixels by at most, what it moves no patch by, and a tie.
_NEAR, _FAR, _TIE = 40, 100, 1.5


@cache
def colours_of(palette: str) -> np.ndarray:
    """(256, 3), coldest first."""
    if palette.endswith("_r"):
        return colours_of(palette.removesuffix("_r"))[::-1].copy()
    if stops := _PALETTES[palette]:
        points = np.frombuffer(bytes.fromhex(stops), np.uint8).reshape(-1, 3)
        places = np.linspace(0, len(points) - 1, 256)
        colours = np.stack([np.interp(places, range(len(points)), channel) for channel in points.T], axis=1)
    else:
        from matplotlib import colormaps

        colours = colormaps[palette](np.arange(256))[:, :3] * 255
    return colours.round().astype(np.float32)


def chroma(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = np.ascontiguousarray(np.moveaxis(pixels, -1, 0))
    return np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)


def _thumbnail(picture: Image.Image) -> Image.Image:
    return picture.resize((-(-picture.width // _STEP), -(-picture.height // _STEP)), Image.Resampling.NEAREST)


def is_coloured(picture: Image.Image) -> bool:
    strong = chroma(np.asarray(_thumbnail(picture))) > GREY_CHROMA
    return bool(np.count_nonzero(strong) > _COLOURED_SHARE * strong.size)


def _nearest(colours: np.ndarray, palette: str) -> np.ndarray:
    table = colours_of(palette)
    return (colours.astype(np.float32) @ table.T - (table**2).sum(1) / 2).argmax(1)


def _distance(colours: np.ndarray, levels: np.ndarray, palette: str) -> np.ndarray:
    offsets = colours_of(palette).take(levels, axis=0) - colours
    return np.sqrt(np.einsum("...c,...c", offsets, offsets))


@cache
def _known_levels(palette: str) -> np.ndarray:
    """For every 24-bit colour its level plus one, or 0 until a picture has had that colour."""
    return np.zeros(2**24, np.uint16)


def _levels(picture: Image.Image, palette: str) -> np.ndarray:
    known, levels = _known_levels(palette), np.empty((picture.height, picture.width), np.uint8)
    rows = max(1, _BAND // picture.width)
    for top in range(0, picture.height, rows):
        band = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        codes = np.frombuffer(band.tobytes("raw", "RGBX"), "<u4") & np.uint32(0xFFFFFF)
        if not (found := known.take(codes)).all():
            new = np.unique(codes[found == 0])
            known[new] = _nearest(new.view(np.uint8).reshape(-1, 4)[:, :3], palette) + 1
            found = known.take(codes)
        levels[top : top + rows] = (found - 1).reshape(-1, picture.width)
    return levels


def _spread(colours: np.ndarray) -> np.ndarray:
    return colours[np.linspace(0, len(colours) - 1, _SAMPLES).astype(int)]


def _recognise(picture: Image.Image, candidates: list[str]) -> str | None:
    """The palette that the picture fits best, unless one that fits as well has heat the other way round."""
    small = _thumbnail(picture)
    pixels = np.asarray(small)
    colours = pixels.reshape(-1, 3)
    samples = np.concatenate([_spread(colours), _spread(colours[chroma(colours) > GREY_CHROMA])])
    levels = {name: _nearest(samples, name) for name in candidates}
    distances = {name: _distance(samples, levels[name], name) for name in candidates}
    misfits = {name: np.minimum(distance, _NEAR).mean() for name, distance in distances.items()}
    best = min(misfits, key=misfits.__getitem__)
    if np.mean(distances[best] > _NEAR) > 0.2:
        return None
    if len(candidates) == 1:
        return best
    rivals = [name for name in candidates if misfits[name] < misfits[best] + _TIE]
    if any((levels[name] - levels[name].mean()) @ levels[best] < -1 for name in rivals):
        return None
    if {"jet", "rainbow"} <= set(rivals):  # jet holds the rainbow, and cameras fill their palette
        best = max(rivals, key=lambda name: levels[name].std())
    # A patch of a foreign colour may be the hot end of a palette that only begins like this one.
    far = _distance(pixels, _levels(small, best), best) > _FAR
    return None if (far[1:, 1:] & far[1:, :-1] & far[:-1, 1:] & far[:-1, :-1]).any() else best


def to_heat(picture: Image.Image, palette: str, source: object) -> np.ndarray:
    """(H, W) uint8 from an RGB picture: its brightness if it is grey, else each pixel's place in its palette."""
    if palette == "none" or not is_coloured(picture):
        return np.asarray(picture.convert("L"))
    if found := _recognise(picture, list(_PALETTES) if palette == "auto" else [palette]):
        return _levels(picture, found)
    unlike = "its palette can't be told" if palette == "auto" else f"its palette is not {palette}"
    raise ValueError(
        f"{source}: this thermal picture is in false colour, where brightness is not heat, and {unlike}. Unless RGB "
        f"and thermal are swapped, give --palette with one of {', '.join(_PALETTES)}, or --palette none to take its "
        "brightness as it is"
    )
