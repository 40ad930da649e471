"""Converts stored settings to the values of a form: those of an mp4, or of a saved storyboard."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from h3_engine.media.mp4_metadata import FILE_PLACEHOLDER
from h3_engine.schema.request import Request
from h3_engine.schema.shots import get_shot_requests
from h3_studio.ui.controls import CONTROLS, Control, Controls, Tab
from h3_studio.ui.previews import describe_file

Values = dict[str, Any]
MakeFile = Callable[[Any], Any]


def restore_settings(settings: Mapping[str, Any]) -> tuple[Tab, Values]:
    """Return the tab and the values for an mp4's `settings`. Each input file becomes a value that waits for it."""
    if stream := settings.get("stream"):
        return "stream", _format_values(
            CONTROLS["stream"], {**settings, **stream, **stream["recipe"]}, _make_missing_file
        )
    if settings.get("storyboard"):
        return "storyboard", _format_storyboard(settings, _make_missing_file)
    start, end = settings.get("retake") or (None, None)
    fields = {
        **settings,
        "action": _get_action(settings),
        "video": settings.get("extend") or settings.get("source"),
        "retake_start": start,
        "retake_end": end,
        "duration": settings["duration"] if settings.get("extend") else round(settings["duration"], 2),
    }
    return "clip", _format_values(CONTROLS["clip"], fields, _make_missing_file)


def restore_storyboard(request: Request) -> Values:
    """The page has no seed for the whole film, so each shot gets the one that planning would give it."""
    pairs = zip(request.storyboard, get_shot_requests(request), strict=True)
    request = replace(request, storyboard=tuple(replace(shot, seed=shot_request.seed) for shot, shot_request in pairs))
    return _format_storyboard(asdict(request), lambda path: describe_file(Path(path)))


def _get_action(settings: Mapping[str, Any]) -> str:
    if not settings.get("source"):
        return "extend" if settings.get("extend") else "new"
    actions = {"upscale": "upscale", "new_sound": "new_sound", "strength": "restyle"}
    return next((action for name, action in actions.items() if settings.get(name)), "retake")


def _make_missing_file(name: str) -> dict[str, str]:
    """Only settings of versions 1 to 3 have file names."""
    # The user has the mp4, not the saved latents that the server used instead of it.
    return {"name": "" if name == FILE_PLACEHOLDER else re.sub(r"^(h3-[\d-]+)\.safetensors$", r"\1.mp4", name)}


def _format_storyboard(fields: Mapping[str, Any], make_file: MakeFile) -> Values:
    """The page has no length for the whole film, so each shot gets its own."""
    shots = [
        {"duration": fields["duration"], **{name: value for name, value in shot.items() if value is not None}}
        for shot in fields["storyboard"]
    ]
    return _format_values(CONTROLS["storyboard"], {**fields, "storyboard": shots}, make_file)


def _format_values(controls: Controls, fields: Mapping[str, Any], make_file: MakeFile) -> Values:
    """A field that is absent or None is left out, so that its control has its default."""
    values = {}
    for name, control in controls.items():
        # A row of an mp4's settings has its file under "name".
        value = fields.get(control.field_name, fields.get("name", "") if name in ("file", "source") else None)
        if value is not None:
            values[name] = _format_value(control, value, make_file)
    return values


def _format_value(control: Control, value: Any, make_file: MakeFile) -> Any:
    if control.kind == "list":
        rows = ({"prompt": row} if isinstance(row, str | None) else row for row in value)
        return [_format_values(control.items, row, make_file) for row in rows]
    if control.kind == "seeds":
        return list(map(str, value))
    if control.kind == "file":
        is_hub_id = control.name == "source" and isinstance(value, str) and "/" in value
        return value if is_hub_id else make_file(value)
    if control.kind != "number":
        return value
    text = str(value).removesuffix(".0")
    return "" if text == control.placeholder else text
