import io

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, PngImagePlugin

from fusedet.data import open_dataset
from fusedet.data.images import probe_stack, read_pixels
from fusedet.data.options import DataOptions
from fusedet.data.thermal import to_unit_range
from tests.data.builders import noise, video_frame, write, yolo_set

COLOUR, HEAT = noise(32, 40, 3), noise(32, 40, seed=1)
CLEAN = torch.from_numpy(np.dstack([COLOUR, HEAT])).permute(2, 0, 1) / 255
NARROW = HEAT.astype(np.uint16) * 3 + 7400
COUNTS = NARROW - 4400  # fits 12 bits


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


def save_16_bit_colour(path, counts=NARROW):
    codec = av.CodecContext.create(path.suffix[1:], "w")
    (codec.height, codec.width), codec.pix_fmt = counts.shape, "rgb48be" if path.suffix == ".png" else "rgb48le"
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.dstack([counts] * 3)), format="rgb48le")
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


def test_a_frame_with_no_finite_pixel_is_black():
    assert not to_unit_range(np.full((4, 4), np.nan, np.float32)).any()


@pytest.mark.parametrize(
    ("dtype", "offset", "fill"),
    [
        (np.uint16, 0, 0),
        (np.uint16, -6900, 0),
        (np.uint16, 0, 65535),
        (np.uint16, 0, 1000),
        (np.int32, 0, -32768),
        (np.float32, 0, -9999),
        (np.float32, 0, np.finfo(np.float32).min),
        (np.float32, 0, 9.97e36),
        (np.float32, 0, np.nan),
        (np.float32, 0, -np.inf),
    ],
)
@pytest.mark.parametrize("border", [((0, 0), (0, 2)), 1, 6])
def test_no_data_takes_no_part_in_the_stretch(dtype, offset, fill, border):
    frame = np.pad((NARROW.astype(int) + offset).astype(dtype), border, constant_values=fill)
    scene = np.pad(np.ones_like(HEAT, bool), border)
    np.testing.assert_allclose(to_unit_range(frame)[scene], HEAT.ravel() / 255, atol=1e-6)


def test_two_fills_and_a_hole_take_no_part_in_the_stretch():
    frame = np.pad(NARROW, 30)
    frame[:, :9], frame[40:45, 40:45] = 65535, 0
    scene = (frame > 0) & (frame < 65535)
    np.testing.assert_allclose(to_unit_range(frame)[scene], (frame[scene] - 7400) / 765, atol=1e-6)


def test_a_rim_that_a_warp_blended_with_the_fill_takes_no_part_in_the_stretch():
    frame = np.pad(np.pad(NARROW, 2, "linear_ramp", end_values=3000), 5)
    np.testing.assert_allclose(to_unit_range(frame)[7:-7, 7:-7], HEAT / 255, atol=1e-6)


def test_a_flat_background_is_not_taken_for_no_data():
    frame = np.full((32, 40), 8000, np.uint16)
    frame[10:20, 10:20], frame[10:20, 22:32] = 8750, 9000
    assert np.unique(to_unit_range(frame)).tolist() == [0, 0.75, 1]


def netpbm(white, channels=1, plain=False):
    def save(path):
        pixels = np.dstack([COUNTS] * channels)
        body = " ".join(map(str, pixels.ravel())).encode() if plain else pixels.astype(">u2").tobytes()
        path.write_bytes(f"P{2 + channels // 3 + 3 * (not plain)}\n# camera\n40 32\n{white}\n".encode() + body)

    return save


