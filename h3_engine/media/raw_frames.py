"""Operations on decoded frames in the mp4's pixel format: uint8 (frames, height * 3 / 2, width), planar 4:2:0."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from h3_engine.geometry import FPS

_PIXEL_FORMAT = "yuv420p"


def resize_frames(yuv: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scale the frames to cover `size`, whose sides are even, and crop them around the center."""
    (width, height), source_size = size, (yuv.shape[2], yuv.shape[1] * 2 // 3)
    scale = max(Fraction(width, source_size[0]), Fraction(height, source_size[1]))
    scaled_width, scaled_height = (2 * math.ceil(side * scale / 2) for side in source_size)
    left, top = (scaled_width - width) // 4 * 2, (scaled_height - height) // 4 * 2  # even, to keep the chroma siting
    scaler = VideoReformatter()
    result = np.empty((len(yuv), height * 3 // 2, width), np.uint8)
    for source, target in zip(yuv, result, strict=True):
        frame = scaler.reformat(_make_frame(source), scaled_width, scaled_height, interpolation=Interpolation.LANCZOS)
        (luma, chroma), (target_luma, target_chroma) = _split_planes(frame.to_ndarray()), _split_planes(target)
        target_luma[:] = luma[top : top + height, left : left + width]
        target_chroma[:] = chroma[:, top // 2 : (top + height) // 2, left // 2 : (left + width) // 2]
    return result


def convert_to_image(planes: np.ndarray) -> Image.Image:
    """Convert one frame to RGB."""
    return _make_frame(planes).reformat(format="rgb24", src_colorspace="ITU709").to_image()


class LosslessEncoder:
    """Compresses frames to H.264 packets, from which `iter_lossless_frames` restores every bit."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._codec = av.CodecContext.create("libx264", "w")
        self._codec.width, self._codec.height = size
        self._codec.pix_fmt = _PIXEL_FORMAT
        self._codec.time_base = Fraction(1, FPS)
        self._codec.thread_type = "FRAME"
        self._codec.options = {"preset": "ultrafast", "qp": "0"}
        self._packets: list[bytes] = []
        self._num_frames = 0

    def add_frames(self, yuv: np.ndarray) -> None:
        for planes in yuv:
            frame = _make_frame(planes)
            frame.pts, self._num_frames = self._num_frames, self._num_frames + 1
            self._packets += map(bytes, self._codec.encode(frame))

    def flush_packets(self) -> list[bytes]:
        """Return all packets. No frame may be added afterwards."""
        return [*self._packets, *map(bytes, self._codec.encode(None))]


def iter_lossless_frames(packets: Iterable[bytes]) -> Iterator[np.ndarray]:
    """Yield each frame as (height * 3 / 2, width)."""
    codec = av.CodecContext.create("h264", "r")
    codec.thread_type = "FRAME"
    for packet in packets:
        yield from (frame.to_ndarray() for frame in codec.decode(av.Packet(packet)))
    yield from (frame.to_ndarray() for frame in codec.decode(None))


def _make_frame(planes: np.ndarray) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(planes), _PIXEL_FORMAT)


def _split_planes(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a contiguous frame: luma (height, width) and chroma (2, height / 2, width / 2)."""
    height, width = len(planes) * 2 // 3, planes.shape[1]
    return planes[:height], planes[height:].reshape(2, height // 2, width // 2)
