"""Decodes the inputs that lie on a request's timeline: the soundtrack, and the video to extend or edit."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from h3_engine.errors import InputError
from h3_engine.geometry import (
    CHUNK_FRAMES,
    FPS,
    GRID,
    OVERLAP_FRAMES,
    SAMPLES_PER_LATENT,
    count_audio_latents,
    count_audio_samples,
    count_overlap_audio_latents,
    get_frames_per_latent,
)
from h3_engine.media.mask import MASK_THRESHOLD
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.mixing import slice_waveform
from h3_engine.plan.conditions import (
    Condition,
    OverlapCondition,
    SavedLatentsCondition,
    SoundtrackCondition,
    SourceVideoCondition,
    VideoOverlapCondition,
)
from h3_engine.plan.plans import PassthroughVideo
from h3_engine.planning.input_reader import InputReader
from h3_engine.planning.preflight import ProbedInputs
from h3_engine.planning.soundtrack import get_dialogue_warnings, load_soundtrack, slice_soundtrack
from h3_engine.planning.timeline import Timeline, get_retake_range
from h3_engine.schema.events import Latents
from h3_engine.schema.request import Request
from h3_engine.schema.resolution import Size, get_crop_warnings, get_margins, parse_named_size, parse_output_size


@dataclass(frozen=True)
class TimelineInputs:
    conditions: list[list[Condition]]  # per window
    warnings: list[str] = field(default_factory=list)
    passthrough: PassthroughVideo | None = None


def load_timeline_inputs(
    request: Request, timeline: Timeline, size: Size, inputs: ProbedInputs, latents: Latents | None, reader: InputReader
) -> TimelineInputs:
    """Return each window's overlap, source video and soundtrack. `latents` are the saved latents to extend."""
    soundtrack = None
    warnings = list[str]()
    if inputs.soundtrack is not None:
        soundtrack, warnings = load_soundtrack(
            inputs.soundtrack, request.soundtrack_start, timeline.num_request_frames, reader
        )
    if soundtrack is not None or request.keep_sound:
        warnings += get_dialogue_warnings([request.prompt, *request.window_prompts])
    video, num_frames = inputs.base_video, timeline.num_base_frames
    if video is not None and request.source is not None:
        edit = _load_edit_inputs(request, timeline, size, video, soundtrack, inputs.mask, reader)
        return replace(edit, warnings=warnings + edit.warnings)

    first_overlap: OverlapCondition | None = None
    passthrough = None
    if latents is not None:
        first_overlap = SavedLatentsCondition(size, count_overlap_audio_latents(timeline.windows[0].start), latents)
    elif video is not None:
        warnings += _get_conversion_warnings(request, video, size)
        waveform = load_video_audio(video, 0, count_audio_samples(num_frames), reader)
        first_overlap = _load_video_overlap(video, num_frames, waveform, size, reader)
        passthrough = PassthroughVideo(video, num_frames, waveform, range(num_frames, num_frames), first_overlap.label)

    per_window: list[list[Condition]] = []
    for index, window in enumerate(timeline.windows):
        overlap = None if index else first_overlap
        if overlap is None and window.start:  # it continues the previous window or shot
            overlap = OverlapCondition(size, count_overlap_audio_latents(window.start))
        window_audio = None if soundtrack is None else slice_soundtrack(soundtrack, timeline.origin, window, index + 1)
        per_window.append([condition for condition in (overlap, window_audio) if condition is not None])
    return TimelineInputs(per_window, warnings, passthrough)


def load_video_audio(video: MediaInfo, start: float, num_samples: int, reader: InputReader) -> np.ndarray:
    """Return exactly `num_samples` samples of a video's audio from `start` seconds, padded with silence."""
    if video.audio_stream_index is None:
        return np.zeros((2, num_samples), np.float32)
    return slice_waveform(reader.read_audio(video, start, num_samples)[0], 0, num_samples)


def get_source_margins(request: Request, video: MediaInfo | None, size: Size) -> Size:
    """Return the columns and rows of padding at each edge of a source `video`. Only `upscale` has any."""
    return (0, 0) if video is None else get_margins(video.size, size, _get_crop_size(request, size))


def _can_copy_video_stream(request: Request, video: MediaInfo) -> bool:
    """Return whether the request changes only the audio, so that the mp4 can have the source's own video stream."""
    changes_frames = request.canvas or request.output_size or request.output_duration
    return request.new_sound and not changes_frames and video.is_mp4_compatible


def _get_crop_size(request: Request, size: Size) -> Size:
    """Return a size with the aspect ratio that the video is cropped to: the canvas's, or for `upscale` the mp4's."""
    if not request.upscale:
        return size
    return parse_output_size(request.output_size) if request.output_size else parse_named_size(request.canvas) or size


def _get_conversion_warnings(request: Request, video: MediaInfo, size: Size) -> list[str]:
    warnings = get_crop_warnings(video.name, video.size, _get_crop_size(request, size))
    if video.frame_rate and abs(video.frame_rate - FPS) > 0.1:
        warnings.append(f"{video.name} is converted from {video.frame_rate:.4g} to {FPS} frames per second.")
    if math.prod(size) < 0.9 * math.prod(video.size):
        warnings.append(
            "{} is scaled from {}x{} to {}x{}; set canvas to keep more.".format(video.name, *video.size, *size)
        )
    return warnings


