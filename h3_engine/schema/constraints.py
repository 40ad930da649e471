"""Validates a complete request: each field, then the rules that involve several fields. Opens no file."""

import secrets
from dataclasses import replace
from typing import Annotated, cast

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import FPS, round_frames_up
from h3_engine.schema.request import DefaultSeconds, Request, StreamRequest, label_shot_errors, make_seconds_range
from h3_engine.schema.resolution import parse_canvas
from h3_engine.schema.shots import get_shot_requests
from h3_engine.schema.validators import make_value_error, validate_prompt, validate_value

_EDIT_FIELDS = ("retake", "mask", "strength", "new_sound")
_CONFLICTS = {
    ("extend", "source"): "one continues a video and the other edits it",
    ("extend", "first_frame"): "an extension starts where its video ends",
    ("source", "window_prompts"): "a source is edited in one window",
    ("new_sound", "soundtrack"): "one generates the audio and the other supplies it",
    **{
        ("new_sound", name): "new_sound keeps the frames unchanged"
        for name in ("mask", "strength", "first_frame", "last_frame", "keyframes")
    },
    **{("storyboard", name): "each shot has its own" for name in ("first_frame", "last_frame", "keyframes")},
    **{
        ("storyboard", name): "shots are generated from their prompts"
        for name in ("extend", "source", "window_prompts")
    },
    ("storyboard", "variations"): "another take of a shot is another seed",
    **{("upscale", name): "upscale takes a clip of one window" for name in ("extend", "window_prompts", "storyboard")},
    **{("upscale", name): "upscale edits nothing" for name in (*_EDIT_FIELDS, "keep_sound")},
}
_REQUIRED_FIELDS = {
    "soundtrack_start": "soundtrack",
    "keep_sound": "source",
    "music_gain": "music",
    "music_start": "music",
}


def validate_request[R: Request | StreamRequest](request: R) -> R:
    """Return `request` with every field converted to its declared type, or raise InputError."""
    request = validate_value(type(request), request)
    if request.seed == limits.RANDOM_SEED:
        has_shots = isinstance(request, Request) and request.storyboard  # their default seed is 0, not a random one
        request = cast(R, replace(request, seed=_sample_seed() if has_shots else None))
    return cast(R, _validate_clip(request) if isinstance(request, Request) else _validate_prompt_changes(request))


def get_frame_count(request: Request | StreamRequest) -> int:
    """Return `request.duration` in frames, rounded up to 17n + 5. Raise InputError if a clip's is out of range.

    The duration is first rounded to the nearest frame, so that a reported 5.17 s gives 124 frames again.
    """
    seconds = request.duration
    if isinstance(request, Request):
        max_seconds = limits.MAX_LONG_SECONDS
        tolerance = (round_frames_up(max_seconds * FPS) + 0.49) / FPS - max_seconds
        seconds_range = make_seconds_range(limits.MIN_SECONDS, max_seconds, tolerance)
        seconds = validate_value(Annotated[float, seconds_range], seconds, "duration")
    return round_frames_up(round(seconds * FPS))


def resolve_seed(request: Request | StreamRequest) -> int:
    """Return the request's seed, or a random one if it has none."""
    return _sample_seed() if request.seed is None else request.seed


def _sample_seed() -> int:
    return secrets.randbits(31)


def _validate_clip(request: Request) -> Request:
    if not request.storyboard:
        validate_prompt(request.prompt)
    _check_combinations(request)
    get_frame_count(request)
    if request.seed is not None and request.seed + request.variations - 1 > limits.MAX_SEED:
        message = f"seed leaves no room for {request.variations} variations; choose a smaller one."
        raise InputError(message, code="invalid_value", param="seed")
    num_prompts = 1 + len(request.window_prompts)
    is_per_prompt = isinstance(request.duration, DefaultSeconds) and not request.output_duration
    duration = min(request.duration * num_prompts, limits.MAX_LONG_SECONDS) if is_per_prompt else request.duration
    request = replace(request, duration=float(duration))
    return _validate_storyboard(request) if request.storyboard else _cover_output_duration(request)


