import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from fusedet.data import open_dataset
from fusedet.data.thermal import to_unit_range
from tests.data.builders import noise, write, yolo_set

COLOUR, HEAT = noise(32, 40, 3), noise(32, 40, seed=1)
CLEAN = torch.from_numpy(np.dstack([COLOUR, HEAT])).permute(2, 0, 1) / 255
NARROW = HEAT.astype(np.uint16) * 3 + 7400


def read(root, sensor=None, name=None, save=None, **options):
    """The image of a pair in which one sensor's file is saved another way."""
    yolo_set(root, {"train": "a"})
    write(root / "visible/train/a.png", COLOUR)
    write(root / "infrared/train/a.png", HEAT)
    (root / sensor / "train/a.png").unlink()
    if callable(save):
        save(root / sensor / "train" / name)
    else:
        write(root / sensor / "train" / name, save)
    return open_dataset(root, "train", **options)[0][0]


def save_16_bit_colour(path):
    codec = av.CodecContext.create(path.suffix[1:], "w")
    codec.width, codec.height, codec.pix_fmt = 40, 32, "rgb48be" if path.suffix == ".png" else "rgb48le"
    frame = av.VideoFrame.from_ndarray(np.dstack([NARROW] * 3), format="rgb48le")
    path.write_bytes(b"".join(map(bytes, codec.encode(frame) + codec.encode())))


def save_on_its_side(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif, lossless=True)


@pytest.mark.parametrize(
    ("sensor", "name", "save"),
    [
        ("visible", "a.PNG", np.dstack([COLOUR, noise(32, 40, seed=2)])),
        ("visible", "a.Bmp", COLOUR),
        ("visible", "a.TIF", COLOUR),
        ("visible", "a.webp", save_on_its_side),
        ("visible", "a.png", save_on_its_side),
        ("visible", "a.tiff", save_on_its_side),
        ("infrared", "a.png", np.dstack([HEAT] * 3)),
        ("infrared", "a.png", lambda path: Image.fromarray(HEAT).convert("P").save(path)),
        ("infrared", "a.gif", HEAT),
        ("infrared", "a.jp2", NARROW),
        ("infrared", "a.png", NARROW),
        ("infrared", "a.tiff", NARROW),
        ("infrared", "a.tiff", NARROW.astype(">u2")),
        ("infrared", "a.pgm", NARROW),
        ("infrared", "a.tiff", NARROW.astype(np.float32) / 100 - 80),
        ("infrared", "a.png", save_16_bit_colour),
        ("infrared", "a.tiff", save_16_bit_colour),
    ],
)
def test_each_form_gives_the_clean_image(tmp_path, sensor, name, save):
    torch.testing.assert_close(read(tmp_path, sensor, name, save), CLEAN)
    assert open_dataset(tmp_path, "train")[0][1]["boxes"].tolist() == [[10, 8, 30, 24]]


def test_thermal_is_resized_to_the_rgb_image(tmp_path):
    ramp = np.tile(np.arange(20, dtype=np.uint8) * 12, (8, 1))
    image = read(tmp_path, "infrared", "a.png", ramp, stretch=True)
    torch.testing.assert_close(image[3, 7, 1:-1] * 255, (torch.arange(1, 39) / 2 - 0.25) * 12)


def test_thermal_range_is_the_same_for_every_frame(tmp_path):
    image = read(tmp_path, "infrared", "a.png", NARROW, thermal_range=(7400, 7400 + 6 * 255))
    torch.testing.assert_close(image[3], CLEAN[3] / 2)


def test_dead_and_stuck_pixels_do_not_flatten_a_frame():
    frame = NARROW.copy()
    frame[3, 3], frame[20, 20] = 0, 65535
    assert np.count_nonzero(abs(to_unit_range(frame) - HEAT / 255) > 1e-6) == 2


def test_a_small_hot_object_keeps_its_contrast():
    frame = np.random.default_rng(0).integers(8000, 8020, (512, 640)).astype(np.uint16)
    frame[100:104, 100:103] = 8600
    scaled = to_unit_range(frame)
    assert scaled[101, 101] == 1
    assert np.median(scaled) < 0.03


def test_a_widened_8_bit_picture_is_not_stretched():
    np.testing.assert_allclose(to_unit_range((HEAT // 2).astype(np.uint16) * 257), HEAT // 2 / 255, atol=1e-6)


def test_flat_and_nan_frames_stay_finite():
    assert not to_unit_range(np.full((4, 4), 8000, np.uint16)).any()
    assert to_unit_range(np.array([[np.nan, 1], [2, 3]], np.float32)).tolist() == [[0, 0], [0.5, 1]]
