import colorsys

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

from fusedet.data import open_dataset
from fusedet.data.images import read_pixels
from fusedet.data.palettes import CHOICES, colours_of
from tests.data.builders import noise, write, yolo_set

SCENE = np.array(Image.fromarray(noise(6, 8)).resize((160, 128), Image.Resampling.BICUBIC))
SCENE[40:52, 60:68] = 255


def painted(name, levels=SCENE):
    if name == "rainbow":
        table = np.array([colorsys.hsv_to_rgb(hue, 1, 1) for hue in np.linspace(2 / 3, 0, 256)]) * 255
    else:
        table = colours_of(name) if name == "iron" else colormaps[name](np.arange(256))[:, :3] * 255
    return table.round().astype(np.uint8)[levels]


@pytest.mark.parametrize("name", [name for name in CHOICES[2:] if not name.endswith("_r")])
def test_each_palette_is_undone(tmp_path, name):
    exact = read_pixels(write(tmp_path / "a.png", painted(name)), "L")
    np.testing.assert_array_equal(painted(name, exact), painted(name))  # some levels of jet share a colour
    compressed = read_pixels(write(tmp_path / "a.jpg", painted(name)), "L")
    assert np.abs(compressed.astype(int) - SCENE).mean() < 3


def test_an_indexed_picture_is_undone(tmp_path):
    picture = Image.fromarray(SCENE)
    picture.putpalette(painted("turbo", np.arange(256)).tobytes())
    picture.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.png", "L"), SCENE)


def with_patch(pixels, colour):
    pixels[40:52, 60:68] = colour
    return pixels


UNKNOWN = {
    "another palette": painted("cool"),
    "a photograph": noise(128, 160, 3),
    "grey with its hottest in red": with_patch(np.dstack([SCENE] * 3), (255, 0, 0)),
    "jet that goes on to white": with_patch(painted("jet"), 255),
    "red to yellow, which jet and hot order differently": painted("hot", 96 + SCENE // 3),
}


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("kind", UNKNOWN)
def test_other_colours_are_refused_when_the_set_opens_unless_taken_as_they_are(tmp_path, kind, suffix):
    (yolo_set(tmp_path, {"train": "a"}) / "infrared/train/a.png").unlink()
    write(tmp_path / "visible/train/a.png", noise(128, 160, 3))
    path = write(tmp_path / f"infrared/train/a{suffix}", UNKNOWN[kind])
    with pytest.raises(ValueError, match=f"a{suffix}.*false colour.*--palette none"):
        open_dataset(tmp_path, "train")
    heat = open_dataset(tmp_path, "train", palette="none")[0][0][3]
    np.testing.assert_allclose(heat, np.asarray(Image.open(path).convert("L")) / 255, atol=1e-6)


def test_a_named_palette_settles_a_doubt_but_must_fit(tmp_path):
    path = write(tmp_path / "a.png", painted("hot", 96 + SCENE // 3))
    np.testing.assert_array_equal(read_pixels(path, "L", palette="hot"), 96 + SCENE // 3)
    with pytest.raises(ValueError, match="a.png.*not viridis"):
        read_pixels(path, "L", palette="viridis")


@pytest.mark.parametrize("palette", ["auto", "jet"])
def test_a_slight_tint_is_still_grey(tmp_path, palette):
    path = write(tmp_path / "a.png", np.dstack([SCENE // 2, SCENE // 2, SCENE // 2 + 9]))
    np.testing.assert_array_equal(read_pixels(path, "L", palette=palette), SCENE // 2 + 1)
