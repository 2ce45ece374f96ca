"""Reading two videos in step, and writing one."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from fusedet.data.depth import frame_counts
from fusedet.data.images import reoriented
from fusedet.data.limits import check_image_size
from fusedet.data.palettes import is_coloured, to_heat
from fusedet.data.planes import Planes, to_plane
from fusedet.data.problems import log
from fusedet.data.thermal import range_fault

VIDEO_EXTENSIONS = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".ts"})
_TIE = 2e-3  # seconds; some containers round their times to a millisecond
_MAX_REORDERING = 16  # frames; the limit of H.264 and H.265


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


def _frames_in_time(path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    """Frames leave the decoder in the order shown, but AVI stamps them in the order stored: sort the stamps."""
    rate, fault = frame_rate(path), None
    times: list[float] = []
    frames: deque[av.VideoFrame] = deque()
    try:
        with _stream(path) as stream:
            for index, frame in enumerate(stream.container.decode(stream)):
                check_image_size(path, frame.width, frame.height)
                heapq.heappush(times, float(index / rate) if frame.time is None else frame.time)
                frames.append(frame)
                if len(frames) > (_MAX_REORDERING if stream.codec_context.has_b_frames else 0):
                    yield heapq.heappop(times), frames.popleft()
    except ValueError as error:  # the frames before the damage still count
        fault = error
    yield from zip(sorted(times), frames)
    if fault:
        raise fault


def _timed_frames(path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    """Frames with their times in seconds since the first."""
    start = None
    for time, frame in _frames_in_time(path):
        start = time if start is None else start
        yield time - start, frame
    if start is None:
        raise ValueError(f"{path}: has no frames")


def _upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """As a player shows it. `frame.rotation` would give a mirror image as a half turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return reoriented(pixels, True, c < 0, b < 0) if abs(b) > abs(a) else reoriented(pixels, False, a < 0, d < 0)


def _heat(frame: av.VideoFrame, palette: str, path: Path) -> np.ndarray:
    deep, grey = frame.format.components[0].bits > 8, len(frame.format.components) < 3
    if deep and (grey or palette == "none" or not is_coloured(frame.to_image())):
        return _upright(frame_counts(frame), frame)
    return _upright(to_heat(frame.to_image(), palette, path), frame)


def _check_range(path: Path, bounds: Sequence[float] | None, palette: str) -> None:
    """One frame inside the range shows that it is this camera's. Others may be of the sky, or of a closed shutter."""
    for _, frame in _timed_frames(path):
        pixels = _heat(frame, palette, path)
        if not (fault := range_fault(pixels, bounds)):
            return
        if pixels.dtype == np.uint8:
            break
    raise ValueError(f"{path}: {fault}")


def read_videos(
    rgb: Path | None, thermal: Path | None, thermal_range: Sequence[float] | None = None, palette: str = "auto"
) -> Iterator[Planes]:
    """Each RGB frame with the thermal frame nearest in time: thermal cameras often run slower. Both start together.

    Either may be missing. A thermal video that the options don't fit is refused before the first frame is asked for.
    """
    paths = {sensor: path for sensor, path in (("rgb", rgb), ("thermal", thermal)) if path}

    def plane(sensor: str, frame: av.VideoFrame) -> np.ndarray:
        if sensor == "rgb":
            return _upright(np.array(frame.to_image()), frame)
        return to_plane(_heat(frame, palette, paths[sensor]), thermal_range)

    if thermal:
        _check_range(thermal, thermal_range, palette)
    frames = _pairs(rgb, thermal) if rgb and thermal else ((frame,) for _, frame in _timed_frames(*paths.values()))
    return ({sensor: plane(sensor, frame) for sensor, frame in zip(paths, each)} for each in frames)


def _pairs(rgb: Path, thermal: Path) -> Iterator[tuple[av.VideoFrame, av.VideoFrame]]:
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
        yield colour, current[1]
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
            encoder = self.stream.codec_context
            encoder.width, encoder.height = (side + side % 2 for side in picture.size)
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
        frame.pts, self.count = self.count, self.count + 1
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        if self.count:
            self.container.mux(self.stream.encode())
        self.container.close()
        self.file.close()
