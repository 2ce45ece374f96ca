"""Small files in each format. Frame `n` is filled with values that tell it, and its sensor, from every other."""

import json
import re

import av
import numpy as np
import pytest
from PIL import Image

from fusedet.data import open_dataset

SIZE = (40, 32)
BOX = [10, 8, 30, 24]
YOLO_BOX = "0.5 0.5 0.5 0.5"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        if path.suffix == ".npy":
            np.save(path, content)
        else:
            Image.fromarray(content).save(path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def rgb(number=0, size=SIZE):
    return np.full((size[1], size[0], 3), (20 + 10 * number, 90, 160), np.uint8)


def thermal(number=0, size=SIZE):
    return np.full((size[1], size[0]), 200 - 10 * number, np.uint8)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def voc(*objects):
    """Objects are (name, box), (name, the eight numbers of a polygon) or (name, a point)."""
    shapes = {4: ("bndbox", "xmin ymin xmax ymax"), 8: ("polygon", "x1 y1 x2 y2 x3 y3 x4 y4"), 2: ("point", "x y")}
    items = ""
    for name, numbers in objects:
        shape, tags = shapes[len(numbers)]
        values = "".join(f"<{tag}>{number}</{tag}>" for tag, number in zip(tags.split(), numbers))
        items += f"<object><name>{name}</name><{shape}>{values}</{shape}></object>"
    wrong = "<filename>other.jpg</filename><owner><name>someone</name></owner><size><width>7</width></size>"
    return f"<annotation>{wrong}{items}</annotation>"


def coco(stems, **extra):
    return {
        "categories": [{"id": 7, "name": "car"}, {"id": 3, "name": "person"}],
        "images": [{"id": 10 + n, "file_name": f"some\\where/{stem}.jpg"} for n, stem in enumerate(stems)],
        "annotations": [
            {"id": n, "image_id": 10 + n, "category_id": 7, "bbox": [10, 8, 20, 16], **extra} for n in range(len(stems))
        ],
    }


def yolo_set(root, splits=None):
    """`{visible,infrared,labels}/<split>/` with one car a frame."""
    write(root / "classes.txt", "person\ncar\n")
    for mark, (split, stems) in enumerate((splits or {"train": "abc", "val": "de"}).items()):
        for number, stem in enumerate(stems):
            colour = rgb(number % 20)
            colour[-1, -1] = mark  # no frame is a copy of another split's
            write(root / "visible" / split / f"{stem}.png", colour)
            write(root / "infrared" / split / f"{stem}.png", thermal(number % 20))
            write(root / "labels" / split / f"{stem}.txt", f"1 {YOLO_BOX}\n")
    return root


def pairs(root, stems, visible="visible/{}.png", infrared="infrared/{}.png", labels="labels/{}.txt", content=None):
    """Frames 0, 1, ... at these paths, each with one box of class 1 unless `content` is given."""
    for number, stem in enumerate(stems):
        for path, data in ((visible, rgb(number)), (infrared, thermal(number)), (labels, content or f"1 {YOLO_BOX}")):
            if path:
                write(root / path.format(stem), data)
    return root


def refused(root, message, split="train", **options):
    with pytest.raises((ValueError, OSError), match=re.escape(message)):
        open_dataset(root, split, **options)


def assert_frame(dataset, index, number, name, box=BOX):
    """Item `index` is both sensors' frame `number`, with one object."""
    image, target = dataset[index]
    assert (image[:, 3, 3] * 255).tolist() == pytest.approx([20 + 10 * number, 90, 160, 200 - 10 * number], abs=2.5)
    assert [dataset.classes[label] for label in target["labels"]] == [name]
    assert target["boxes"][0].tolist() == pytest.approx(box, abs=1e-3)


def video_frame(counts, pixel_format):
    """A grey frame with exactly these samples."""
    frame = av.VideoFrame(counts.shape[1], counts.shape[0], pixel_format)
    dtype = counts.dtype.newbyteorder(">" if frame.format.is_big_endian else "<")
    samples = counts.repeat(3, axis=1) if pixel_format.startswith("rgb") else counts
    for index, plane in enumerate(frame.planes):
        rows = np.full((plane.height, plane.line_size // dtype.itemsize), 2 ** (frame.format.components[0].bits - 1))
        if index == 0 or frame.format.is_rgb:
            rows[:, : samples.shape[1]] = samples
        plane.update(rows.astype(dtype).tobytes())
    return frame
