"""A small day-and-night scene generator, in which neither sensor alone sees every object.

At night the RGB frame is all but black. By day about half the objects are as warm as the ground, and vanish from the
thermal frame. Classes differ in shape, so whichever sensor sees an object can also name it. In the oriented
form, objects are turned by any angle.
"""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fusedet.boxes import corners_of
from fusedet.data.events import bin_events

CLASSES = ("person", "car")
_SIDES = {"person": (0.14, 0.32), "car": (0.34, 0.19)}  # width and height, as shares of the frame's width
_TURNED_SCALE = 0.85
_MARKER = "GENERATED.txt"
_WINDOW = 1 / 30

Rectangle = tuple[int, int, int, int]


def _ground(rng: np.random.Generator, size: tuple[int, int], channels: int, low: float, high: float) -> np.ndarray:
    coarse = rng.uniform(low, high, (channels, 3, 4)).astype(np.float32)
    return np.dstack([np.array(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR)) for plane in coarse])


def _place(rng: np.random.Generator, size: tuple[int, int], oriented: bool) -> list[tuple[int, Rectangle]]:
    """One to four objects that don't touch, with room to turn if they are oriented."""
    placed: list[tuple[int, Rectangle]] = []
    taken: list[Rectangle] = []
    for _ in range(rng.integers(3, 7) * (3 if oriented else 1)):
        label = int(rng.integers(len(CLASSES)))
        scale = size[0] * rng.uniform(0.8, 1.2) * (_TURNED_SCALE if oriented else 1)
        own = [round(share * scale) for share in _SIDES[CLASSES[label]]]
        width, height = [math.ceil(math.hypot(*own))] * 2 if oriented else own
        x, y = int(rng.integers(1, size[0] - width)), int(rng.integers(1, size[1] - height))
        if all(x > b[2] + 1 or x + width < b[0] - 1 or y > b[3] + 1 or y + height < b[1] - 1 for b in taken):
            taken.append((x, y, x + width, y + height))
            left, top = x + (width - own[0]) // 2, y + (height - own[1]) // 2
            placed.append((label, (left, top, left + own[0], top + own[1])))
    return placed[:4]


def _silhouette(name: str, box: Rectangle, size: tuple[int, int]) -> np.ndarray:
    mask = Image.new("1", size)
    draw = ImageDraw.Draw(mask)
    x1, y1, x2, y2 = box[0], box[1], box[2] - 1, box[3] - 1
    width, height = x2 - x1, y2 - y1
    if name == "person":
        draw.ellipse((x1 + width * 0.2, y1, x2 - width * 0.2, y1 + height * 0.3), fill=1)
        draw.rounded_rectangle((x1, y1 + height * 0.27, x2, y2), radius=width // 4, fill=1)
    else:
        draw.rounded_rectangle((x1 + width * 0.2, y1, x2 - width * 0.2, y1 + height * 0.5), radius=height // 5, fill=1)
        draw.rounded_rectangle((x1, y1 + height * 0.35, x2, y2), radius=height // 5, fill=1)
    return np.array(mask)


def _turned(mask: np.ndarray, box: Rectangle, degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """A silhouette turned clockwise about its box's centre, and the box's corners."""
    corners = corners_of(np.array(box, float))
    centre, cos, sin = corners.mean(axis=0), math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    picture = Image.fromarray(mask).rotate(-degrees, center=tuple(centre))
    return np.array(picture), (corners - centre) @ [[cos, sin], [-sin, cos]] + centre


def _event_frame(rng: np.random.Generator, moving: list[np.ndarray], size: tuple[int, int]) -> np.ndarray:
    """Edges that move fire events, ON in front and OFF behind, over a little noise."""
    width, height = size
    rows = [np.stack([rng.integers(0, n, width) for n in (width, height, 1, 2)], axis=1)]
    for mask in moving:
        change = mask.astype(int) - np.roll(mask, rng.choice([-1, 1]), axis=1)
        ys, xs = np.nonzero(change)
        rows += [np.stack([xs, ys, np.zeros_like(xs), change[ys, xs]], axis=1)] * 3
    events = np.concatenate(rows).astype(np.float64)
    events[:, 2] = rng.uniform(0, 0.99 * _WINDOW, len(events))
    return bin_events(events, height, width, window=_WINDOW, start=0, frames=1)[0]


def _scene(rng: np.random.Generator, size: tuple[int, int], night: bool, oriented: bool) -> tuple[np.ndarray, str]:
    """An (H, W, 5) uint8 frame and its YOLO labels."""
    rgb = _ground(rng, size, 1, 90, 140) + _ground(rng, size, 3, -15, 15)
    thermal = _ground(rng, size, 1, 30, 70) if night else _ground(rng, size, 1, 70, 110)
    if night:
        rgb *= 0.1
    lines, moving = [], []
    for label, (x1, y1, x2, y2) in _place(rng, size, oriented):
        mask = _silhouette(CLASSES[label], (x1, y1, x2, y2), size)
        if oriented:
            mask, points = _turned(mask, (x1, y1, x2, y2), rng.uniform(0, 360))
        else:
            points = np.array([[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]])
        if not night:
            rgb[mask] = rng.permutation([rng.uniform(215, 255), rng.uniform(0, 40), rng.uniform(0, 255)])
        if night or rng.random() < 0.5:
            thermal[mask] = rng.uniform(190, 245)
        if rng.random() < 0.7:
            moving.append(mask)
        lines.append(f"{label} {' '.join(f'{share:.6f}' for share in (points / size).flat)}\n")
    pixels = np.concatenate([rgb, thermal], axis=-1) + rng.normal(0, 4, (size[1], size[0], 4))
    return np.dstack([pixels.clip(0, 255).astype(np.uint8), _event_frame(rng, moving, size)]), "".join(lines)


def generate(
    folder: str | Path,
    train: int = 256,
    val: int = 64,
    *,
    size: int = 96,
    event: bool = False,
    oriented: bool = False,
    seed: int = 0,
) -> Path:
    """Write `train` and `val` frames, `size` wide and 2/3 as high, into a new folder or over an earlier generated set.

    Frames called `frame_*` are by day and `nframe_*` by night. They are PNG pairs, or with `event` five-channel `.npy`.
    """
    root = Path(folder)
    if size < 32:
        raise ValueError(f"size must be 32 or more, got {size}")
    if (root / _MARKER).is_file():
        for earlier in [file for pattern in ("*/*/frame_*", "*/*/nframe_*") for file in root.glob(pattern)]:
            earlier.unlink()
    elif root.exists() and any(root.iterdir()):
        raise FileExistsError(f"{root} is not empty; generate into a new folder")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER).write_text("Synthetic frames from fusedet.data.synthetic, replaced when it runs here again.\n")
    (root / "classes.txt").write_text("\n".join(CLASSES) + "\n")
    for stream, (split, count) in enumerate((("train", train), ("val", val))):
        rng = np.random.default_rng([seed, stream])
        for name in ("labels", "images") if event else ("labels", "visible", "infrared"):
            (root / name / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            night = index % 2 == 1
            stem = f"{'n' if night else ''}frame_{stream * train + index:05d}"
            pixels, labels = _scene(rng, (size, size * 2 // 3), night, oriented)
            (root / "labels" / split / f"{stem}.txt").write_text(labels)
            if event:
                np.save(root / "images" / split / f"{stem}.npy", pixels)
            else:
                Image.fromarray(pixels[..., :3]).save(root / "visible" / split / f"{stem}.png", compress_level=1)
                Image.fromarray(pixels[..., 3]).save(root / "infrared" / split / f"{stem}.png", compress_level=1)
    return root
