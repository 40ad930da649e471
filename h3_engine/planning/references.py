"""Decodes keyframes and references, with a warning for everything that is left out."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import FPS, SAMPLE_RATE, round_frames_down
from h3_engine.media.media_info import MediaInfo
from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.planning.input_reader import DECODING_READER, InputReader
from h3_engine.planning.preflight import MediaSelection
from h3_engine.schema.resolution import Size, get_crop_warnings

_MIN_TRAINED_SECONDS = 2  # of one reference
_MAX_TRAINED_SECONDS = 15  # of all references of one kind


def load_image(selection: MediaSelection, reader: InputReader) -> tuple[np.ndarray, list[str]]:
    """Return a uint8 RGB image (height, width, 3) and warnings."""
    info = selection.info
    warnings = _get_crop_warnings(selection)
    if info.is_animated:
        warnings.append(f"{info.name} has several frames, and only the first is used.")
    return reader.read_image(info, selection.size, selection.crop), warnings


def load_keyframe(info: MediaInfo, size: Size, margins: Size, reader: InputReader) -> tuple[np.ndarray, list[str]]:
    """Return an image of `size` and warnings. It is padded by `margins`, as in `InputReader.read_frame_range`."""
    x, y = margins
    image, warnings = load_image(MediaSelection(info, (size[0] - 2 * x, size[1] - 2 * y)), reader)
    return (np.pad(image, [(y, y), (x, x), (0, 0)], "edge") if x or y else image), warnings


def load_reference(
    selection: MediaSelection, num_frames: int, number: int = 1, reader: InputReader = DECODING_READER
) -> tuple[ReferenceCondition, list[str]]:
    """Return reference `number`, trimmed to a clip of `num_frames` frames, and warnings."""
    info = selection.info
    max_samples = int(num_frames / FPS * SAMPLE_RATE)  # where diffusers trims, so that it would trim no further
    if info.kind == "image":
        image, warnings = load_image(selection, reader)
        return ReferenceCondition(number, "image", image[None], None), warnings
    if info.kind == "audio":
        waveform, has_more = reader.read_audio(info, selection.start, max_samples)
        warnings = _check_duration(selection, waveform.shape[1] / SAMPLE_RATE, limits.MIN_AUDIO_SECONDS, has_more)
        return ReferenceCondition(number, "audio", None, waveform), warnings

    frames, has_more = reader.read_frames(info, selection.start, num_frames, selection.size, selection.crop)
    warnings = _get_crop_warnings(selection)
    warnings += _check_duration(selection, len(frames) / FPS, limits.MIN_REFERENCE_FRAMES / FPS, has_more)
    if (num_encoded := round_frames_down(len(frames))) < len(frames):
        warnings.append(f"Of the {len(frames)} frames of {info.name}, the first {num_encoded} (17n + 5) are encoded.")
    if not selection.use_audio:
        return ReferenceCondition(number, "video", frames, None), warnings

    waveform, has_more_audio = reader.read_audio(info, selection.start, max_samples)
    if not waveform.size:
        warnings.append(f"{info.name} has no audio in the part that is used, so it gets no <Audio> label.")
    elif has_more_audio and not has_more:
        warnings.append(f"The audio of {info.name} is cut to the clip's length.")
    return ReferenceCondition(number, "video", frames, waveform if waveform.size else None), warnings


def get_reference_labels(references: Sequence[ReferenceCondition]) -> tuple[tuple[str, ...], ...]:
    """Return the prompt's labels for each reference. A video with audio has two, such as <Video 1> and <Audio 1>."""
    counts: Counter[str] = Counter()
    labels = []
    for reference in references:
        nouns = {"image": ["Picture"], "video": ["Video"], "audio": []}[reference.kind]
        if reference.waveform is not None:
            nouns.append("Audio")
        counts.update(nouns)
        labels.append(tuple(f"<{noun} {counts[noun]}>" for noun in nouns))
    return tuple(labels)


def get_total_duration_warnings(references: Sequence[ReferenceCondition]) -> list[str]:
    total_seconds = {"video": 0.0, "audio": 0.0}
    for reference in references:
        if reference.kind == "video" and reference.frames is not None:
            total_seconds["video"] += len(reference.frames) / FPS
        elif reference.waveform is not None:
            total_seconds["audio"] += reference.waveform.shape[1] / SAMPLE_RATE
    return [
        f"The {kind} references total {seconds:.1f} s, and the model is made for at most {_MAX_TRAINED_SECONDS} s."
        for kind, seconds in total_seconds.items()
        if seconds > _MAX_TRAINED_SECONDS + 0.1
    ]


def _get_crop_warnings(selection: MediaSelection) -> list[str]:
    return get_crop_warnings(selection.info.name, selection.info.size, selection.size) if selection.crop else []


def _check_duration(selection: MediaSelection, seconds: float, min_seconds: float, has_more: bool) -> list[str]:
    """Raise if the decoded `seconds` are below `min_seconds`. Otherwise return warnings."""
    name, start = selection.info.name, selection.start
    if seconds < min_seconds:
        actual = f"has {seconds:.2f} s left after its start at {start:g} s" if start else f"lasts {seconds:.2f} s"
        hint = "start earlier" if start else "use a longer one"
        raise InputError(f"{name} {actual}, too short for a reference, which needs {min_seconds:.2f} s; {hint}.")
    if has_more:
        return [f"{name} is trimmed to the clip's length: only {start:g} s to {start + seconds:.2f} s of it is used."]
    if seconds < _MIN_TRAINED_SECONDS - 0.05:
        return [
            f"{name} gives {seconds:.2f} s, and the model is made for references of {_MIN_TRAINED_SECONDS} s or more."
        ]
    return []
