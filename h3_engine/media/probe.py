"""Identifies an input file by its content, never by its name, and rejects it if it is truncated or over a limit."""

import math
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import FPS
from h3_engine.media.containers import decode_stream, open_container
from h3_engine.media.image import probe_image
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.truncation import is_truncated
from h3_engine.media.video import get_orientation
from h3_engine.utils.paths import check_input_file, get_display_name, make_corrupt_file_error

_MAX_PRIMING_SECONDS = 0.1  # audio that starts less than this before the video is encoder priming
# FFmpeg may estimate the duration of these from the bit rate of the first frames, with a large error.
_FORMATS_WITH_ESTIMATED_DURATION = ("mp3", "aac")
_ANIMATION_FORMATS = ("gif", "apng", "webp_anim")
_MP4_VIDEO_CODECS = ("h264", "hevc", "av1", "vp9", "mpeg4")
_FORMATS_WITH_PRESENTATION_TIMES = ("mov", "matroska")


def probe_media(path: Path) -> MediaInfo:
    """Identify a file. An animated image counts as a video if it is long enough to be used as one."""
    info = _probe_file(path)
    if info.is_animated and _has_animation_signature(path):
        video = _probe_container(path)
        if (video.duration or 0) * FPS >= limits.MIN_REFERENCE_FRAMES:
            return video
    return info


def _probe_file(path: Path) -> MediaInfo:
    check_input_file(path, limits.MAX_FILE_BYTES)
    return probe_image(path) or _probe_container(path)


def _has_animation_signature(path: Path) -> bool:
    """Match GIF, WebP and PNG. In TIFF, HEIC and AVIF, further images may be pages or a burst."""
    with path.open("rb") as file:
        return file.read(4) in (b"GIF8", b"RIFF", b"\x89PNG")


def probe_keyframe(path: Path) -> MediaInfo:
    info = _probe_file(path)
    if info.kind != "image":
        description = "a video" if info.kind == "video" else "an audio file"
        raise InputError(
            f"{info.name} is {description}, and a keyframe must be an image; give it as a reference instead."
        )
    return info


def _probe_container(path: Path) -> MediaInfo:
    name = get_display_name(path)
    with open_container(path) as container:
        cover_art = Disposition.attached_pic | Disposition.timed_thumbnails
        video = _select_stream(name, [s for s in container.streams.video if not s.disposition & cover_art])
        audio = _select_stream(name, list(container.streams.audio))
        if video is None and audio is None:
            raise InputError(f"{name} has no video or audio stream, or is cut short; use another file.")
        _check_limits(name, container, video, audio)
        if is_truncated(container, path):
            raise make_corrupt_file_error(path)

        end_time = _get_end_time(audio if video is None else video)
        audio_index, audio_start = (None, math.inf) if audio is None else (audio.index, _get_start_time(audio))
        if video is None:
            return MediaInfo(path, "audio", start_time=audio_start, end_time=end_time, audio_stream_index=audio_index)
        video_index = video.index
        pixel_aspect_ratio = float(video.sample_aspect_ratio or 1)
        frame_rate = float(video.average_rate) if video.average_rate else None
        is_mp4_compatible = (
            container.format.name.startswith(_FORMATS_WITH_PRESENTATION_TIMES)
            and video.codec_context.codec.canonical_name in _MP4_VIDEO_CODECS
        )

    # The orientation and the first timestamp are reliable only on a decoded frame.
    with closing(decode_stream(path, video_index, 0, 0)) as frames:
        video_start, frame = next(frames, (0.0, None))
    if frame is None:
        raise make_corrupt_file_error(path)
    size = max(1, round(frame.width * pixel_aspect_ratio)), frame.height
    if get_orientation(frame).transposed:
        size = size[::-1]
    start_time = audio_start if audio_start < video_start - _MAX_PRIMING_SECONDS else video_start
    return MediaInfo(
        path,
        "video",
        size,
        start_time=start_time,
        end_time=end_time,
        video_stream_index=video_index,
        audio_stream_index=audio_index,
        frame_rate=frame_rate,
        is_mp4_compatible=is_mp4_compatible,
    )


def _check_limits(name: str, container: InputContainer, video: Any, audio: Any) -> None:
    if (container.duration or 0) > limits.MAX_FILE_SECONDS * av.time_base:
        hours = limits.MAX_FILE_SECONDS // 3600
        raise InputError(f"{name} is longer than the limit of {hours} hours; cut out the part that you need.")
    width, height = (0, 0) if video is None else (video.codec_context.width, video.codec_context.height)
    if width * height > limits.MAX_VIDEO_PIXELS:
        raise InputError(f"{name} is {width}x{height}, larger than the limit of 8K; scale it down.")
    sample_rate = 0 if audio is None else audio.codec_context.sample_rate
    if sample_rate and not limits.MIN_SAMPLE_RATE <= sample_rate <= limits.MAX_SAMPLE_RATE:
        raise InputError(f"{name} has audio at {sample_rate:,} Hz; export it at a usual rate such as 48,000 Hz.")


def _select_stream(name: str, streams: list[Any]) -> Any:
    """Return the stream that a player would select. Phones add a spatial audio track that FFmpeg cannot decode."""
    decodable = [stream for stream in streams if stream.codec_context is not None]
    if streams and not decodable:
        raise InputError(f"{name} has {streams[0].type} in a codec that cannot be decoded; convert it to MP4 or WAV.")
    return max(decodable, key=lambda stream: bool(stream.disposition & Disposition.default), default=None)


def _get_start_time(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def _get_end_time(stream: Any) -> float | None:
    if stream.container.format.name in _FORMATS_WITH_ESTIMATED_DURATION:
        return None
    if stream.container.format.name in _ANIMATION_FORMATS:  # only each frame's header has a duration
        return float(sum(packet.duration or 0 for packet in stream.container.demux(stream)) * stream.time_base)
    if stream.duration:
        return _get_start_time(stream) + float(stream.duration * stream.time_base)
    duration_tag = re.fullmatch(r"(\d{1,4}):(\d\d):(\d\d\.\d+)", stream.metadata.get("DURATION", ""))
    if duration_tag and stream.container.duration:  # Matroska's tag; a live recording may have a stale copy
        return int(duration_tag[1]) * 3600 + int(duration_tag[2]) * 60 + float(duration_tag[3])
    return None
