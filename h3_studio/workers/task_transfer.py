"""Sends a task to a worker on another machine, with the LoRAs and other weight files that it refers to by path."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from h3_engine.utils.disk_cache import evict_entries
from h3_engine.utils.fingerprints import FileFingerprint, compute_digest

_CHUNK_BYTES = 32 * 2**20
_MAX_CACHE_BYTES = 24 * 2**30
_MIN_RETENTION_SECONDS = 3600  # another worker on the same machine may be about to read the file


@dataclass(frozen=True)
class ServerFile:
    path: Path
    fingerprint: FileFingerprint

    def iter_chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield (offset, bytes) of the whole file."""
        with self.path.open("rb") as file:
            for offset in range(0, self.fingerprint.size, _CHUNK_BYTES):
                yield offset, file.read(_CHUNK_BYTES)


@dataclass(frozen=True)
class PackedMessage:
    """A pickle in which each file's path and fingerprint is a placeholder, for the worker to fill in."""

    payload: bytes
    files: tuple[ServerFile, ...]


def pack_message(message: object) -> PackedMessage:
    files: dict[Path, ServerFile] = {}

    class FilePickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | tuple[int, ...] | None:
            if isinstance(obj, Path) and obj.is_file():
                files[obj] = ServerFile(obj, FileFingerprint.from_path(obj))
                return str(obj)
            return tuple(obj) if isinstance(obj, FileFingerprint) else None

    FilePickler(buffer := io.BytesIO(), protocol=5).dump(message)
    return PackedMessage(buffer.getvalue(), tuple(files.values()))


class WorkerFileCache:
    """A worker's copies of the server's files. A file that the worker can read in place is not copied."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_file(self, file: ServerFile) -> Path | None:
        with suppress(OSError):
            if FileFingerprint.from_path(file.path) == file.fingerprint:
                return file.path
        if not (path := self._get_copy_path(file)).exists():
            return None
        os.utime(path.parent)  # not the file, whose fingerprint identifies the LoRAs that are on the GPU
        return path

    def write_chunk(self, file: ServerFile, offset: int, chunk: bytes) -> None:
        """Add the next chunk of `file.iter_chunks()`. After the last one, `find_file` returns the copy."""
        path = self._get_copy_path(file)
        partial_path = path.with_name(f".{os.getpid()}.partial")
        if offset == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            evict_entries(self._directory, max_bytes=_MAX_CACHE_BYTES, min_age_seconds=_MIN_RETENTION_SECONDS)
        with partial_path.open("ab" if offset else "wb") as partial_file:
            partial_file.write(chunk)
        if offset + len(chunk) == file.fingerprint.size and not path.exists():
            partial_path.rename(path)

    def unpack_message(self, message: PackedMessage) -> Any:
        """Load `message`, whose files must have been found or copied."""
        replacements: dict[Any, Path | FileFingerprint] = {}
        for file in message.files:
            path = self.find_file(file)
            assert path is not None
            replacements |= {str(file.path): path, tuple(file.fingerprint): FileFingerprint.from_path(path)}

        class FileUnpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> Path | FileFingerprint:
                # The fingerprint of a file that changed after planning stays as it is, so that the run rejects it.
                return replacements.get(key) or FileFingerprint(*key)

        return FileUnpickler(io.BytesIO(message.payload)).load()

    def _get_copy_path(self, file: ServerFile) -> Path:
        return self._directory / compute_digest([str(file.path), file.fingerprint]) / file.path.name
