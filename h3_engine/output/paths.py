"""Checks a request's output paths, before any GPU time is spent."""

from itertools import product
from pathlib import Path

from h3_engine.errors import InputError
from h3_engine.media.mp4_metadata import has_settings
from h3_engine.planning.latents_file import check_latents_path, has_saved_latents
from h3_engine.schema.request import Request, StreamRequest
from h3_engine.schema.serialization import check_not_an_input, get_variation_paths
from h3_engine.utils.paths import check_replaceable, check_writable, get_display_name


def check_output_paths(
    request: Request | StreamRequest, output: Path | str | None, latents: Path | str | None = None
) -> None:
    """Raise InputError unless every variation's mp4 and latents paths are writable, distinct and not inputs.

    A path that exists must be an earlier output of the same kind.
    """
    if latents is not None and isinstance(request, Request) and request.storyboard:
        raise InputError("A storyboard's shots have no common latents to save; leave out the latents file.")
    num_variations = request.variations if isinstance(request, Request) else 1
    clip_paths, latents_paths = (
        [] if path is None else get_variation_paths(Path(path), num_variations) for path in (output, latents)
    )
    for path in (*clip_paths, *latents_paths):
        check_not_an_input(request, path, get_display_name(path))
        check_writable(path)
    if output is not None and Path(output).suffix.lower() not in ("", ".mp4"):
        name = get_display_name(output)
        raise InputError(
            f"{name} would be an mp4 file, the only container offered; end its name in .mp4.", param="output"
        )
    for latents_path, clip_path in product(latents_paths, clip_paths):
        check_latents_path(latents_path, clip_path)
    for path in clip_paths:
        check_replaceable(path, has_settings, "a clip that was generated here")
    for path in latents_paths:
        check_replaceable(path, has_saved_latents, "a file of saved latents")