def _load_video_overlap(
    video: MediaInfo, num_frames: int, waveform: np.ndarray, size: Size, reader: InputReader
) -> VideoOverlapCondition:
    start = num_frames - OVERLAP_FRAMES
    frames = reader.read_frame_range(video, range(start, num_frames), size)
    if video.audio_stream_index is None:
        return VideoOverlapCondition(size, 0, frames, None)
    num_audio_latents = count_overlap_audio_latents(0)
    overlap_waveform = slice_waveform(waveform, count_audio_samples(start), num_audio_latents * SAMPLES_PER_LATENT)
    return VideoOverlapCondition(size, num_audio_latents, frames, overlap_waveform)


def _load_edit_inputs(
    request: Request,
    timeline: Timeline,
    size: Size,
    video: MediaInfo,
    soundtrack: np.ndarray | None,
    mask: MediaInfo | None,
    reader: InputReader,
) -> TimelineInputs:
    """A `soundtrack` replaces the audio of the whole source."""
    num_frames, start = timeline.num_base_frames, -timeline.origin
    if soundtrack is None:
        waveform = load_video_audio(video, 0, count_audio_samples(num_frames), reader)
    else:
        waveform = slice_waveform(soundtrack, 0, count_audio_samples(num_frames))
    conditions, warnings = _load_edit_conditions(request, timeline, size, video, waveform, mask, reader)
    if not (copies_stream := _can_copy_video_stream(request, video)):
        warnings = _get_conversion_warnings(request, video, size) + warnings
    replaced_range = range(start, start + len(timeline.windows[0].output_range))
    label = SourceVideoCondition.label
    passthrough = PassthroughVideo(video, num_frames, waveform, replaced_range, label, copies_stream)
    return TimelineInputs([conditions], warnings, passthrough)


def _load_edit_conditions(
    request: Request,
    timeline: Timeline,
    size: Size,
    video: MediaInfo,
    waveform: np.ndarray,
    mask: MediaInfo | None,
    reader: InputReader,
) -> tuple[list[Condition], list[str]]:
    """Return the source video and the audio of an edit's only window, and warnings."""
    (window,) = timeline.windows
    offset = -timeline.origin  # the source's frame at which the window starts
    num_frames = timeline.num_output_frames
    mask_image = None
    spatial_mask = np.ones((size[1] // GRID, size[0] // GRID), bool)
    if mask is not None:
        mask_image = reader.read_mask(mask, size)
        pixel_mask = mask_image.max(axis=2) > MASK_THRESHOLD
        spatial_mask = pixel_mask.reshape(len(spatial_mask), GRID, -1, GRID).any(axis=(1, 3))
        if not spatial_mask.any():
            raise InputError(f"{mask.name} has no white within the canvas; paint the region to regenerate white.")

    # `start` and `end` are the retake in the window's frames. At the source's end, it includes the window's padding.
    retake = get_retake_range(request, num_frames)
    start = retake.start - offset
    end = window.num_frames if retake.stop == num_frames else retake.stop - offset
    boundaries = np.cumsum([0, *get_frames_per_latent(window.num_frames)])
    latent_starts, latent_ends = boundaries[:-1], boundaries[1:]
    time_mask = (latent_ends > start) & (latent_starts < end) & (not request.new_sound)  # True is regenerated
    if time_mask.any():  # widen the retake to whole latents
        start, end = int(latent_starts[time_mask][0]), int(latent_ends[time_mask][-1])

    audio_mask = np.ones(len(window.audio_range), bool)  # True is kept
    keeps_audio = request.keep_sound
    if keeps_audio is None:
        keeps_audio = request.upscale or any(each is not None for each in (mask, request.strength, request.soundtrack))
    if not keeps_audio:
        audio_mask[count_audio_latents(start) : count_audio_latents(end)] = False
    window_waveform = slice_waveform(waveform, count_audio_samples(offset), (len(audio_mask) + 1) * SAMPLES_PER_LATENT)

    length = len(window.output_range)
    margins = get_source_margins(request, video, size)
    frames = reader.read_frame_range(video, range(offset, offset + length), size, window.num_frames - length, margins)
    conditions = [
        SourceVideoCondition(frames, time_mask, spatial_mask, request.strength or 1.0, mask_image),
        SoundtrackCondition(1, window_waveform, audio_mask),
    ]
    return conditions, _get_edit_warnings(request, timeline, range(offset + start, min(offset + end, num_frames)))


def _get_edit_warnings(request: Request, timeline: Timeline, regenerated_range: range) -> list[str]:
    warnings, num_frames = [], timeline.num_output_frames
    if request.retake is not None:
        times = regenerated_range.start / FPS, regenerated_range.stop / FPS
        if max(abs(actual - requested) for actual, requested in zip(times, request.retake, strict=True)) > 0.5 / FPS:
            warnings.append("The retake runs from {:.2f} s to {:.2f} s, in whole latents of the source.".format(*times))
    if offset := -timeline.origin:
        warnings.append(f"The model sees the source from {offset / FPS:.2f} s on, so the prompt's times start there.")
    if request.duration != Request.duration and abs(request.duration * FPS - num_frames) > CHUNK_FRAMES:
        warnings.append(f"duration is not used: the clip is as long as its source, {num_frames / FPS:.2f} s.")
    return warnings
