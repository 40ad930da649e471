"""Storyboard files: TOML or JSON with a batch line's keys and a list `shots`, or a zip archive that adds the inputs."""

import json
import shutil
import tomllib
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.schema.options import Option, get_options
from h3_engine.schema.request import Lora, Request, Shot
from h3_engine.schema.validators import make_unique_dict
from h3_engine.utils.atomic_files import translate_write_errors, write_atomically
from h3_engine.utils.paths import check_input_file, check_replaceable, get_display_name, make_corrupt_file_error

SHOTS_KEY = "shots"  # what a file calls `Request.storyboard`
_DOCUMENT_NAME = "storyboard.json"  # in an archive
_MAX_ARCHIVE_MEMBERS = 4096
_MAX_COMPRESSION_RATIO = 4  # media files and weights barely compress


def read_document(path: Path) -> Any:
    """Return the content of a TOML or JSON file. A file that starts with a brace is JSON, which TOML cannot."""
    name = get_display_name(path)
    check_input_file(path, limits.MAX_BATCH_BYTES)
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        return json.loads(text, object_pairs_hook=make_unique_dict) if is_json else tomllib.loads(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        language = "JSON" if isinstance(error, json.JSONDecodeError) else "TOML"
        raise InputError(f"{name} is not valid {language}: {error}.", param="storyboard") from None
    except InputError:
        raise
    except (ValueError, RecursionError):
        raise InputError(f"{name} is not a storyboard; save it as TOML or JSON in UTF-8.", param="storyboard") from None


def is_archive(path: Path) -> bool:
    check_input_file(path, limits.MAX_FILE_BYTES)
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def extract_archive(path: Path, directory: Path) -> Path:
    """Extract the top-level files of an archive from `save_storyboard` into `directory`. Return its document."""
    name = get_display_name(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename == get_display_name(member.filename)]
            if _DOCUMENT_NAME not in (member.filename for member in members):
                raise InputError(f"{name} has no {_DOCUMENT_NAME}; use a saved storyboard.", param="storyboard")
            max_bytes = _MAX_COMPRESSION_RATIO * path.stat().st_size + limits.MAX_BATCH_BYTES
            if len(members) > _MAX_ARCHIVE_MEMBERS or sum(member.file_size for member in members) > max_bytes:
                raise InputError(f"{name} is too large once extracted; save it again.", param="storyboard")
            for member in members:
                if not (target := directory / member.filename).exists():  # else a running job may be reading it
                    with (
                        archive.open(member) as source,
                        write_atomically(target, fsync=False) as temp_path,
                        temp_path.open("wb") as file,
                    ):
                        shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: encrypted or unsupported
        raise make_corrupt_file_error(path) from error
    except OSError as error:
        raise InputError(
            f"{name} cannot be extracted ({error.strerror}); check the disk.", param="storyboard"
        ) from None
    return directory / _DOCUMENT_NAME


def save_storyboard(request: Request, path: Path | str) -> None:
    """Write a validated request and all of its input files as a zip archive, which `storyboard` accepts."""
    member_names: dict[Path, str] = {}

    def add_file(file: Path | str) -> str:
        if (file := Path(file)) not in member_names:
            check_input_file(file, limits.MAX_FILE_BYTES)
            name = get_display_name(file).replace("\\", "_").lstrip("~")
            reserved_names = {each.casefold() for each in (_DOCUMENT_NAME, Path(path).name, *member_names.values())}
            while name.casefold() in reserved_names:
                name = f"{len(member_names) + 1}-{name}"
            member_names[file] = name
        return member_names[file]

    def serialize_item(option: Option, item: Any) -> Any:
        if option.is_nested:
            return serialize_fields(item)
        if isinstance(item, Lora):
            is_file = not item.from_visitor and Path(item.source).is_file()
            parts = (add_file(item.source) if is_file else item.source, item.scale, item.audio_scale)
            return ":".join(str(part) for part in parts if part is not None)
        if option.file_field:
            item = replace(item, **{option.file_field: add_file(getattr(item, option.file_field))})
        return vars(item) if option.item_fields else item

    def serialize_fields(fields: Request | Shot) -> dict[str, Any]:
        document: dict[str, Any] = {}
        for option in get_options(type(fields)):
            if (value := getattr(fields, option.name)) == option.default:
                continue
            if option.is_list:
                value = [serialize_item(option, item) for item in value]
            document[SHOTS_KEY if option.is_nested else option.key] = add_file(value) if option.is_file else value
        return document

    text = json.dumps(serialize_fields(request), indent=2, ensure_ascii=False)
    check_replaceable(Path(path), _is_saved_storyboard, "a saved storyboard")
    with (
        translate_write_errors(Path(path)),
        write_atomically(Path(path)) as temp_path,
        zipfile.ZipFile(temp_path, "w", strict_timestamps=False) as archive,
    ):
        archive.writestr(_DOCUMENT_NAME, text)
        for file, name in member_names.items():
            archive.write(file, name)


def _is_saved_storyboard(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _DOCUMENT_NAME in archive.namelist()
    except zipfile.BadZipFile:
        return False
