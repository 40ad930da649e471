"""Translates the fields of OpenAI's, vLLM-Omni's and SGLang's video APIs into a request's own."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from h3_engine.errors import InputError
from h3_engine.geometry import FPS, GRID
from h3_engine.limits import MAX_CANVAS_SIDE, MAX_LONG_SECONDS
from h3_engine.media.probe import probe_media
from h3_engine.plan.plans import PlanSummary
from h3_engine.schema.options import Option, get_options
from h3_engine.schema.request import Request
from h3_engine.schema.validators import make_unknown_key_error, make_value_error, validate_integer
from h3_studio.api.gradio_schema import (
    CLIP_API,
    UPSAMPLE_DESCRIPTION,
    get_main_key,
    make_item_properties,
    parse_upsample,
)
from h3_studio.api.uploads import is_file_data
from h3_studio.api.video_body import wrap_list

_OPTIONS = {option.name: option for option in get_options(Request)}
_ALIASES = {
    "seconds": "duration",
    "duration_seconds": "duration",
    "size": "canvas",
    "num_inference_steps": "steps",
    "num_outputs_per_prompt": "variations",
    **{option.api_name: name for name, option in _OPTIONS.items() if option.api_name != name},
}
_NESTED_KEYS = ("extra_body", "extra_params", "target")  # objects whose keys count as fields
_REFERENCE_KEYS = ("image_reference", "video_reference", "audio_reference")
_ASSERTED_KEYS = ("task", "flow_shift", "audio_flow_shift")  # they follow from the other fields, and must agree
_KEYFRAME_FIELDS = {0: "first_frame", -1: "last_frame"}
_DEFAULT_SHORT_EDGE = 544
_OTHER_FIELDS = {
    "model": "Ignored: a server has one model.",
    "width": "With height, the canvas.",
    "height": "With width, the canvas.",
    "aspect_ratio": "W:H. With short_edge, the canvas.",
    "short_edge": "The canvas's shorter side in pixels.",
    "num_frames": "The duration in frames, at 24 a second.",
    "input_reference": "A file: the first frame, or a reference if task is ref2va.",
    "input_references": "Files: keyframes at frame_indices, or references if task is ref2va.",
    "frame_indices": "For each of input_references, 0 for the first frame or -1 for the last.",
    "conditions": "SGLang's list of {uri, role, type, frame_index, start_time_seconds}. Each uri is a data URL.",
    "lora": "One or more {path, scale}, where path is a Hub id or a file.",
    **dict.fromkeys(_REFERENCE_KEYS, "References."),
    **dict.fromkeys(_NESTED_KEYS, "An object with more fields."),
    **dict.fromkeys(_ASSERTED_KEYS, "Follows from the other fields. The request is rejected if it differs."),
}
_FILE_SCHEMA = {
    "description": 'A file part, a data URL, {"part": NAME} for another file part, or {"id": ID} for a finished video.',
    "anyOf": [{"type": "string", "format": "binary"}, {"type": "object"}],
}

TEXT_KEYS = {"model", "size", *(name for name, option in _OPTIONS.items() if option.value_type is str)}


@dataclass(frozen=True)
class VideoRequest:
    request: Request
    rewrite_prompt: bool
    asserted_values: dict[str, Any]
    keys: dict[str, str]  # the client's key, by field name

    def add_error_param(self, error: InputError) -> InputError:
        """Return `error` with the client's key for the field that caused it, or for the file that it names."""
        names = (
            name
            for name, option in _OPTIONS.items()
            if any(Path(file).name in str(error) for file in option.list_files(self.request))
        )
        name = error.param or next(names, None)
        return InputError(str(error), code=error.code, param=name and self.keys.get(name, name))

    def check_asserted_values(self, summary: PlanSummary) -> None:
        sampling = summary.sampling
        actual_values = {"task": summary.mode, "flow_shift": sampling.video_shift}
        for key, value in self.asserted_values.items():
            if value != (actual := actual_values.get(key, sampling.audio_shift)):
                raise make_value_error(key, value, f"this request has {actual}, so give that or omit it", key)


