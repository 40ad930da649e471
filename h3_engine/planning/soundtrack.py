"""Decodes a locked soundtrack, and carries it through retakes and extensions of a video that was made with it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import (
    CHUNK_FRAMES,
    FPS,
    OVERLAP_FRAMES,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    Window,
    count_audio_samples,
)
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.mixing import compute_correlation, slice_waveform
from h3_engine.media.mp4_metadata import read_settings
from h3_engine.plan.conditions import SoundtrackCondition
from h3_engine.planning.input_reader import InputReader
from h3_engine.planning.latents_file import read_soundtrack_end
from h3_engine.planning.preflight import ProbedInputs
from h3_engine.planning.timeline import Timeline
from h3_engine.prompting.dialogue import find_untagged_speech
from h3_engine.schema.request import Request
from h3_engine.utils.paths import get_display_name

_MIN_CORRELATION = 0.7  # of a video's audio with a soundtrack that it carries, after AAC and with music under it
_MAX_COMPARED_SECONDS = 15


def read_base_settings(request: Request) -> dict[str, Any]:
    """Return the settings with which the video to extend or edit was made. They are empty for any other video."""
    try:
        return read_settings(path) if (path := request.extend or request.source) else {}
    except InputError:
        return {}


def resolve_soundtrack_fields(
    request: Request, inputs: ProbedInputs, timeline: Timeline, reader: InputReader
) -> tuple[Request, list[str]]:
    """Return `request` with the defaults of `keep_sound` and `soundtrack_start` resolved, and warnings.

    The mp4's settings record both, so the soundtrack also survives the next retake or extension.
    """
    if inputs.latents_path is not None and request.extend is not None:
        return _resolve_start_after_latents(request, inputs.latents_path, inputs.soundtrack)
    if (video := inputs.base_video) is None:
        return request, []
    settings = read_base_settings(request)
    has_soundtrack = bool(settings.get("soundtrack") or settings.get("keep_sound"))
    if request.source is not None:
        is_kept = has_soundtrack and request.keep_sound is None and not request.new_sound
        return (replace(request, keep_sound=True) if is_kept else request), []
    if inputs.soundtrack is None:
        return request, [_format_discontinuity_warning(video.name, None)] if has_soundtrack else []
    if request.soundtrack_start is not None or video.audio_stream_index is None:
        return request, []

    base_seconds = timeline.num_base_frames / FPS
    candidates = [(0.0, base_seconds)]  # (start in the soundtrack, seconds at the video's end that it covers)
    if settings.get("soundtrack"):
        seconds = _get_added_seconds(settings, base_seconds) if settings.get("extend") else base_seconds
        candidates.insert(0, (settings.get("soundtrack_start") or 0.0, seconds))
    for start, seconds in candidates:
        compared = min(seconds, base_seconds, _MAX_COMPARED_SECONDS)
        num_samples = round(compared * SAMPLE_RATE)
        actual, expected = (
            slice_waveform(reader.read_audio(info, end - compared, num_samples)[0], 0, num_samples)
            for info, end in ((video, base_seconds), (inputs.soundtrack, start + seconds))
        )
        correlation = compute_correlation(actual, expected)
        if has_soundtrack if correlation is None else correlation >= _MIN_CORRELATION:
            return replace(request, soundtrack_start=start + seconds), []
    return request, [_format_discontinuity_warning(video.name, inputs.soundtrack)] if has_soundtrack else []


def get_soundtrack_end(request: Request, windows: Sequence[Window]) -> tuple[Path, float] | None:
    """Return the soundtrack of a new clip or an extension, and the time in it at which `windows` end."""
    if request.soundtrack is None or request.source is not None:
        return None
    origin = 0 if request.extend is None else windows[0].start + OVERLAP_FRAMES
    num_frames = windows[-1].start + windows[-1].num_frames - origin
    return Path(request.soundtrack), (request.soundtrack_start or 0) + num_frames / FPS


def _resolve_start_after_latents(
    request: Request, latents_path: Path, soundtrack: MediaInfo | None
) -> tuple[Request, list[str]]:
    if request.soundtrack_start is not None:
        return request, []
    has_soundtrack, end_seconds = read_soundtrack_end(latents_path, None if soundtrack is None else soundtrack.path)
    if end_seconds is not None:
        return replace(request, soundtrack_start=end_seconds), []
    warning = _format_discontinuity_warning(get_display_name(latents_path), soundtrack)
    return request, [warning] if has_soundtrack else []


def _format_discontinuity_warning(base_name: str, soundtrack: MediaInfo | None) -> str:
    if soundtrack is None:
        return f"{base_name} was made with a soundtrack, which stops at its end; give soundtrack to continue it."
    return (
        f"{base_name} does not end with {soundtrack.name}, so that soundtrack plays from its beginning; "
        "set soundtrack_start to change this."
    )


def load_soundtrack(
    info: MediaInfo, start: float | None, num_frames: int, reader: InputReader
) -> tuple[np.ndarray, list[str]]:
    """Return the audio for up to `num_frames` frames from `start` seconds, and warnings."""
    waveform, has_more = reader.read_audio(info, start or 0, count_audio_samples(num_frames))
    seconds, clip_seconds = waveform.shape[1] / SAMPLE_RATE, num_frames / FPS
    if seconds < (min_seconds := limits.MIN_AUDIO_SECONDS):
        if start:
            message = f"{info.name} has {seconds:.2f} s of audio after {start:.2f} s; give an earlier soundtrack_start."
            raise InputError(message, param="soundtrack_start")
        raise InputError(f"{info.name} gives {seconds:.2f} s of audio; use a soundtrack of {min_seconds} s or more.")
    if has_more:
        return waveform, [f"The soundtrack {info.name} is cut to the clip's length, {clip_seconds:.2f} s."]
    if seconds < clip_seconds - CHUNK_FRAMES / FPS:
        return waveform, [
            f"The soundtrack {info.name} ends at {seconds:.2f} s, and the clip goes on to {clip_seconds:.2f} s."
        ]
    return waveform, []


def slice_soundtrack(
    waveform: np.ndarray, origin: int, window: Window, window_number: int
) -> SoundtrackCondition | None:
    """Return the part in `window` of a soundtrack that starts at frame `origin`. The model generates the rest."""
    latent_starts = np.array(window.audio_range) * SAMPLES_PER_LATENT - count_audio_samples(origin)
    mask = (latent_starts + SAMPLES_PER_LATENT > 0) & (latent_starts < waveform.shape[1])
    if not mask.any():
        return None
    window_waveform = slice_waveform(waveform, latent_starts[0], (len(mask) + 1) * SAMPLES_PER_LATENT)
    return SoundtrackCondition(window_number, window_waveform, mask)


def get_dialogue_warnings(prompts: Iterable[str]) -> list[str]:
    """Return a warning if any of the prompts of a clip with a locked soundtrack has dialogue."""
    if not any("<d>" in prompt or find_untagged_speech(prompt) for prompt in prompts):
        return []
    return [
        "The prompt has dialogue, but the soundtrack replaces the generated audio, so only speech in that file is "
        "heard; to put music under dialogue, use --music instead."
    ]


def _get_added_seconds(settings: dict[str, Any], total_seconds: float) -> float:
    """Return the length of the part that the extension with these settings added."""
    return min(math.ceil(round(settings["duration"] * FPS) / CHUNK_FRAMES) * CHUNK_FRAMES / FPS, total_seconds)
