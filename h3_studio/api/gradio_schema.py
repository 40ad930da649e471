"""The arguments of the Gradio endpoints, derived from the request schema, and their conversion to requests."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, replace
from typing import Any

from gradio import FileData
from pydantic import StrictBool, TypeAdapter

from h3_engine.errors import InputError
from h3_engine.lora.sources import from_hub_id
from h3_engine.schema.constraints import validate_request
from h3_engine.schema.options import Option, get_options
from h3_engine.schema.request import Lora, Request, StreamRequest, label_shot_errors
from h3_engine.schema.serialization import merge_storyboard, read_storyboard
from h3_engine.schema.storyboard_file import SHOTS_KEY
from h3_engine.schema.validators import make_unique_dict, make_unknown_key_error, make_value_error, validate_value
from h3_studio.api.uploads import get_upload_path, is_file_data

UPSAMPLE_DESCRIPTION = "Rewrites the prompt into the format that H3 was trained on. Use it for free-form text."


@dataclass(frozen=True)
class ApiSchema[R: (Request, StreamRequest)]:
    """The arguments of the endpoints that take a `request_type`. Values arrive as JSON and may be of any type."""

    request_type: type[R]
    leading_names: tuple[str, ...]  # these come first; the other fields follow in the request's order

    @property
    def options(self) -> dict[str, Option]:
        return {option.api_name: option for option in get_options(self.request_type)}

    @property
    def argument_names(self) -> list[str]:
        return list(dict.fromkeys([*self.leading_names, *self.options]))

    @property
    def signature(self) -> inspect.Signature:
        """What Gradio reads the arguments' names and types from. All but a required `prompt` default to None."""
        annotations = {name: _get_api_type(option) for name, option in self.options.items()} | {"upsample": bool}
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        optional_parameters: list[inspect.Parameter] = [
            inspect.Parameter(name, kind, default=None, annotation=annotations[name] | None)
            for name in self.argument_names[1:]
        ]
        prompt_default = inspect.Parameter.empty if self.options["prompt"].default is MISSING else None
        prompt = inspect.Parameter("prompt", kind, default=prompt_default, annotation=str)
        return inspect.Signature([prompt, *optional_parameters])

    @property
    def description(self) -> str:
        """The docstring section from which Gradio takes the descriptions for its API page and the MCP tools."""
        descriptions = {name: _describe_option(option) for name, option in self.options.items()}
        descriptions["upsample"] = UPSAMPLE_DESCRIPTION
        return "\nArgs:\n" + "".join(f"    {name}: {descriptions[name]}\n" for name in self.argument_names)

    def bind_arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """Return positional `values` by argument name."""
        return dict(self.signature.bind(*values).arguments)

    def parse_request(self, arguments: Mapping[str, Any]) -> R:
        """Return the validated request. An argument that is missing or None has its default."""
        if unknown_names := arguments.keys() - set(self.argument_names):
            raise TypeError(f"unknown API arguments: {sorted(unknown_names)}")
        storyboard = arguments.get("storyboard")
        values: dict[str, Any] = {} if storyboard else {"prompt": None}
        for name, option in self.options.items():
            if arguments.get(name) is not None and not option.is_nested:
                values[option.name] = _parse_value(option, arguments[name])
        request: Any = self.request_type(**values)
        if storyboard:
            request = merge_storyboard(_parse_storyboard(storyboard), validate_value(Request, request))
        return validate_request(request)


# Scripts written for other H3 Spaces pass these eight by position.
CLIP_API = ApiSchema(
    Request, ("prompt", "image_path", "last_image_path", "canvas", "duration", "steps", "seed", "upsample")
)
STREAM_API = ApiSchema(
    StreamRequest, ("prompt", "canvas", "duration", "seed", "steps", "loras", "opening", "prompt_changes")
)


def parse_upsample(arguments: Mapping[str, Any]) -> bool:
    """Return `upsample`, the one API argument that is not a request field."""
    value = arguments.get("upsample")
    return bool(value) if value in (None, 0, 1) else validate_value(StrictBool, value, "upsample")


def get_item_keys(option: Option) -> dict[str, str]:
    """Map the API's keys of a list item to the item's field names. The API calls a `path` "file"."""
    return {"file" if field.name == "path" else field.name: field.name for field in option.item_fields}


def get_main_key(option: Option) -> str:
    """Return the key of a list item's file or, if it has none, of its prompt. A bare value stands for that key."""
    return next(key for key, name in get_item_keys(option).items() if name == (option.file_field or "prompt"))


