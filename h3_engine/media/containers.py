"""Opens video and audio containers safely, and decodes a stream from a given time."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Discard

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.utils.paths import get_display_name, make_corrupt_file_error

# Self-contained formats only. Playlists (hls, concat, dash) and image sequences would make FFmpeg open other files.
FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,gif,apng,webp_anim,wav,w64,aiff,caf,flac,mp3,aac,ac3,eac3,amr,au,wv"
)

_SEEK_MARGINS = (0.25, 4.0, 32.0)  # seconds; the first is the pre-roll that an audio decoder needs
_MAX_TIMESTAMP_GAP = 10.0  # seconds; in a broadcast format a longer gap is a discontinuity, as in FFmpeg
_LIBVPX_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MAX_INVALID_PACKETS = {"video": 0, "audio": 3}  # tags and padding inside an mp3 reach its decoder as bad packets


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Give FFmpeg a file descriptor and no protocols, so that it probes the content and can open nothing else."""
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
        try:
            container = av.open(file, "r", container_options=options)
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                f"{get_display_name(path)} is not an image, video or audio file that can be read, or it is cut short; "
                "use a complete file such as a JPEG, PNG, MP4 or WAV."
            ) from error
        try:
            with container:
                yield container
        except (av.FFmpegError, OSError) as error:
            raise make_corrupt_file_error(path) from error


def decode_stream(
    path: Path, stream_index: int, stream_start: float, start: float
) -> Generator[tuple[float, Any], None, None]:
    """Yield (seconds after `start`, frame), beginning at or before `start` if possible.

    `start` counts from `stream_start`, the timestamp that a player shows as 0:00.
    """
    # A seek in a file with no index can land late, or between keyframes. Retry earlier, then without seeking.
    for margin in (margin for margin in _SEEK_MARGINS if margin < start):
        with closing(_decode_after_seek(path, stream_index, stream_start, start, seek_time=start - margin)) as frames:
            first_frame = next(frames, None)
            if first_frame is not None and first_frame[0] <= 0:
                yield first_frame
                yield from frames
                return
    yield from _decode_after_seek(path, stream_index, stream_start, start, seek_time=None)


def _decode_after_seek(
    path: Path, stream_index: int, stream_start: float, start: float, seek_time: float | None
) -> Generator[tuple[float, Any], None, None]:
    with open_container(path) as container:
        stream: Any = container.streams[stream_index]
        codec = _get_decoder(stream)
        if stream.type == "video":
            codec.options = {"max_pixels": str(limits.MAX_VIDEO_PIXELS)}  # the size can change midway
            codec.thread_type = "AUTO"
            codec.thread_count = min(4, os.cpu_count() or 1)  # 8 threads would take 10-bit 4K to 2 GB
        if seek_time is not None:
            try:
                container.seek(round((stream_start + seek_time) * av.time_base))
            except av.FFmpegError:
                return
        for other_stream in container.streams:
            if other_stream.index != stream_index:
                other_stream.discard = Discard.all

        # AVI stores only decoding timestamps. Broadcast formats may restart their timestamps in mid-file.
        use_dts = container.format.name == "avi" and stream.type == "video"
        allows_discontinuities = Flags.ts_discont in Flags(container.format.flags)
        previous_time, time = None, stream_start
        for frame in _decode_packets(container, stream, codec):
            ticks = frame.dts if use_dts else frame.pts
            if ticks is not None:
                timestamp = float(ticks * stream.time_base)
                if (
                    previous_time is None
                    or not allows_discontinuities
                    or previous_time <= timestamp <= previous_time + _MAX_TIMESTAMP_GAP
                ):
                    time = timestamp
            elif previous_time is None and seek_time is not None:
                return  # without a timestamp, the position after the seek is unknown
            yield time - stream_start - start, frame
            frame_duration = get_frame_duration(frame) or (0 if previous_time is None else time - previous_time)
            previous_time, time = time, time + frame_duration


def _get_decoder(stream: Any) -> Any:
    """Use libvpx for WebM with alpha: it is the only decoder that reads the alpha in each packet's side data."""
    default_codec = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if default_codec.name not in _LIBVPX_DECODERS or tags.get("alpha_mode") != "1":
        return default_codec
    codec: Any = av.CodecContext.create(_LIBVPX_DECODERS[default_codec.name], "r")
    for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(codec, name, getattr(default_codec, name))
    return codec


def _decode_packets(container: InputContainer, stream: Any, codec: Any) -> Iterator[Any]:
    has_decoded_frame, num_invalid_packets = False, 0
    for packet in container.demux(stream):
        try:
            frames = codec.decode(packet)
        except av.InvalidDataError:
            num_invalid_packets += has_decoded_frame  # errors are normal until the first keyframe
            if num_invalid_packets > _MAX_INVALID_PACKETS[stream.type]:
                raise
        else:
            has_decoded_frame = has_decoded_frame or bool(frames)
            yield from frames


def get_frame_duration(frame: Any) -> float:
    if isinstance(frame, av.AudioFrame):
        return frame.samples / frame.sample_rate
    return float(frame.duration * frame.time_base) if frame.duration and frame.time_base else 0.0
