"""Parses requests from JSON objects whose keys are the command line's options, and names their output files."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from h3_engine.errors import InputError
from h3_engine.schema.options import Option, get_options, list_input_files
from h3_engine.schema.request import Lora, Request, Shot, StreamRequest, label_shot_errors
from h3_engine.schema.storyboard_file import SHOTS_KEY, extract_archive, is_archive, read_document
from h3_engine.schema.validators import (
    FilePath,
    make_unique_dict,
    make_unknown_key_error,
    make_value_error,
    validate_lora_scale,
    validate_path,
    validate_prompt,
    validate_text,
    validate_value,
)
from h3_engine.utils.paths import get_display_name

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def parse_request(obj: object, base_directory: Path, request_type: type = Request) -> Any:
    """Return a `request_type` with each field validated. Relative paths start at `base_directory`."""
    values = normalize_keys(obj, [option.key for option in get_options(request_type)])
    parser = _FieldParser(base_directory)
    if not isinstance(values.get("storyboard", []), list):
        storyboard = read_storyboard(resolve_path("storyboard", values.pop("storyboard"), base_directory))
        return merge_storyboard(storyboard, parser.parse_fields(values, request_type))
    request = parser.parse_fields(values, request_type)
    if not values.get("storyboard"):
        validate_prompt(values.get("prompt"))
    return request


def read_storyboard(path: Path | str, *, is_upload: bool = False) -> Request:
    """Return the request in a storyboard file. An archive is extracted to a directory that is deleted at exit.

    With `is_upload`, an archive is extracted beside `path` instead, and no file elsewhere may be named.
    """
    path = validate_path("storyboard", path)
    name = get_display_name(path)
    if is_archive(path):
        directory = path.parent
        if not is_upload:
            directory = Path(tempfile.mkdtemp(prefix="h3-storyboard-"))
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
        path = extract_archive(path, directory)
    document = read_document(path)
    if not isinstance(document, dict) or not isinstance(document.get(SHOTS_KEY), list) or not document[SHOTS_KEY]:
        raise InputError(f"{name} has no shots; give it a list named {SHOTS_KEY}.", param="storyboard")
    values = normalize_keys(document, [SHOTS_KEY if each.is_nested else each.key for each in get_options(Request)])
    values["storyboard"] = values.pop(SHOTS_KEY)
    return _FieldParser(path.parent, is_upload).parse_fields(values, Request)


def merge_storyboard(storyboard: Request, overrides: Request) -> Request:
    """Return `storyboard` with the fields that `overrides` sets. Its lists, such as references, are appended."""
    values: dict[str, Any] = {}
    for option in get_options(Request):
        if (value := getattr(overrides, option.name)) != option.default:
            values[option.name] = (*getattr(storyboard, option.name), *value) if option.is_list else value
    return replace(storyboard, **values)


def load_storyboard_field(request: Request) -> Request:
    """If `request.storyboard` is a path, return the file's request with the other fields of `request` applied."""
    path: Any = request.storyboard
    if isinstance(path, bytes | bytearray) or hasattr(path, "read"):
        path = validate_value(FilePath, path, "storyboard")
    if not isinstance(path, str | os.PathLike):
        return request
    return merge_storyboard(read_storyboard(Path(path)), validate_value(Request, replace(request, storyboard=())))


def parse_lora(text: object) -> Lora:
    """Parse FILE[:SCALE[:AUDIO_SCALE]]. FILE is a Hub id unless such a file exists."""
    return _FieldParser(Path()).parse_lora(text)


