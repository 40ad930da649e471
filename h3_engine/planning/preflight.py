"""The checks that need only a request's fields and its files' headers. No torch import, so the CLI fails fast."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from h3_engine import geometry, limits
from h3_engine.errors import InputError
from h3_engine.geometry import FPS, GRID, MAX_SEQ_LEN
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.probe import probe_keyframe, probe_media
from h3_engine.planning.latents_file import is_latents_file
from h3_engine.schema.constraints import get_frame_count, validate_request
from h3_engine.schema.request import Reference, Request, label_shot_errors
from h3_engine.schema.resolution import (
    MINIATURE_CANVAS,
    Size,
    get_full_reference_size,
    get_kept_fraction,
    parse_canvas,
    shrink_to_area,
)
from h3_engine.schema.shots import get_shot_requests
from h3_engine.utils.paths import check_input_file

_KIND_PHRASES = {"image": "an image", "audio": "an audio file"}
_DURATION_TOLERANCE = 2  # seconds by which a header's duration may exceed that of the decoded frames
_MIN_MASK_COVERAGE = 0.95  # of a mask that is cropped to the source's aspect ratio


@dataclass(frozen=True)
class ProbedInputs:
    """The headers of a request's files, except its references."""

    keyframes: dict[str, MediaInfo]  # by field: "first_frame", "last_frame", "keyframe 1", ...
    soundtrack: MediaInfo | None
    base_video: MediaInfo | None  # the video to extend or edit
    latents_path: Path | None  # the saved latents to extend or upscale
    mask: MediaInfo | None


@dataclass(frozen=True)
class MediaSelection:
    """The part of a file that will be decoded, and the size that it is scaled to."""

    info: MediaInfo
    size: Size
    crop: bool = True
    start: float = 0.0
    use_audio: bool = False


def check_request_headers(request: Request) -> None:
    """Run the checks of `make_plan` that hold for any checkpoint, assuming the smallest default canvas."""
    request = validate_request(request)
    probe_inputs(request)
    if request.storyboard:
        for number, shot_request in enumerate(get_shot_requests(request), 1):
            with label_shot_errors(number):
                probe_inputs(shot_request)
                _check_clip_headers(shot_request, is_one_window=False)
    else:
        _check_clip_headers(request, is_one_window=not (request.window_prompts or request.extend or request.source))


def _check_clip_headers(request: Request, is_one_window: bool) -> None:
    size = MINIATURE_CANVAS if request.canvas is None else parse_canvas(request.canvas)[0]
    selections = select_references(request.references, request.ref_size, size, has_keyframes(request))
    num_frames = get_frame_count(request)
    if not is_one_window or num_frames > geometry.MAX_WINDOW_FRAMES:
        num_frames = geometry.OVERLAP_FRAMES  # no window is shorter
    check_seq_len(
        geometry.count_clip_tokens(num_frames, size[1], size[0])
        + sum(count_min_reference_tokens(selection, num_frames) for selection in selections)
    )


def check_seq_len(seq_len: int) -> None:
    if seq_len > MAX_SEQ_LEN:
        raise InputError(
            f"The request needs at least {seq_len:,} tokens, over the limit of {MAX_SEQ_LEN:,}; "
            "choose a smaller canvas, a shorter duration, or fewer or smaller references."
        )


def probe_inputs(request: Request) -> ProbedInputs:
    """Read and check the headers of a validated request's files."""
    keyframe_paths = {"first_frame": request.first_frame, "last_frame": request.last_frame}
    keyframe_paths |= {f"keyframe {number}": keyframe.path for number, keyframe in enumerate(request.keyframes, 1)}
    keyframes = {name: probe_keyframe(Path(path)) for name, path in keyframe_paths.items() if path is not None}
    soundtrack = None if request.soundtrack is None else probe_audio("soundtrack", Path(request.soundtrack))
    if request.music is not None:
        probe_audio("music", Path(request.music))

    base_video, latents_path, mask = None, None, None
    if (clip_path := request.source if request.upscale else request.extend) and is_latents_file(Path(clip_path)):
        latents_path = Path(clip_path)
        check_input_file(latents_path, limits.MAX_LATENTS_BYTES)
    elif base_path := request.extend or request.source:
        base_video = probe_video("extend" if request.extend else "source", Path(base_path))
        _check_base_duration(request, base_video)
        mask = None if request.mask is None else _probe_mask(Path(request.mask), base_video)
    return ProbedInputs(keyframes, soundtrack, base_video, latents_path, mask)


def probe_video(field: str, path: Path, max_seconds: int = limits.MAX_LONG_SECONDS) -> MediaInfo:
    info = probe_media(path)
    if info.kind != "video":
        raise InputError(f"{info.name} is {_KIND_PHRASES[info.kind]}, and {field} takes a video; choose another file.")
    if (info.duration or 0) * FPS > geometry.round_frames_up(max_seconds * FPS) + FPS:
        raise make_too_long_error(info, max_seconds)
    return info


