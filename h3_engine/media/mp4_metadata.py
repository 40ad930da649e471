"""The settings tag of an mp4: versioned JSON with the settings that generate the video again.

Version 1 has a clip's `_VERSION_1_KEYS`. Version 2 adds the other Request fields, each only if it was set. Version 3
is a stream: `prompt`, `canvas`, `seed`, `loras` and `stream`. Version 4 has either layout. Since mp4s get shared, it
has `FILE_PLACEHOLDER` for each file name and, unless the request has `embed_prompt`, null for each prompt.
"""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.geometry import FPS
from h3_engine.media.containers import open_container
from h3_engine.schema.constraints import get_frame_count, validate_request
from h3_engine.schema.options import Option, get_options
from h3_engine.schema.request import FileSeconds, Lora, PromptChange, Request, Shot, StreamRequest
from h3_engine.schema.resolution import Size, parse_canvas
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.schema.validators import validate_integer, validate_path, validate_text, validate_value
from h3_engine.utils.paths import check_input_file, get_display_name

FORMAT, VERSION = "h3-studio-settings", 4
FILE_PLACEHOLDER = "(file)"
TAG = "comment"  # the tag that editors and upload sites are most likely to preserve
_COMMON_KEYS = ("prompt", "canvas", "seed", "loras")
_VERSION_1_KEYS = (*_COMMON_KEYS, "first_frame", "last_frame", "references", "ref_size", "duration", "preset", "steps")

_FileFormatter = Callable[[Path | str], str]


def make_clip_settings(
    request: Request, size: Size, seed: int, preset: str, steps: int, *, keep_file_names: bool = False
) -> dict[str, Any]:
    """Return the settings of a validated request, with the values that planning resolved in place of defaults."""
    # An extension and a storyboard round their duration differently, so theirs is stored as requested.
    is_rounded = not (request.extend or request.source or request.storyboard)
    duration = get_frame_count(request) / FPS if is_rounded else request.duration
    request = replace(request, canvas="{}x{}".format(*size), duration=duration, seed=seed, preset=preset, steps=steps)
    settings = _serialize_request(request, keep_file_names)
    return {
        option.name: settings[option.name]
        for option in get_options(Request)
        if option.name in _VERSION_1_KEYS or _is_stored(option, request)
    }


def make_stream_settings(
    request: StreamRequest, size: Size, seed: int, config: StreamConfig, *, keep_file_names: bool = False
) -> dict[str, Any]:
    settings = _serialize_request(replace(request, canvas="{}x{}".format(*size), seed=seed), keep_file_names)
    stream = {option.name: settings[option.name] for option in _get_stream_options()}
    return {key: settings[key] for key in _COMMON_KEYS} | {"stream": stream | {"recipe": asdict(config)}}


def serialize_settings(settings: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **settings}, allow_nan=False)


def has_settings(path: Path) -> bool:
    """Return whether `path` is an mp4 with a settings tag of any version."""
    return _read_tag(path) is not None


