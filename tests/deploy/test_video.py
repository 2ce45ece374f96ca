import av
import numpy as np
import pytest

from fusedet.data.palettes import colours_of
from fusedet.prediction.video import read_videos
from tests.data.builders import noise, video_frame

HEAT = noise(32, 48)
RAMP = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))


def film(path, frames, codec="ffv1", pixel_format="gray", display=None, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 48, 32, pixel_format
        if display:
            stream.set_display_rotation(display[0], hflip=display[1])
        for index, pixels in enumerate(frames):
            if pixels.dtype == np.uint8:
                frame = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
            else:
                frame = video_frame(pixels, pixel_format)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def heat_of(path, *options):
    return [planes["thermal"][..., 0] for planes in read_videos(path, path, *options)]


@pytest.mark.parametrize("names", [("a.avi", "b.avi"), ("a.mp4", "b.avi"), ("a.avi", "b.mkv"), ("a.wmv", "b.ts")])
def test_reordered_frames_keep_their_partners(tmp_path, caplog, names):
    levels = range(20, 236, 6)
    frames = [np.full((32, 48), level, np.uint8) for level in levels]
    options = {"bf": "3", "x264-params": "b-adapt=0", "qp": "1"}
    pairs = list(read_videos(*(film(tmp_path / name, frames, "libx264", "yuv420p", **options) for name in names)))
    for sensor in ("rgb", "thermal"):
        assert [planes[sensor].mean() for planes in pairs] == pytest.approx(list(levels), abs=2)
    assert not caplog.records


@pytest.mark.parametrize("pixel_format", ["gray10le", "gray12le", "gray14le", "gray16le", "yuv420p12le", "gbrp14le"])
def test_deep_video_keeps_its_counts(tmp_path, pixel_format):
    path = film(tmp_path / "a.mkv", [HEAT.astype(np.uint16) + 600], pixel_format=pixel_format)
    np.testing.assert_array_equal(heat_of(path, (600, 855))[0], HEAT.astype(np.uint16) * 257)


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV can't write the matrix")
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_video_is_turned_and_mirrored_as_it_says(tmp_path, turns, mirrored):
    path = film(tmp_path / "a.mov", [HEAT], "png", display=(90 * turns, mirrored))
    shown = np.rot90(HEAT, turns)[:, :: -1 if mirrored else 1]
    [planes] = read_videos(path, path)
    np.testing.assert_array_equal(np.dstack(list(planes.values())), np.dstack([shown] * 4))


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_false_colour_video_is_undone_or_refused(tmp_path, pixel_format):
    path = film(tmp_path / "a.mkv", [colours_of("jet").astype(np.uint8)[RAMP]], pixel_format=pixel_format)
    assert np.abs(heat_of(path)[0].astype(int) - RAMP).mean() < 3
    path = film(tmp_path / "b.mkv", [np.dstack([RAMP, 255 - RAMP, RAMP])], pixel_format=pixel_format)
    with pytest.raises(ValueError, match="b.mkv.*--palette none"):
        read_videos(path, path)
    assert heat_of(path, None, "none")[0][0, 0] > heat_of(path, None, "none")[0][0, -1]


def test_a_range_must_fit_some_frame(tmp_path):
    path = film(tmp_path / "a.mkv", [HEAT.astype(np.uint16) + low for low in (100, 7000)], pixel_format="gray16le")
    assert [frame.max() for frame in heat_of(path, (7000, 7255))] == [0, 65535]
    with pytest.raises(ValueError, match="a.mkv.*misses every pixel"):
        read_videos(path, path, (9000, 9900))
    with pytest.raises(ValueError, match="b.mkv.*can't apply"):
        read_videos(path, film(tmp_path / "b.mkv", [HEAT]), (7000, 7255))
