"""Atomic writes: a killed process, a full disk or a concurrent writer never leaves a partial result at the target."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from h3_engine.errors import CheckpointError, GenerationError, H3Error
from h3_engine.utils.checksums import (
    CHECKSUM_KEY,
    CHECKSUMS_FILE,
    compute_json_checksum,
    find_damaged_entries,
    write_directory_checksums,
)
from h3_engine.utils.paths import get_display_name

_LOCK_MARKER = ".h3-locked"  # in a temporary directory whose writer holds an flock on it for as long as it lives


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_text(json.dumps(value, indent=2))


def write_checked_json(path: Path, value: dict[str, Any]) -> None:
    write_json(path, value | {CHECKSUM_KEY: compute_json_checksum(value)})


def read_checked_json(path: Path) -> Any:
    """Return what `write_checked_json` or `write_json` wrote. Raise ValueError if it is damaged."""
    value = read_json(path)
    if isinstance(value, dict) and value.pop(CHECKSUM_KEY, None) not in (None, compute_json_checksum(value)):
        raise ValueError(f"{path.name} does not match its checksum.")
    return value


@contextmanager
def reserve_temp_path(path: Path) -> Iterator[Path]:
    """Yield a path with the name of `path` in a hidden sibling directory, which is deleted on exit.

    A directory is needed because safetensors creates temporary files of its own next to its output.
    """
    name = os.fsdecode(os.fsencode(path.name)[:230])  # a file name has at most 255 bytes
    with ExitStack() as stack, tempfile.TemporaryDirectory(".partial", f".{name}.", path.parent) as directory:
        with suppress(OSError):  # some network file systems cannot lock a directory
            stack.enter_context(_lock_directory(Path(directory)))
            Path(directory, _LOCK_MARKER).touch()
        yield Path(directory, path.name)


def remove_abandoned_temp_directories(directory: Path) -> None:
    """Delete the temporary directories in `directory` whose writers were killed. Those of live writers stay."""
    for marker in list(directory.glob(f".*.partial/{_LOCK_MARKER}")):
        with suppress(OSError), _lock_directory(marker.parent):
            shutil.rmtree(marker.parent)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_temp_directories(directory: Path, pattern: str) -> None:
    """Delete what killed writers left for the paths that match the glob `pattern`. Hold the writers' lock."""
    parent, _, name = pattern.rpartition("/")
    for temp_directory in list(directory.glob(f"{parent or '.'}/.{name}.*.partial")):
        shutil.rmtree(temp_directory)


@contextmanager
def write_atomically(path: Path, *, create_parents: bool = True, fsync: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds."""
    if create_parents:
        path.parent.mkdir(parents=True, exist_ok=True)
    with reserve_temp_path(path) as temp_path:
        yield temp_path
        if fsync:
            with temp_path.open("rb+") as file:
                os.fsync(file.fileno())
        temp_path.replace(path)


def create_directory_once(directory: Path, write: Callable[[Path], None]) -> Path:
    """Return `directory`. If it does not exist, `write` fills a temporary directory that is then renamed to it.

    The files have checksums, and are written again if one is damaged. An intact directory may be read-only.
    """
    if not directory.is_dir():
        _write_directory(directory, write)
    elif damaged := find_damaged_entries(directory):
        try:
            _write_directory(directory, write)
        except OSError as error:
            message = f"{damaged[0]} is damaged and cannot be replaced ({error.strerror})."
            raise CheckpointError(message, code="damaged_file") from error
    return directory


def _write_directory(directory: Path, write: Callable[[Path], None]) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f"{directory.name}.lock")):  # the OS releases it if the holder dies
        damaged = find_damaged_entries(directory)
        if directory.is_dir() and not damaged:
            return
        remove_temp_directories(directory.parent, directory.name)
        with reserve_temp_path(directory) as temp_directory:
            temp_directory.mkdir()
            write(temp_directory)
            write_directory_checksums(temp_directory)
            if not damaged:
                temp_directory.rename(directory)
                return
            # File by file, which keeps what was added later, such as a published store's weights.
            for path in damaged:
                path.unlink(missing_ok=True)
            for path in sorted(temp_directory.rglob("*"), key=lambda path: path.name == CHECKSUMS_FILE):
                if path.is_file():
                    (target := directory / path.relative_to(temp_directory)).parent.mkdir(parents=True, exist_ok=True)
                    path.replace(target)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert a failure to write `path`, from the OS, FFmpeg or safetensors, to a GenerationError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, H3Error) or not (hasattr(error, "strerror") or is_disk_full(error)):
            raise
        raise make_write_error(path, error) from error


def make_write_error(path: Path, error: Exception) -> GenerationError:
    reason = getattr(error, "strerror", None) or ("No space left on device" if is_disk_full(error) else error)
    message = f"{get_display_name(path)} could not be written ({reason}); check the disk."
    return GenerationError(message, code="disk_full" if is_disk_full(error) else None)


def is_disk_full(error: Exception) -> bool:
    """Match on the message, because the safetensors and Xet writers do not raise OSError."""
    return any(text in str(error).lower() for text in ("no space left", "quota exceeded", "file too large"))
