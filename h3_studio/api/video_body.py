"""Reads the body of POST /v1/videos, which is JSON or a multipart form, and stores the files in it."""

import base64
import hashlib
import io
import itertools
import json
import mimetypes
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from gradio_client.utils import strip_invalid_filename_characters
from starlette.datastructures import UploadFile

from h3_engine.errors import InputError
from h3_engine.schema.validators import make_value_error
from h3_studio.api.uploads import make_file_data
from h3_studio.service.storage import make_storage_error

_DATA_URL = re.compile(r"data:([\w.+/-]*)(?:;[\w=.-]+)*;base64,")
_FORM_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\]){0,8})")
_URL_KEYS, _VIDEO_ID_KEYS = ("url", "image_url", "video_url", "audio_url"), ("id", "file_id")
_MAX_DEPTH = 8
_MAX_FILE_COUNT = 1000
_COPY_BYTES = 2**20


def parse_form(items: Iterable[tuple[str, str | UploadFile]], text_keys: set[str]) -> dict[str, Any]:
    """Return a form as JSON. A repeated key is a list, and `a[b]` and `a[][b]` nest as the openai package writes them.

    A value is parsed as JSON if possible, except that the value of one of `text_keys` stays text.
    """
    fields: dict[str, Any] = {}
    for key, value in items:
        if not (match := _FORM_KEY.fullmatch(key)):
            raise InputError(f"The key {key[:40]!r} is not a field name.", code="unknown_key", param=key[:40])
        path = [match[1], *re.findall(r"\[(.*?)\]", match[2])]
        is_text = next(name for name in reversed(path) if name) in text_keys
        try:
            _insert_value(fields, path, _parse_text(value, is_text) if isinstance(value, str) else value)
        except (AttributeError, TypeError):
            raise InputError(f"{path[0][:40]} is given in two forms; give it once.", param=path[0][:40]) from None
    return fields


def _parse_text(text: str, is_text: bool) -> Any:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if not is_text or (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
            return value
    return text


def _insert_value(fields: dict[str, Any], path: list[str], value: Any) -> None:
    name, *rest = path
    if not rest:
        previous = fields.get(name)
        fields[name] = value if previous is None else [*wrap_list(previous), value]
    elif rest[0]:
        _insert_value(fields.setdefault(name, {}), rest, value)
    elif len(rest) == 1:
        fields.setdefault(name, []).append(value)
    else:
        items = fields.setdefault(name, [])
        if not items or (len(rest) == 2 and rest[1] in items[-1]):  # a repeated key starts the next object
            items.append({})
        _insert_value(items[-1], rest[1:], value)


def wrap_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class BodyFiles:
    """Replaces each way of giving a file by Gradio's file object, after storing the file in `directory`."""

    def __init__(self, directory: Path, get_result_path: Callable[[Any], Path]) -> None:
        self._directory, self._get_result_path = directory, get_result_path
        self._digests: list[str] = []

    def store_files(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Convert uploads, data URLs, {"id": VIDEO_ID} and {"part": NAME}. The parts that are so named are removed."""
        parts = {name: value for name, value in fields.items() if isinstance(value, UploadFile)}
        used_names: set[str] = set()

        def convert_value(value: Any, field: str, depth: int) -> Any:
            if depth > _MAX_DEPTH:
                raise InputError(f"{field} is nested more than {_MAX_DEPTH} levels deep.", param=field)
            match value:
                case UploadFile():
                    return self._store_file(value.file, value.filename or field)
                case str() if url := _DATA_URL.match(value):
                    return self._store_file(_decode_data_url(value[url.end() :], field), _make_file_name(field, url[1]))
                case list():
                    return [convert_value(item, field, depth + 1) for item in value]
                case {"part": name} if len(value) == 1:
                    if not isinstance(name, str) or name not in parts:
                        raise make_value_error(f"The part of {field}", name, "name a file in the form", field)
                    used_names.add(name)
                    return convert_value(parts[name], field, depth + 1)
                case dict() if len(value) == 1 and (key := next(iter(value))) in _URL_KEYS + _VIDEO_ID_KEYS:
                    if key in _URL_KEYS:
                        return convert_value(value[key], field, depth + 1)
                    return make_file_data(self._get_result_path(value[key]))
                case dict():
                    return {key: convert_value(item, field, depth + 1) for key, item in value.items()}
            return value

        converted = {name: convert_value(value, name[:40], 0) for name, value in fields.items() if name not in parts}
        return converted | {name: convert_value(parts[name], name[:40], 0) for name in parts if name not in used_names}

    def compute_body_digest(self, fields: dict[str, Any]) -> str:
        """Identify the result of `store_files` by its values and its files' content."""
        text = json.dumps([fields, sorted(self._digests)], sort_keys=True).replace(self._directory.name, "")
        return hashlib.sha256(text.encode()).hexdigest()

    def _store_file(self, source: BinaryIO, name: str) -> dict[str, Any]:
        if len(self._digests) == _MAX_FILE_COUNT:
            raise InputError(f"The request has more than {_MAX_FILE_COUNT} files; send fewer.")
        name = strip_invalid_filename_characters(Path(name).name.encode(errors="replace").decode()).strip(".") or "file"
        candidates = (self._directory / (f"{number}-{name}" if number > 1 else name) for number in itertools.count(1))
        path = next(path for path in candidates if not path.exists())
        digest = hashlib.sha256()
        source.seek(0)
        try:
            self._directory.mkdir(exist_ok=True)
            with path.open("wb") as file:
                while chunk := source.read(_COPY_BYTES):
                    file.write(chunk)
                    digest.update(chunk)
        except OSError as error:
            raise make_storage_error(error) from None
        self._digests.append(f"{path.name} {digest.hexdigest()}")
        return make_file_data(path)


def _decode_data_url(text: str, field: str) -> BinaryIO:
    try:
        return io.BytesIO(base64.b64decode(text))
    except ValueError:
        raise InputError(f"The data URL of {field} is not valid base64.", code="invalid_value", param=field) from None


def _make_file_name(field: str, media_type: str) -> str:
    return field + (mimetypes.guess_extension(media_type) or "")
