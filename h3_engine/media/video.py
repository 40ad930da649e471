"""Decodes video files to upright 8-bit BT.709 RGB at 24 fps. Only the frames that are used get converted."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, groupby

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from h3_engine.errors import InputError
from h3_engine.geometry import FPS
from h3_engine.media.containers import decode_stream, get_frame_duration, open_container
from h3_engine.media.image import composite_alpha
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.tone_map import convert_to_bt709, needs_tone_mapping

_INTERPOLATION = Interpolation.LANCZOS | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class Orientation:
    """The operations that make a stored frame upright, in the order in which they apply."""

    transposed: bool = False
    mirrored: bool = False
    flipped: bool = False

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.transposed else pixels
        return pixels[:: -1 if self.flipped else 1, :: -1 if self.mirrored else 1]


def get_orientation(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    # The matrix maps the stored point (x, y) to (ax + cy, bx + dy). An angle would miss a front camera's mirroring.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


def read_frames(
    info: MediaInfo, start: float, max_frames: int, size: tuple[int, int], crop: bool = True
) -> tuple[np.ndarray, bool]:
    """Return up to `max_frames` from `start` seconds as uint8 (frames, height, width, 3), and whether more follow."""
    pixels = np.empty((max_frames, size[1], size[0], 3), np.uint8)
    num_frames = 0
    with closing(iter_frames(info, start, size, crop)) as frames:
        for frame in frames:
            if num_frames == max_frames:
                return pixels, True
            pixels[num_frames] = frame
            num_frames += 1
    return pixels[:num_frames], False


def iter_frames(
    info: MediaInfo, start: float, size: tuple[int, int], crop: bool = True, stride: int = 1
) -> Generator[np.ndarray, None, None]:
    """Yield every `stride`-th frame from `start` seconds on, as uint8 (height, width, 3)."""
    width, height = scaled_size = size
    if crop:
        scale = max(width / info.size[0], height / info.size[1])
        scaled_size = round(info.size[0] * scale), round(info.size[1] * scale)
    left, top = (scaled_size[0] - width) // 2, (scaled_size[1] - height) // 2

    scaler = VideoReformatter()
    orientation = None
    frame_index = 0
    assert info.video_stream_index is not None
    with closing(decode_stream(info.path, info.video_stream_index, info.start_time, start)) as frames:
        for frame, end_index in _resample_frame_rate(_deinterlace_frames(frames)):
            if end_index <= frame_index:
                continue
            orientation = orientation or get_orientation(frame)
            try:
                rgb = _convert_to_rgb(scaler, frame, *(scaled_size[::-1] if orientation.transposed else scaled_size))
            except av.FFmpegError as error:
                raise InputError(f"{info.name} has colours that cannot be converted; export it as BT.709.") from error
            while frame_index < end_index:
                yield orientation.apply(rgb)[top : top + height, left : left + width]
                frame_index += stride


def count_frames(info: MediaInfo, max_frames: int) -> int:
    """Count the frames that `iter_frames` yields, stopping once past `max_frames`. Header durations are inexact."""
    num_frames = 0
    assert info.video_stream_index is not None
    with closing(decode_stream(info.path, info.video_stream_index, info.start_time, 0)) as frames:
        for _, end_index in _resample_frame_rate(frames):
            if (num_frames := max(num_frames, end_index)) > max_frames:
                break
    return num_frames


def estimate_frame_count(info: MediaInfo, max_frames: int) -> int:
    """Like `count_frames`, without decoding: from the header's duration or, if it has none, the packets' timestamps."""
    if info.duration is not None:
        return round(info.duration * FPS)
    assert info.video_stream_index is not None
    end_time = info.start_time
    with open_container(info.path) as container:
        for packet in container.demux(container.streams[info.video_stream_index]):
            if packet.size:
                start_time = end_time if packet.pts is None else float(packet.pts * packet.time_base)
                end_time = max(end_time, start_time + (float((packet.duration or 0) * packet.time_base) or 1 / FPS))
            if (end_time - info.start_time) * FPS > max_frames + 1:
                break
    return round((end_time - info.start_time) * FPS)


def _deinterlace_frames(frames: Iterator[tuple[float, av.VideoFrame]]) -> Iterator[tuple[float, av.VideoFrame]]:
    """Replace each interlaced frame with a progressive one. Scaling alone would keep the combing artifacts."""

    def get_interlaced_format(timed_frame: tuple[float, av.VideoFrame]) -> tuple[int, int, str] | None:
        frame = timed_frame[1]
        return (frame.width, frame.height, frame.format.name) if frame.interlaced_frame else None

    for interlaced, group in groupby(frames, get_interlaced_format):
        if interlaced:
            yield from _apply_bwdif(group)
        else:
            yield from group


def _apply_bwdif(frames: Iterator[tuple[float, av.VideoFrame]]) -> Iterator[tuple[float, av.VideoFrame]]:
    graph, pending_times = Graph(), deque[tuple[float, float]]()  # bwdif has one frame of latency
    for index, (time, frame) in enumerate(chain(frames, [(0.0, None)])):
        if frame is not None:
            if index == 0:
                buffer = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=frame.time_base)
                graph.link_nodes(buffer, graph.add("bwdif", "send_frame"), graph.add("buffersink")).configure()
            pending_times.append((time, get_frame_duration(frame)))
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                progressive = graph.vpull()
                start_time, duration = pending_times.popleft()
                progressive.duration = round(duration / progressive.time_base) if progressive.time_base else 0
                yield start_time, progressive


def _resample_frame_rate(frames: Iterator[tuple[float, av.VideoFrame]]) -> Iterator[tuple[av.VideoFrame, int]]:
    """Yield each frame with the 24 fps frame index at which the next replaces it, as FFmpeg's `fps` filter does."""

    def to_frame_index(seconds: float) -> int:
        return math.floor(seconds * FPS + 0.5 + 1e-6)

    previous_frame = None
    previous_time = 0.0
    interval = 1 / FPS
    for time, frame in frames:
        if previous_frame is not None:
            yield previous_frame, to_frame_index(time)
            interval = time - previous_time
        previous_frame, previous_time = frame, time
    if previous_frame is not None:
        yield previous_frame, to_frame_index(previous_time + (get_frame_duration(previous_frame) or interval))


def _convert_to_rgb(scaler: VideoReformatter, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
    """Scale `frame` to uint8 BT.709 RGB. The scaler reads the color matrix and range from the frame's tags."""

    def reformat_frame(pixel_format: str) -> np.ndarray:
        return scaler.reformat(frame, width, height, pixel_format, interpolation=_INTERPOLATION).to_ndarray()

    color_codes = frame.color_trc, frame.color_primaries
    rgb = convert_to_bt709(reformat_frame("rgb48le"), *color_codes) if needs_tone_mapping(*color_codes) else None
    if not any(component.is_alpha for component in frame.format.components):
        return reformat_frame("rgb24") if rgb is None else rgb
    image = Image.fromarray(reformat_frame("rgba"))
    return np.asarray(composite_alpha(image if rgb is None else Image.fromarray(rgb), image.getchannel("A")))