def encoded(codec, pixel_format, container="image2", **options):
    def save(path):
        with av.open(str(path), "w", container) as file:
            stream = file.add_stream(codec, options=options)
            encoder = stream.codec_context
            encoder.width, encoder.height, encoder.pix_fmt = 40, 32, pixel_format
            file.mux(stream.encode(video_frame(COUNTS, pixel_format)) + stream.encode())

    return save


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pgm", netpbm(4095)),
        ("a.pgm", netpbm(16383)),
        ("a.pgm", netpbm(65535)),
        ("a.pgm", netpbm(4095, plain=True)),
        ("a.ppm", netpbm(4095, 3)),
        ("a.ppm", netpbm(65535, 3)),
        ("a.ppm", netpbm(65535, 3, plain=True)),
        ("a.jp2", encoded("jpeg2000", "gray12le", pred="1")),
        ("a.jp2", encoded("jpeg2000", "gray16le", pred="1")),
        ("a.jp2", encoded("jpeg2000", "gbrp12le", pred="1")),
        ("a.jp2", encoded("jpeg2000", "rgb48le", pred="1")),
        ("a.png", encoded("png", "rgb48be")),
    ],
)
def test_deep_files_keep_their_counts(tmp_path, name, save):
    torch.testing.assert_close(read(tmp_path, "infrared", name, save, thermal_range=(3000, 3765)), CLEAN)


def test_a_10_bit_avif_keeps_its_depth(tmp_path):
    ramp = np.tile(np.arange(400, 464, dtype=np.uint16), (64, 1))
    with av.open(str(tmp_path / "a.avif"), "w") as file:
        stream = file.add_stream("libsvtav1", options={"crf": "1"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 64, 64, "yuv420p10le"
        file.mux(stream.encode(video_frame(ramp, "yuv420p10le")) + stream.encode())
    np.testing.assert_allclose(read_pixels(tmp_path / "a.avif", "L"), ramp, atol=2)


def test_deep_colour_keeps_its_depth_and_is_not_stretched(tmp_path):
    image = read(tmp_path, "visible", "a.ppm", netpbm(65535, 3))
    torch.testing.assert_close(image[:3], torch.from_numpy(COUNTS / 65535).float().expand(3, -1, -1))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "pixels"), [("a.tif", HEAT), ("a.tif", NARROW), ("a.png", NARROW), ("a.png", None)])
def test_each_orientation_is_undone(tmp_path, orientation, name, pixels):
    store = [np.array, np.fliplr, lambda x: np.rot90(x, 2), np.flipud, np.transpose, np.rot90]
    store = [*store, lambda x: np.rot90(x, 2).T, lambda x: np.rot90(x, 3)][orientation - 1]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation

    def save(path):
        if pixels is not None:
            return Image.fromarray(store(pixels).copy()).save(path, exif=exif)
        save_16_bit_colour(path, store(NARROW))
        content, chunk = path.read_bytes(), io.BytesIO()
        PngImagePlugin.putchunk(chunk, b"eXIf", exif.tobytes()[6:])
        return path.write_bytes(content[:33] + chunk.getvalue() + content[33:])

    torch.testing.assert_close(read(tmp_path, "infrared", name, save), CLEAN)


@pytest.mark.parametrize(
    ("pixels", "bounds", "message"),
    [
        (NARROW, (20, 40), "misses every pixel: they run from 7400 to 8165"),
        (NARROW, (9000, 9900), "misses every pixel"),
        (np.pad(NARROW, 4), (0, 255), "misses every pixel"),
        (HEAT, (7000, 9000), "can't apply to 8-bit"),
        (HEAT, (20, 40), "can't apply to 8-bit"),
    ],
)
def test_a_range_that_does_not_fit_is_refused_when_the_set_opens(tmp_path, pixels, bounds, message):
    write(yolo_set(tmp_path, {"train": "a"}) / "infrared/train/a.png", pixels)
    with pytest.raises(ValueError, match=f"a.png.*{message}"):
        open_dataset(tmp_path, "train", thermal_range=bounds)


def test_a_range_cannot_apply_to_npy_frames(tmp_path):
    with pytest.raises(ValueError, match="a.npy.*can't apply"):
        probe_stack(write(tmp_path / "a.npy", noise(8, 8, 5)), DataOptions(thermal_range=(7000, 9000)))


def test_the_range_0_to_255_takes_8_bit_pixels_as_they_are(tmp_path):
    torch.testing.assert_close(read(tmp_path, "infrared", "a.png", HEAT, thermal_range=(0, 255)), CLEAN)
