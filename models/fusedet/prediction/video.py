"""Reading two videos in step, and writing one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from fusedet.data.limits import check_image_size
from fusedet.data.planes import Planes, to_plane
from fusedet.data.problems import log

VIDEO_EXTENSIONS = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".ts"})
_TIE = 2e-3  # seconds; some containers round their times to a millisecond


@contextmanager
def _stream(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise ValueError(f"{path}: has no video stream")
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(f"{path}: corrupt video: {error.strerror}") from None


def frame_rate(path: Path) -> Fraction:
    with _stream(path) as stream:
        if not (rate := stream.guessed_rate or stream.average_rate):
            raise ValueError(f"{path}: has no frame rate")
        return rate


def _timed_frames(path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    """Frames with their times in seconds since the first."""
    rate, start = frame_rate(path), None
    with _stream(path) as stream:
        for index, frame in enumerate(stream.container.decode(stream)):
            check_image_size(path, frame.width, frame.height)
            time = float(index / rate) if frame.time is None else frame.time
            start = time if start is None else start
            yield time - start, frame
    if start is None:
        raise ValueError(f"{path}: has no frames")


def _pixels(frame: av.VideoFrame, *, grey: bool) -> np.ndarray:
    if grey and frame.format.components[0].bits > 8:
        pixels = frame.to_ndarray(format="gray16le")
    else:
        pixels = np.array(frame.to_image().convert("L" if grey else "RGB"))
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def read_videos(rgb: Path, thermal: Path, thermal_range: Sequence[float] | None = None) -> Iterator[Planes]:
    """Each RGB frame with the thermal frame nearest in time: thermal cameras often run slower. Both start together."""
    rates = frame_rate(rgb), frame_rate(thermal)
    if rates[0] != rates[1]:
        log.warning("the videos run at %.4g and %.4g frames a second, so frames are paired by time", *map(float, rates))
    heat_frames = _timed_frames(thermal)
    current, upcoming = next(heat_frames), next(heat_frames, None)
    time = 0.0
    for index, (time, colour) in enumerate(_timed_frames(rgb)):
        while upcoming and (current[0] + upcoming[0]) / 2 < time - _TIE:
            current, upcoming = upcoming, next(heat_frames, None)
        if upcoming is None and time - current[0] > 0.9 / rates[1]:
            log.warning("%s ends first: the frames of %s from %d on are left out", thermal, rgb, index)
            return
        yield {"rgb": _pixels(colour, grey=False), "thermal": to_plane(_pixels(current[1], grey=True), thermal_range)}
    last = max((later for later, _ in heat_frames), default=upcoming[0] if upcoming else 0)
    if last - time > 0.9 / rates[0]:
        log.warning("%s ends first: the rest of %s is left out", rgb, thermal)


class VideoWriter:
    """An H.264 file whose size is that of its first picture."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self.file = path.open("wb")
        self.container = av.open(self.file, "w", format="mp4")
        self.stream = self.container.add_stream("libx264", rate, options={"preset": "veryfast"})
        self.count = 0

    def add(self, picture: Image.Image) -> None:
        if not self.count:  # 4:2:0 needs even sides
            self.stream.width, self.stream.height = (side + side % 2 for side in picture.size)
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
        frame.pts, self.count = self.count, self.count + 1
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        if self.count:
            self.container.mux(self.stream.encode())
        self.container.close()
        self.file.close()