@dataclass(frozen=True)
class _FieldParser:
    base_directory: Path
    is_confined: bool = False  # whether only the files directly in `base_directory` may be named

    def parse_fields(self, obj: object, fields_type: type) -> Any:
        options = {option.key: option for option in get_options(fields_type)}
        values = dict[str, Any]()
        for key, value in normalize_keys(obj, list(options)).items():
            option = options[key]
            if option.is_list:
                items = value if isinstance(value, list) else [value]
                values[option.name] = [self._parse_item(option, item, number) for number, item in enumerate(items, 1)]
            else:
                values[option.name] = self._resolve_file(key, value) if option.is_file else value
        return validate_value(fields_type, values)

    def parse_lora(self, text: object) -> Lora:
        source = validate_text("lora", text)
        scale = 1.0
        audio_scale = None
        if match := re.fullmatch(rf"(.+?):({_NUMBER})(?::({_NUMBER}))?", source):
            source, scale = match[1], validate_lora_scale(float(match[2]))
            audio_scale = validate_lora_scale(float(match[3]), "A LoRA's audio scale") if match[3] else None
        if self.is_confined:
            path, is_file = self.base_directory / source, source in os.listdir(self.base_directory)  # noqa: PTH208
        else:
            path = resolve_path("lora", source, self.base_directory)
            is_file = os.path.exists(path)  # noqa: PTH110 (Path.exists raises for a long name)
        return Lora(path if is_file else source, scale, self.is_confined and not is_file, audio_scale)

    def _parse_item(self, option: Option, item: object, number: int) -> object:
        if option.is_nested:
            with label_shot_errors(number):
                _check_no_film_keys(item)
                return self.parse_fields(item, option.value_type)
        if option.value_type is Lora:
            return self.parse_lora(item)
        if not (file_field := option.file_field):
            return item
        keys = [field.name for field in option.item_fields]
        values = normalize_keys(item, keys) if isinstance(item, dict) else {file_field: item}
        return values | {file_field: self._resolve_file(option.key, values.get(file_field))}

    def _resolve_file(self, name: str, value: object) -> Path:
        if not self.is_confined:
            return resolve_path(name, value, self.base_directory)
        if value not in os.listdir(self.base_directory):  # noqa: PTH208
            raise make_value_error(name, value, "upload a zip archive that has this file beside storyboard.json")
        return self.base_directory / str(value)


def _check_no_film_keys(shot: object) -> None:
    """Raise if `shot` has a key that only a Request has, as when a TOML file's shared keys follow its last shot."""
    film_keys = {option.key for option in get_options(Request)} - {option.key for option in get_options(Shot)}
    for key in shot if isinstance(shot, dict) else ():
        if str(key).replace("-", "_") in film_keys:
            message = f"{key} cannot be set for one shot; remove it or, for the whole film, move it before the shots."
            raise InputError(message, code="unknown_key")


def normalize_keys(obj: object, known_keys: Sequence[str]) -> dict[str, Any]:
    """Return a JSON object with underscores for hyphens and without nulls. Reject unknown and duplicate keys."""
    if not isinstance(obj, dict):
        raise make_value_error("The request", obj, 'write an object such as {"prompt": "..."}')
    values = make_unique_dict([(str(key).replace("-", "_"), value) for key, value in obj.items()])
    for key in values:
        if key not in known_keys:
            raise make_unknown_key_error(key, known_keys)
    return {key: value for key, value in values.items() if value is not None}


def resolve_path(name: str, value: object, base_directory: Path) -> Path:
    # Path.expanduser raises for an unknown user.
    return base_directory / os.path.expanduser(validate_path(name, value))  # noqa: PTH111


def check_not_an_input(request: Request | StreamRequest, output: Path, name: str) -> None:
    """Raise if writing `output` would overwrite an input file. `name` is what the message calls `output`."""
    if os.path.realpath(output) in map(os.path.realpath, list_input_files(request)):
        raise InputError(f"{name} is also an input, which would be lost; name another file to write.")


def get_variation_paths(path: Path, count: int) -> list[Path]:
    """Return the path of each of `count` variations: fox.mp4, fox-2.mp4, fox-3.mp4."""
    return [path, *(path.parent / f"{path.stem}-{number}{path.suffix}" for number in range(2, count + 1))]