def _cover_output_duration(request: Request) -> Request:
    """Make `duration` long enough for `output_duration`. Planning does that for an extension."""
    if request.output_duration is None or request.source is not None:
        return request
    min_seconds = limits.MIN_SECONDS if request.duration == Request.duration else request.duration
    return replace(
        request, duration=float(min_seconds if request.extend else max(min_seconds, request.output_duration))
    )


def _validate_storyboard(request: Request) -> Request:
    """Check every shot's request. Return `request` with the canvas that any shot names."""
    shots = tuple(
        replace(shot, seed=_sample_seed()) if shot.seed == limits.RANDOM_SEED else shot for shot in request.storyboard
    )
    request = replace(request, storyboard=shots)
    canvases = list(filter(None, [request.canvas, *(shot.canvas for shot in request.storyboard)]))
    for number, (shot, shot_request) in enumerate(zip(request.storyboard, get_shot_requests(request), strict=True), 1):
        with label_shot_errors(number):
            validate_request(shot_request)
            if shot.canvas is not None and parse_canvas(shot.canvas)[0] != parse_canvas(canvases[0])[0]:
                raise make_value_error("canvas", shot.canvas, f"all shots share one, which is {canvases[0]}")
            if shot.transition == "continue" and number == 1:
                raise InputError("transition is continue, but no shot precedes it; make it a cut.")
            if shot.transition == "continue" and shot.first_frame is not None:
                message = "a continuation starts where the previous shot ends; remove first_frame, or make it a cut."
                raise InputError(message, code="conflicting_fields")
            if shot.soundtrack is not None and request.soundtrack is not None:
                raise InputError("it has a soundtrack, and so does the film; remove one.", code="conflicting_fields")
    return replace(request, canvas=next(iter(canvases), None))


def _check_combinations(request: Request) -> None:
    def is_set(name: str) -> bool:
        return getattr(request, name) != getattr(Request, name)

    for (first, second), reason in _CONFLICTS.items():
        if is_set(first) and is_set(second):
            message = f"{first} and {second} cannot be used together, since {reason}; remove one of them."
            raise InputError(message, code="conflicting_fields", param=second)
    for name, required_name in _REQUIRED_FIELDS.items():
        if is_set(name) and not is_set(required_name):
            message = f"{name} has no effect without {required_name}; add that, or remove {name}."
            raise InputError(message, code="missing_field", param=required_name)
    if request.keep_sound is not None and (request.new_sound or request.soundtrack is not None):
        message = (
            f"{'new_sound' if request.new_sound else 'soundtrack'} replaces the audio of source; remove keep_sound."
        )
        raise InputError(message, code="conflicting_fields", param="keep_sound")
    edits = list(filter(is_set, _EDIT_FIELDS))
    if edits and request.source is None:
        message = f"{edits[0]} needs a video to change; give one as source."
        raise InputError(message, code="missing_field", param="source")
    if request.source is not None and not (edits or request.upscale):
        message = "source is given with nothing to change in it; add retake, mask, strength, new_sound or upscale."
        raise InputError(message, code="missing_field", param="source")


def _validate_prompt_changes(request: StreamRequest) -> StreamRequest:
    """Check that every prompt change lies within the stream, and sort them by time."""
    end_seconds = get_frame_count(request) / FPS
    hint = f"give a number of seconds from 0 to {end_seconds:.2f}, where the stream ends"
    for number, change in enumerate(request.prompt_changes, 1):
        if change.seconds > end_seconds:
            raise make_value_error(f"The time of prompt change {number}", change.seconds, hint, "prompt_changes")
    return replace(request, prompt_changes=tuple(sorted(request.prompt_changes, key=lambda change: change.seconds)))