def make_item_properties(option: Option) -> dict[str, Any]:
    """Return the JSON schema of each key of a list item."""
    field_types = {field.name: field.type for field in option.item_fields}
    return {key: TypeAdapter(field_types[name]).json_schema() for key, name in get_item_keys(option).items()}


def _has_time(option: Option) -> bool:
    return any(field.name == "seconds" and field.default is MISSING for field in option.item_fields)


def _get_api_type(option: Option) -> Any:
    if option.is_nested:
        return list[dict] | FileData | dict
    if option.value_type is Lora:
        return list[str | FileData | dict]
    if option.item_fields:
        return list[dict] if _has_time(option) else list[FileData | dict]
    if option.is_list:
        return list[str]
    if option.is_file:
        return FileData
    if option.choices:
        return str
    return option.value_type if option.value_type in (str, int, float, bool) else list[float]


def _describe_option(option: Option) -> str:
    if option.is_nested:
        return f"{option.description} Each is {{{', '.join(each.name for each in get_options(option.value_type))}}}."
    if not option.item_fields:
        return option.description
    bare_value = "" if _has_time(option) else f"its {get_main_key(option)} alone, or "
    return f"{option.description} Each is {bare_value}{{{', '.join(get_item_keys(option))}}}."


def get_options_by_alias(fields_type: type) -> dict[str, Option]:
    """Return the options by every name that a storyboard may use: that of Python, of a batch line, or of the API."""
    options = get_options(fields_type)
    return {
        alias: option
        for option in options
        for alias in ((SHOTS_KEY,) if option.is_nested else (option.name, option.key, option.api_name))
    }


def _parse_storyboard(value: Any) -> Request:
    """Parse an uploaded storyboard file, a list of shots, or an object that has them under "shots"."""
    if is_file_data(value):
        return read_storyboard(get_upload_path("storyboard", value, "storyboard"), is_upload=True)
    document = {SHOTS_KEY: value} if isinstance(value, list) else value
    if not isinstance(document, dict) or not document.get(SHOTS_KEY):
        raise make_value_error("storyboard", value, "give a list of shots, or upload its file", "storyboard")
    return _parse_fields(Request, document)


def _parse_fields(fields_type: type, obj: Any) -> Any:
    if not isinstance(obj, dict):
        raise make_value_error("The shot", obj, 'write an object such as {"prompt": "..."}')
    options = get_options_by_alias(fields_type)
    for key in obj.keys() - options.keys():
        raise make_unknown_key_error(key, list(dict.fromkeys(option.name for option in options.values())))
    pairs = [(options[key].name, _parse_value(options[key], value)) for key, value in obj.items() if value is not None]
    return validate_value(fields_type, make_unique_dict(pairs))


def _parse_shot(option: Option, number: int, item: Any) -> Any:
    with label_shot_errors(number):
        return _parse_fields(option.value_type, item)


def _parse_value(option: Option, value: Any) -> Any:
    if option.is_file:
        return get_upload_path(option.api_name, value, option.name)
    if option.max_items is None:
        return value
    items = value if isinstance(value, list) else [value]
    option.max_items.check_length(items, SHOTS_KEY if option.is_nested else option.api_name)
    if option.is_nested:
        return [_parse_shot(option, number, item) for number, item in enumerate(items, 1)]
    return [_parse_item(option, item) for item in items] if option.item_fields else items


def _parse_item(option: Option, item: Any) -> Any:
    field_names, main_key = get_item_keys(option), get_main_key(option)
    name = getattr(option.value_type, "error_name", f"A {option.name.removesuffix('s').replace('_', ' ')}")
    entry = item if isinstance(item, dict) and not is_file_data(item) else {main_key: item}
    if unknown_keys := entry.keys() - field_names.keys():
        message = f"{name} has the unknown key {min(unknown_keys)[:40]!r}; use {', '.join(field_names)}."
        raise InputError(message, code="unknown_key", param=option.name)
    if _has_time(option) and entry.get("seconds") is None:
        message = f'{name} has no time; give each as {{"seconds": ..., "{main_key}": ...}}.'
        raise InputError(message, code="missing_field", param=option.name)

    values = {field_names[key]: value for key, value in entry.items() if value is not None}
    main_value = entry.get(main_key)
    if option.value_type is Lora and isinstance(main_value, str):
        return replace(from_hub_id(main_value, values.get("scale", 1.0)), audio_scale=values.get("audio_scale"))
    values[field_names[main_key]] = get_upload_path(name, main_value, option.name) if option.file_field else main_value
    return option.value_type(**values)
