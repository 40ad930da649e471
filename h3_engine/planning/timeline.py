"""A request's layout in time: its windows, and their position in the video that it extends or edits."""

import math
from dataclasses import dataclass, replace

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import (
    CHUNK_FRAMES,
    FPS,
    MAX_WINDOW_FRAMES,
    MAX_WINDOW_VAE_CHUNKS,
    OVERLAP_FRAMES,
    Window,
    chain_windows,
    round_frames_up,
)
from h3_engine.media.media_info import MediaInfo
from h3_engine.planning.input_reader import InputReader
from h3_engine.planning.preflight import make_too_long_error
from h3_engine.schema.constraints import get_frame_count
from h3_engine.schema.events import Latents
from h3_engine.schema.request import Request

_MIN_WINDOW_VAE_CHUNKS = 3  # 56 frames
_DEFAULT_WINDOW_VAE_CHUNKS = 16  # 277 frames
_RETAKE_CONTEXT_FRAMES = 3 * CHUNK_FRAMES  # on each side of a retake in a long source
_MAX_VIDEO_FRAMES = round_frames_up(limits.MAX_LONG_SECONDS * FPS)


@dataclass(frozen=True)
class Timeline:
    """Windows count the frames of the latents, while the times in a request count from `origin`."""

    windows: list[Window]
    num_output_frames: int  # before `output_duration` cuts any
    num_request_frames: int  # the frames that the request's times can refer to
    origin: int = 0  # the frame of the latents at the request's time 0
    num_base_frames: int = 0  # of the video or the latents to extend or edit


def build_timeline(request: Request, base: MediaInfo | Latents | int | None, reader: InputReader) -> Timeline:
    """Lay out the windows. `base` is what the request extends or edits, or the length of the shots it continues."""
    if base is None:
        num_frames = get_frame_count(request)
        windows = split_into_windows(0, num_frames, 1 + len(request.window_prompts))
        return Timeline(windows, num_frames, _count_kept_frames(request) or num_frames)
    if isinstance(base, MediaInfo):
        num_base_frames = count_video_frames(base, reader)
    else:
        num_base_frames = base if isinstance(base, int) else base.num_frames
    if request.source is not None:
        return _build_edit_timeline(request, num_base_frames)
    return _build_extension_timeline(
        request, num_base_frames, extends_video=isinstance(base, MediaInfo), is_shot=isinstance(base, int)
    )


def _count_kept_frames(request: Request) -> int | None:
    return None if request.output_duration is None else round(request.output_duration * FPS)


def _build_extension_timeline(request: Request, num_base_frames: int, extends_video: bool, is_shot: bool) -> Timeline:
    """Continue a video file (`extends_video`), a storyboard's earlier shots (`is_shot`), or else saved latents."""
    num_kept_frames = _count_kept_frames(request)
    num_missing_frames = 0 if num_kept_frames is None else num_kept_frames - num_base_frames
    if num_kept_frames is not None and num_missing_frames <= 0:
        raise InputError(
            f"output_duration is {request.output_duration:g} s, and the video to extend lasts "
            f"{num_base_frames / FPS:.2f} s; give the length of the whole result.",
            param="output_duration",
        )
    if is_shot:  # it adds only what is missing, so that the rounding of consecutive shots does not accumulate
        min_new_frames = (_MIN_WINDOW_VAE_CHUNKS - 1) * CHUNK_FRAMES
        max_frames = _MAX_VIDEO_FRAMES + CHUNK_FRAMES
    else:
        min_new_frames = round(request.duration * FPS)
        max_frames = _MAX_VIDEO_FRAMES
    num_new_frames = math.ceil(max(min_new_frames, num_missing_frames) / CHUNK_FRAMES) * CHUNK_FRAMES
    if (num_frames := num_base_frames + num_new_frames) > max_frames:
        raise InputError(
            f"The extended video would last {num_frames / FPS:.1f} s, over the limit of "
            f"{limits.MAX_LONG_SECONDS} s; add less, or extend only its end."
        )
    if extends_video:  # only the overlap is encoded, so the latents start there
        start = 0
        first_output_frame = OVERLAP_FRAMES
    else:  # latents continue on their own timeline
        start = num_base_frames - OVERLAP_FRAMES
        first_output_frame = CHUNK_FRAMES
    first, *others = split_into_windows(start, OVERLAP_FRAMES + num_new_frames, 1 + len(request.window_prompts))
    first = replace(first, output_range=range(first_output_frame, first.output_range.stop))
    return Timeline(
        windows=[first, *others],
        num_output_frames=num_frames,
        num_request_frames=num_missing_frames or num_new_frames,
        origin=start + OVERLAP_FRAMES,
        num_base_frames=num_base_frames,
    )