def read_settings(path: Path | str) -> dict[str, Any]:
    """Return the settings in an mp4. The tag is untrusted, so values are validated and unknown keys are dropped."""
    path = validate_path("The mp4", path)
    name = get_display_name(path)
    check_input_file(path, limits.MAX_FILE_BYTES)
    if (stored := _read_tag(path)) is None:
        raise InputError(f"{name} carries no settings; use an mp4 that was made here and not re-encoded since.")
    try:
        version = validate_integer("version", stored["version"], 1, 2**31)
        if version <= VERSION:
            has_prompts = version < 4 or stored["prompt"] is not None
            if not has_prompts:  # validation requires them
                stored = _map_prompts(stored, lambda _: "A prompt.")
            return (_validate_stream_settings if "stream" in stored else _validate_clip_settings)(stored, has_prompts)
    except (InputError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{name} carries damaged settings; enter them by hand.") from error
    raise InputError(f"{name} carries settings of version {version}, newer than {VERSION}; update to read them.")


def _read_tag(path: Path) -> dict[str, Any] | None:
    try:
        with open_container(path) as container:
            stored = json.loads(container.metadata.get(TAG, ""))
    except (ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) and stored.get("format") == FORMAT else None


def _validate_clip_settings(stored: dict[str, Any], has_prompts: bool) -> dict[str, Any]:
    options = [
        option
        for option in get_options(Request)
        if option.name in _VERSION_1_KEYS or (option.is_stored and option.name in stored)
    ]
    request = validate_request(Request(**_deserialize_fields(options, stored), embed_prompt=has_prompts))
    steps = validate_integer("steps", request.steps, 1, limits.MAX_STEPS)
    preset = validate_text("preset", request.preset)
    return make_clip_settings(request, *_get_size_and_seed(request), preset, steps, keep_file_names=True)


def _validate_stream_settings(stored: dict[str, Any], has_prompts: bool) -> dict[str, Any]:
    common_options = [option for option in get_options(StreamRequest) if option.name in _COMMON_KEYS]
    stream = stored["stream"]
    stream_options = [option for option in _get_stream_options() if option.name in stream]
    values = _deserialize_fields(common_options, stored) | _deserialize_fields(stream_options, stream)
    # The request's limits do not apply to these two: prompts sent to a running stream are stored as well.
    duration = validate_value(FileSeconds, values.pop("duration"), "duration")
    changes = validate_value(tuple[PromptChange, ...], values.pop("prompt_changes"), "prompt_changes")
    request = replace(
        validate_value(StreamRequest, values), duration=duration, prompt_changes=changes, embed_prompt=has_prompts
    )
    config = validate_value(StreamConfig, stream["recipe"])
    return make_stream_settings(request, *_get_size_and_seed(request), config, keep_file_names=True)


def _get_size_and_seed(request: Request | StreamRequest) -> tuple[Size, int]:
    """Return the resolved values, which a tag must have although a request may leave them as None."""
    return parse_canvas(request.canvas)[0], validate_integer("seed", request.seed, 0, limits.MAX_SEED)


def _get_stream_options() -> list[Option]:
    """Return the options that are stored under "stream" but outside its "recipe"."""
    excluded_keys = {*_COMMON_KEYS, *asdict(StreamConfig())}
    return [option for option in get_options(StreamRequest) if option.is_stored and option.name not in excluded_keys]


def _is_stored(option: Option, request: Request | Shot) -> bool:
    return option.is_stored and getattr(request, option.name) != option.default


def _serialize_request(request: Request | StreamRequest, keep_file_names: bool) -> dict[str, Any]:
    settings = _serialize_fields(request, get_display_name if keep_file_names else lambda _: FILE_PLACEHOLDER)
    return settings if request.embed_prompt else _map_prompts(settings, lambda _: None)


def _map_prompts(value: Any, convert: Callable[[Any], Any], key: str = "") -> Any:
    """Return the JSON `value` with `convert` applied to its prompts at any depth."""
    if isinstance(value, dict):
        return {name: _map_prompts(item, convert, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_prompts(item, convert, key) for item in value]
    return convert(value) if key.endswith(("prompt", "prompts")) else value


def _serialize_shot(shot: Shot, format_file: _FileFormatter) -> dict[str, Any]:
    settings = _serialize_fields(shot, format_file)
    return {option.name: settings[option.name] for option in get_options(Shot) if _is_stored(option, shot)}


def _serialize_fields(request: Request | StreamRequest | Shot, format_file: _FileFormatter) -> dict[str, Any]:
    def serialize_item(option: Option, item: Any) -> dict[str, Any]:
        entry = {field.name: value for field in option.item_fields if (value := getattr(item, field.name)) is not None}
        if option.file_field is None:
            return entry
        file = entry.pop(option.file_field)
        return {"name": file if isinstance(item, Lora) and _is_hub_lora(item) else format_file(file)} | entry

    def serialize_value(option: Option) -> Any:
        value = getattr(request, option.name)
        if option.is_nested:
            return [_serialize_shot(shot, format_file) for shot in value]
        if option.item_fields:
            return [serialize_item(option, item) for item in value]
        if option.is_file and value is not None:
            return format_file(value)
        return list(value) if isinstance(value, tuple) else value

    return {option.name: serialize_value(option) for option in get_options(type(request))}


def _deserialize_fields(options: list[Option], stored: dict[str, Any]) -> dict[str, Any]:
    """Invert `_serialize_fields`. Raise KeyError or TypeError if the structure is wrong."""

    def deserialize_item(option: Option, entry: Any) -> Any:
        names = [field.name for field in option.item_fields if field.default is not None or field.name in entry]
        values = {name: entry["name" if name == option.file_field else name] for name in names}
        return Lora(**values, from_visitor=True) if option.value_type is Lora else values

    values = {option.name: stored[option.name] for option in options}
    for option in options:
        if option.is_nested:
            values[option.name] = [
                _deserialize_fields([each for each in get_options(Shot) if each.name in entry], entry)
                for entry in values[option.name]
            ]
        elif option.item_fields:
            values[option.name] = [deserialize_item(option, entry) for entry in values[option.name]]
    return values


def _is_hub_lora(lora: Lora) -> bool:
    """Return whether the source is a Hub id and not a local file. Untrusted text is not looked up on disk."""
    source = lora.source
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)+", source, re.ASCII):
        return False
    return lora.from_visitor or not Path(source).exists()