def make_too_long_error(info: MediaInfo, max_seconds: int) -> InputError:
    return InputError(f"{info.name} is longer than {max_seconds} s; cut out the part that you need.")


def probe_audio(field: str, path: Path) -> MediaInfo:
    info = probe_media(path)
    if info.audio_stream_index is None:
        raise InputError(f"{info.name} has no audio, so it cannot be the {field}; choose another file.")
    return info


def _probe_mask(path: Path, video: MediaInfo) -> MediaInfo:
    info = probe_media(path)
    if info.kind != "image":
        raise InputError(f"{info.name} is not an image; give the mask as one, white where the video is regenerated.")
    if get_kept_fraction(info.size, video.size) < _MIN_MASK_COVERAGE:
        message = "The mask is {}x{} and the source is {}x{}; give the mask the source's aspect ratio."
        raise InputError(message.format(*info.size, *video.size))
    return info


def _check_base_duration(request: Request, video: MediaInfo) -> None:
    """Reject a video that is clearly too long. Counting frames is slow, so it is left for a video near a limit."""
    duration = video.duration or 0
    min_duration, max_seconds = duration - _DURATION_TOLERANCE, limits.MAX_LONG_SECONDS
    if request.extend and min_duration + request.duration > max_seconds:
        raise InputError(
            f"{video.name} would be extended past the limit of {max_seconds} s; add less, or extend its end."
        )
    start, end = request.retake or (0, duration)
    if request.source and not request.upscale and min(end, min_duration) - start > limits.MAX_SECONDS:
        raise InputError(
            f"{video.name} lasts {duration:.1f} s, too long to change at once; "
            f"cut it to {limits.MAX_SECONDS} s, or give a retake of a few seconds."
        )


def has_keyframes(request: Request) -> bool:
    return bool(request.first_frame or request.last_frame or request.keyframes)


def select_references(
    references: Sequence[Reference], ref_size: str, output_size: Size, allow_audio_only: bool = False
) -> list[MediaSelection]:
    """Read and check the references' headers, and choose the size of each."""
    infos = [probe_media(Path(reference.path)) for reference in references]
    kind_counts = Counter(info.kind for info in infos)
    for kind, count in kind_counts.items():
        if count > (max_count := limits.MAX_REFERENCES_BY_KIND[kind]):
            raise InputError(f"There are {count} {kind} references; keep at most {max_count}.")
    if set(kind_counts) == {"audio"} and not allow_audio_only:
        raise InputError(
            f"{infos[0].name} is an audio file, which cannot be a reference alone; add an image, a video or a keyframe."
        )
    return [_select_reference(*pair, ref_size, output_size) for pair in zip(infos, references, strict=True)]


def _select_reference(info: MediaInfo, reference: Reference, ref_size: str, output_size: Size) -> MediaSelection:
    if reference.start and info.duration is not None and reference.start >= info.duration:
        raise InputError(f"{info.name} ends at {info.duration:.2f} s, before its start time; start earlier.")
    if info.kind == "audio":
        if not reference.sound:
            raise InputError(
                f"{info.name} is an audio file with its sound switched off; switch it on or remove the file."
            )
        return MediaSelection(info, (0, 0), start=reference.start, use_audio=True)
    if info.kind == "image" and reference.start:
        raise InputError(f"{info.name} is an image, which has no start time; set its start to 0.")
    width, height = info.size
    if min(width, height) < GRID:
        raise InputError(f"{info.name} is only {width}x{height}; use a reference of at least {GRID} pixels a side.")
    if max(width, height) > (aspect := limits.MAX_ASPECT) * min(width, height):
        raise InputError(f"{info.name} is {width}x{height}; crop it to an aspect ratio from 1:{aspect} to {aspect}:1.")
    is_full_size, area = ref_size == "full", output_size[0] * output_size[1]
    size = get_full_reference_size(info.size, info.kind) if is_full_size else shrink_to_area(info.size, area)
    use_audio = reference.sound and info.audio_stream_index is not None
    return MediaSelection(info, size, not is_full_size, reference.start, use_audio)


def count_min_reference_tokens(selection: MediaSelection, num_clip_frames: int) -> int:
    """Return a lower bound, from its header, on the tokens that a reference adds."""
    info, (width, height) = selection.info, selection.size
    if info.kind == "image":
        return 2 * geometry.count_video_tokens(1, height, width)  # as vision tokens of the prompt, and as latents
    num_frames = min(int(((info.duration or 0) - selection.start) * FPS), num_clip_frames)
    return geometry.count_video_tokens(
        geometry.round_frames_down(max(num_frames, limits.MIN_REFERENCE_FRAMES)), height, width
    )
