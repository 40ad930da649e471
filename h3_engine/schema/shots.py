"""Expands a storyboard into one clip request per shot."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import Any

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import FPS
from h3_engine.schema.options import get_options
from h3_engine.schema.request import DEFAULT_SECONDS, Request, Shot

# These apply to the assembled film, so a shot's request has their defaults.
_FILM_FIELDS = ("storyboard", "soundtrack", "soundtrack_start", "music", "music_gain", "music_start", "output_size")


def get_shot_seconds(request: Request, shot: Shot) -> float:
    return shot.duration or request.duration or DEFAULT_SECONDS


def get_shot_end_frames(request: Request) -> list[int]:
    """Return the frame of the film at which each shot ends. `output_duration` moves the last."""
    end_frames = list(accumulate(round(get_shot_seconds(request, shot) * FPS) for shot in request.storyboard))
    if request.output_duration is not None:
        last_start = end_frames[-2] if len(end_frames) > 1 else 0
        end_frames[-1] = round(request.output_duration * FPS)
        if end_frames[-1] - last_start < limits.MIN_OUTPUT_SECONDS * FPS:
            raise InputError(
                f"output_duration is {request.output_duration:g} s, and the last shot starts at "
                f"{last_start / FPS:.2f} s; shorten or remove a shot.",
                param="output_duration",
            )
    if (seconds := end_frames[-1] / FPS) > limits.MAX_LONG_SECONDS:
        message = f"The shots last {seconds:.1f} s, over the limit of {limits.MAX_LONG_SECONDS} s; shorten them."
        raise InputError(message, param="storyboard")
    return end_frames


def get_shot_requests(request: Request) -> list[Request]:
    """Return each shot's request, with the shared fields filled in.

    Its `output_duration` counts from the last cut, as that of an extension counts from the start of the video.
    """
    requests = []
    prompt_counts = Counter[str]()
    cut_frame = 0
    end_frames = get_shot_end_frames(request)
    for shot, start_frame, end_frame in zip(request.storyboard, [0, *end_frames], end_frames, strict=False):
        cut_frame = start_frame if shot.transition == "cut" else cut_frame
        values: dict[str, Any] = {name: getattr(Request, name) for name in _FILM_FIELDS}
        for option in get_options(Shot):
            if hasattr(request, option.name) and (value := getattr(shot, option.name)) is not None:
                values[option.name] = (*getattr(request, option.name), *value) if option.is_list else value
        # The default seed does not depend on the shot's index, so that reordering keeps the cache valid.
        default_seed = ((request.seed or 0) + prompt_counts[shot.prompt]) % (limits.MAX_SEED + 1)
        prompt_counts[shot.prompt] += 1
        values |= {
            "prompt": "\n".join(filter(None, [request.prompt, shot.prompt])),
            "seed": default_seed if shot.seed is None else shot.seed,
            "duration": get_shot_seconds(request, shot),
            "output_duration": (end_frame - cut_frame) / FPS,
        }
        requests.append(replace(request, **values))
    return requests