def split_into_windows(start: int, num_frames: int, num_prompts: int) -> list[Window]:
    """Cover 17n + 5 frames with windows of about equal length: one per prompt, or more if those would be too long."""
    num_chunks, num_windows = num_frames // CHUNK_FRAMES, num_prompts
    if num_chunks + num_windows - 1 > num_windows * MAX_WINDOW_VAE_CHUNKS:  # consecutive windows share one chunk
        num_windows = math.ceil((num_chunks - 1) / (_DEFAULT_WINDOW_VAE_CHUNKS - 1))
    chunks_per_window, remainder = divmod(num_chunks + num_windows - 1, num_windows)
    if chunks_per_window < _MIN_WINDOW_VAE_CHUNKS:
        min_seconds = (_MIN_WINDOW_VAE_CHUNKS - 1) * CHUNK_FRAMES * (num_windows + 1) / FPS
        raise InputError(
            f"duration is too short for {num_windows} windows; give {min_seconds:.1f} s or more, or fewer prompts."
        )
    return chain_windows(
        start, [chunks_per_window + (index < remainder) for index in range(num_windows)], has_more=False
    )


def count_video_frames(video: MediaInfo, reader: InputReader, max_seconds: int = limits.MAX_LONG_SECONDS) -> int:
    """Count the frames of a video to continue or edit. Raise if it is too short or too long."""
    max_frames = round_frames_up(max_seconds * FPS)
    num_frames = reader.count_frames(video, max_frames)
    if num_frames > max_frames:
        raise make_too_long_error(video, max_seconds)
    if num_frames < OVERLAP_FRAMES:
        raise InputError(
            f"{video.name} lasts {num_frames / FPS:.2f} s; use a video of {OVERLAP_FRAMES / FPS:.2f} s or more."
        )
    return num_frames


def get_retake_range(request: Request, num_frames: int) -> range:
    """Return the source's frames that `request.retake` selects: all of them if it is None."""
    if request.retake is None:
        return range(num_frames)
    start_seconds, end_seconds = request.retake
    if (start := math.floor(start_seconds * FPS + 1e-6)) >= num_frames:
        raise InputError(
            f"retake starts at {start_seconds:g} s, and the source ends at {num_frames / FPS:.2f} s; start earlier."
        )
    return range(start, min(num_frames, max(start + 1, math.ceil(end_seconds * FPS - 1e-6))))


def _build_edit_timeline(request: Request, num_frames: int) -> Timeline:
    """Use all of a source that fits one window. Of a longer one, use the retake and some context on each side."""
    retake = get_retake_range(request, num_frames)
    start, length = 0, num_frames
    if num_frames > MAX_WINDOW_FRAMES:
        num_context_frames = min(_RETAKE_CONTEXT_FRAMES, (MAX_WINDOW_FRAMES - len(retake)) // 2)
        if num_context_frames < CHUNK_FRAMES:
            max_retake_seconds = (MAX_WINDOW_FRAMES - 2 * CHUNK_FRAMES) // FPS
            raise InputError(
                f"The source lasts {num_frames / FPS:.1f} s, too long to change at once; "
                f"cut it to {limits.MAX_SECONDS} s, or give a retake of at most {max_retake_seconds} s."
            )
        length = round_frames_up(len(retake) + 2 * num_context_frames)
        start = min(max(0, retake.start - num_context_frames), num_frames - length)
    window = Window(0, round_frames_up(length), range(length))
    return Timeline([window], num_frames, num_frames, origin=-start, num_base_frames=num_frames)
