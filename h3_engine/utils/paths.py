"""Checks of paths that users provide, and their names in messages."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from h3_engine.errors import InputError


def get_path_type(path: Path) -> Literal["file", "directory", "other"] | None:
    """Return None if `path` does not exist. Unlike `Path.exists` on Python 3.14, raise any other OSError."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):  # ValueError: a null byte in the path
        return None
    return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other"


def get_display_name(path: Path | str) -> str:
    """Return the file name without its directories or control characters, for messages and metadata."""
    name = Path(path).name or "The path"
    return "".join(character if character.isprintable() else "?" for character in name[:255])


def make_corrupt_file_error(path: Path) -> InputError:
    return InputError(f"{get_display_name(path)} is damaged or cut short; export or upload it again.")


def check_input_file(path: Path, max_bytes: int) -> None:
    """Require a readable regular file of 1 to `max_bytes` bytes. Reading a pipe or a device could block."""
    name = get_display_name(path)
    try:
        if (path_type := get_path_type(path)) != "file":
            cause = "is a directory" if path_type == "directory" else "was not found"
            raise InputError(f"{name} {cause}; give the path of a file.")
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error.strerror}); check its path and permissions.") from None
    size = path.stat().st_size
    if size == 0:
        raise InputError(f"{name} is empty; export or upload it again.")
    if size > max_bytes:
        raise InputError(f"{name} is larger than the limit of {max_bytes // 2**20:,} MiB; use a smaller file.")


def check_writable(path: Path) -> None:
    """Reject an unusable output path now, so that the error does not come after the GPU work."""
    try:
        is_replaceable = get_path_type(path) in (None, "file")
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}); choose another name.") from None
    if not is_replaceable or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path} cannot be written; name a file in a directory that exists and is writable.")


def check_replaceable(path: Path, is_earlier_output: Callable[[Path], bool], description: str) -> None:
    """Raise InputError if `path` is a file with content that is not an earlier output, which `description` names."""
    try:
        if get_path_type(path) != "file" or path.stat().st_size == 0 or is_earlier_output(path):
            return
    except OSError:  # an unreadable file cannot be recognized
        pass
    message = f"{get_display_name(path)} exists and is not {description}; move it, or choose another output name."
    raise InputError(message, code="output_exists", param="output")
