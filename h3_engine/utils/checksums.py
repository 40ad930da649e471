"""CRC-32 checksums of stored files. They detect damage, not tampering, and a file without one counts as intact."""

import json
import zlib
from functools import lru_cache
from pathlib import Path

from h3_engine.utils.fingerprints import FileFingerprint

CHECKSUM_KEY = "h3_crc32"  # in a safetensors file's metadata, where it covers the tensor data, or in a JSON object
CHECKSUM_METADATA = {CHECKSUM_KEY: "0" * 8}  # reserves the space that `write_checksum` fills
CHECKSUMS_FILE = ".checksums.json"  # covers a directory
_CHUNK_BYTES = 2**22
_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's limit
_MAX_ALWAYS_READ_BYTES = 2**24  # a larger file in a directory is read only if it has changed


def compute_file_checksum(path: Path, offset: int = 0) -> str:
    checksum = 0
    buffer = memoryview(bytearray(min(path.stat().st_size, _CHUNK_BYTES)))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while num_bytes := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:num_bytes], checksum)
    return f"{checksum:08x}"


def compute_json_checksum(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def write_checksum(path: Path) -> None:
    """Fill in the checksum of a safetensors file that was saved with `CHECKSUM_METADATA`."""
    header, prefix = _read_header(path), f'"{CHECKSUM_KEY}":"'.encode()
    checksum = compute_file_checksum(path, len(header))
    with path.open("rb+") as file:
        file.seek(header.index(prefix) + len(prefix))
        file.write(checksum.encode())


def is_damaged(path: Path) -> bool:
    """Return whether a safetensors file is missing, has an invalid header, or does not match its checksum."""
    try:
        expected = _parse_checksum(header := _read_header(path))
        return expected is not None and compute_file_checksum(path, len(header)) != expected
    except (FileNotFoundError, ValueError, AttributeError):
        return True


def has_checksum(path: Path) -> bool:
    """Return whether a safetensors file with a valid header has a checksum."""
    return _parse_checksum(_read_header(path)) is not None


def _parse_checksum(header: bytes) -> str | None:
    return (json.loads(header[8:]).get("__metadata__") or {}).get(CHECKSUM_KEY)


def _read_header(path: Path) -> bytes:
    """Return the bytes before the tensor data: an 8-byte length and the JSON."""
    with path.open("rb") as file:
        length = file.read(8)
        return length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))


def write_directory_checksums(directory: Path) -> None:
    """Write `CHECKSUMS_FILE` for the files in and below `directory`, except hidden ones."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    entries = {
        name: [compute_file_checksum(path), path.stat().st_size, path.stat().st_mtime_ns]
        for name, path in paths.items()
        if "/." not in f"/{name}"
    }
    (directory / CHECKSUMS_FILE).write_text(json.dumps(entries))


def find_damaged_entries(directory: Path, *, read_all: bool = False) -> list[Path]:
    """Return the files that `write_directory_checksums` listed and that are now missing or different."""

    def is_intact(path: Path, checksum: str, size: int, mtime_ns: int) -> bool:
        if not path.is_file() or (fingerprint := FileFingerprint.from_path(path)).size != size:
            return False
        if read_all or size <= _MAX_ALWAYS_READ_BYTES:
            return compute_file_checksum(path) == checksum
        return fingerprint.mtime_ns == mtime_ns or _compute_cached_checksum(path, fingerprint) == checksum

    try:
        entries = json.loads((directory / CHECKSUMS_FILE).read_bytes())
        return [directory / name for name, entry in entries.items() if not is_intact(directory / name, *entry)]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, AttributeError):
        return [directory / CHECKSUMS_FILE]


@lru_cache
def _compute_cached_checksum(path: Path, _fingerprint: FileFingerprint) -> str:
    return compute_file_checksum(path)
