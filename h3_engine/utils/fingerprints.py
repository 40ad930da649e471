"""Short identifiers that change when a value or a file changes."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple


def compute_digest(value: Any) -> str:
    """Return 16 hex digits of the SHA-256 of `value` as JSON. Stored files and random seeds depend on this encoding."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileFingerprint(NamedTuple):
    """File metadata that changes when the file is modified or replaced."""

    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def from_path(cls, path: Path) -> "FileFingerprint":
        stat = path.stat()
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ino)