def parse_video_request(body: dict[str, Any]) -> VideoRequest:
    """Return the validated request of `body`, whose files are file objects."""
    fields = _Fields()
    fields.add_all(body)
    asserted_values = {key: fields.values.pop(key) for key in _ASSERTED_KEYS if key in fields.values}
    fields.values.pop("model", None)
    _translate_duration(fields)
    _translate_files(fields, asserted_values.get("task"))
    _translate_loras(fields)
    short_edge = _translate_canvas(fields)
    arguments = {_OPTIONS[name].api_name if name in _OPTIONS else name: value for name, value in fields.values.items()}
    try:
        request = CLIP_API.parse_request(arguments)
    except InputError as error:
        raise fields.rename_error(error) from None
    if short_edge is not None:
        request = replace(request, canvas=_format_canvas(_find_aspect_ratio(request), short_edge))
    return VideoRequest(request, parse_upsample(arguments), asserted_values, fields.keys)


def make_body_schema() -> dict[str, Any]:
    """Return the JSON schema of the body, for the OpenAPI document."""
    properties = {name: _make_option_schema(option) for name, option in _OPTIONS.items()}
    properties["upsample"] = {"type": "boolean", "description": UPSAMPLE_DESCRIPTION}
    properties |= {alias: {"description": f"Another name for {name}."} for alias, name in _ALIASES.items()}
    properties |= {name: {"description": description} for name, description in _OTHER_FIELDS.items()}
    return {"type": "object", "properties": properties}


def _make_option_schema(option: Option) -> dict[str, Any]:
    schema: dict[str, Any]
    if option.is_nested:
        properties = {each.name: _make_option_schema(each) for each in get_options(option.value_type)}
        schema = {"anyOf": [_FILE_SCHEMA, {"type": "array", "items": {"type": "object", "properties": properties}}]}
    elif option.item_fields:
        properties = make_item_properties(option)
        item_schema = {"type": "object", "properties": properties | {get_main_key(option): _FILE_SCHEMA}}
        schema = {"type": "array", "items": {"anyOf": [item_schema, _FILE_SCHEMA]}}
    else:
        schema = _FILE_SCHEMA if option.is_file else TypeAdapter(option.annotation).json_schema()
    return schema | {"description": option.description}


class _Fields:
    """The values by their own names, and the key under which the client gave each."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.keys: dict[str, str] = {}

    def add_all(self, obj: dict[str, Any]) -> None:
        for key, value in obj.items():
            if value is None:
                continue
            if key not in _NESTED_KEYS:
                self.add_value(_ALIASES.get(key, key), value, key)
            elif isinstance(value, dict):
                self.add_all(value)
            else:
                raise make_value_error(key, value, "give an object", key)

    def add_value(self, name: str, value: Any, key: str) -> None:
        if name not in (*_OPTIONS, "upsample", *_OTHER_FIELDS):
            raise InputError(str(make_unknown_key_error(key, list(_OPTIONS))), code="unknown_key", param=key[:40])
        if self.values.setdefault(name, value) != value:
            message = f"{self.keys[name]} and {key} both set {name}; remove one of them."
            raise InputError(message, code="conflicting_fields", param=key)
        self.keys[name] = key

    def extend_list(self, name: str, items: list[Any], key: str) -> None:
        if items:
            self.values[name] = [*wrap_list(self.values.get(name, [])), *items]
            self.keys[name] = key

    def rename_error(self, error: InputError) -> InputError:
        """Return `error` with the client's key as its `param`, and with this API's way of sending a file."""
        name = _ALIASES.get(error.param or "", error.param or "")
        key, message = self.keys.get(name, error.param), str(error)
        if error.code == "not_an_upload":
            message = f"{key} is not a file; send a file part or a data URL. This server reads no paths and no URLs."
        return InputError(message, code=error.code, param=key)


def _translate_duration(fields: _Fields) -> None:
    if isinstance(seconds := fields.values.get("duration"), str):  # OpenAI's is a string
        with suppress(ValueError):
            fields.values["duration"] = float(seconds)
    if (frame_count := fields.values.pop("num_frames", None)) is not None:
        frame_count = validate_integer("num_frames", frame_count, 1, (MAX_LONG_SECONDS + 1) * FPS)
        fields.add_value("duration", frame_count / FPS, "num_frames")


def _translate_canvas(fields: _Fields) -> int | None:
    """Set the canvas. If its aspect ratio is to follow the first keyframe, return the short edge instead."""
    width, height, ratio, short_edge = (
        fields.values.pop(key, None) for key in ("width", "height", "aspect_ratio", "short_edge")
    )
    if width is not None or height is not None:
        sides = [
            validate_integer(key, side, 1, MAX_CANVAS_SIDE) for key, side in [("width", width), ("height", height)]
        ]
        fields.add_value("canvas", "{}x{}".format(*sides), "width")
    if ratio in (None, "auto") and short_edge is None:
        return None
    short_edge = validate_integer("short_edge", short_edge or _DEFAULT_SHORT_EDGE, 1, MAX_CANVAS_SIDE)
    if ratio in (None, "auto"):
        if "canvas" not in fields.values:
            return short_edge
        raise InputError("short_edge and size both set canvas; remove one.", code="conflicting_fields", param="size")
    if not (match := re.fullmatch(r"([1-9]\d{0,3}):([1-9]\d{0,3})", str(ratio))):
        raise make_value_error("aspect_ratio", ratio, "give auto, or W:H such as 16:9", "aspect_ratio")
    fields.add_value("canvas", _format_canvas(int(match[1]) / int(match[2]), short_edge), "aspect_ratio")
    return None


def _find_aspect_ratio(request: Request) -> float:
    keyframe = request.first_frame or request.last_frame
    width, height = probe_media(Path(keyframe)).size if keyframe else (16, 9)
    return width / height if height else 16 / 9


def _format_canvas(aspect_ratio: float, short_edge: int) -> str:
    """Round the long side down to the grid, as 1344x768 is for 16:9."""
    long_edge = math.floor(short_edge * max(aspect_ratio, 1 / aspect_ratio) / GRID) * GRID
    return f"{long_edge}x{short_edge}" if aspect_ratio >= 1 else f"{short_edge}x{long_edge}"


def _translate_files(fields: _Fields, task: object) -> None:
    for key in ("input_reference", "input_references"):
        files = wrap_list(fields.values.pop(key, []))
        if task == "ref2va":
            fields.extend_list("references", files, key)
        elif files:
            indices = wrap_list(fields.values.pop("frame_indices", list(_KEYFRAME_FIELDS)[: len(files)]))
            if len(indices) != len(files):
                raise InputError(f"{key} has {len(files)} files; give an index for each, or task ref2va.", param=key)
            for file, index in zip(files, indices, strict=True):
                _add_keyframe(fields, file, index, key)
    if "frame_indices" in fields.values:
        raise InputError("frame_indices has no keyframes in input_references; remove it.", param="frame_indices")
    for key in _REFERENCE_KEYS:
        fields.extend_list("references", wrap_list(fields.values.pop(key, [])), key)
    for condition in wrap_list(fields.values.pop("conditions", [])):
        _check_keys("conditions", condition, ("uri", "role", "type", "frame_index", "start_time_seconds"))
        if condition.get("role") == "keyframe":
            _add_keyframe(fields, condition.get("uri"), condition.get("frame_index"), "conditions")
        elif condition.get("role") == "reference":
            reference = {"file": condition.get("uri"), "start": condition.get("start_time_seconds")}
            fields.extend_list("references", [reference | {"sound": condition.get("type") != "video"}], "conditions")
        else:
            raise make_value_error(
                "A condition's role", condition.get("role"), "use keyframe or reference", "conditions"
            )


def _add_keyframe(fields: _Fields, file: Any, index: object, key: str) -> None:
    if not isinstance(index, int) or index not in _KEYFRAME_FIELDS:
        raise make_value_error("A frame index", index, "give 0 or -1, or use keyframes for other times", key)
    fields.add_value(_KEYFRAME_FIELDS[index], file or "", key)


def _translate_loras(fields: _Fields) -> None:
    for lora in wrap_list(fields.values.pop("lora", [])):
        if isinstance(lora, dict) and not is_file_data(lora):
            _check_keys("lora", lora, ("name", "path", "scale"))
            lora = {get_main_key(_OPTIONS["loras"]): lora.get("path"), "scale": lora.get("scale")}
        fields.extend_list("loras", [lora], "lora")


def _check_keys(field: str, item: Any, known_keys: tuple[str, ...]) -> None:
    if not isinstance(item, dict):
        raise make_value_error(f"An item of {field}", item, "give an object", field)
    for key in sorted(item.keys() - set(known_keys)):
        raise InputError(str(make_unknown_key_error(key, known_keys, field)), code="unknown_key", param=field)
