"""Checks weight files against their checksums. Intact files are recorded, so that later starts skip them."""

import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from h3_engine.errors import CheckpointError
from h3_engine.utils.atomic_files import read_json, write_json
from h3_engine.utils.checksums import (
    CHECKSUMS_FILE,
    compute_file_checksum,
    find_damaged_entries,
    has_checksum,
    is_damaged,
)
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.progress import ProgressCallback
from h3_engine.weights.store import filter_store_files

METADATA_CHECKSUMS_FILE = ".metadata-checksums.json"  # optional, since the first stores of format 1 had none
_NUM_THREADS = 8
_MIN_ANNOUNCED_BYTES = 10**9


def find_damaged_files(
    directory: Path,
    names: Iterable[str],
    cache: Path,
    progress: ProgressCallback | None = None,
    *,
    read_all: bool = False,
) -> list[Path]:
    """Return the damaged files among `names` in `directory`. Only new or changed files are read, unless `read_all`."""
    record_path = cache / "verified" / f"{compute_digest(str(directory.resolve()))}.json"
    record = {}  # [size, mtime_ns] of each file when it was last found intact
    with suppress(OSError, ValueError, TypeError):
        record = dict(read_json(record_path))
    pending = {}
    for name in names:
        with suppress(FileNotFoundError):
            stat = (directory / name).stat()
            if read_all or record.get(name) != [stat.st_size, stat.st_mtime_ns]:
                pending[name] = [stat.st_size, stat.st_mtime_ns]
    if not pending:
        return []
    if progress and (num_bytes := sum(size for size, _ in pending.values())) >= _MIN_ANNOUNCED_BYTES:
        progress(f"Verifying {num_bytes / 1e9:.1f} GB of weights")
    with ThreadPoolExecutor(_NUM_THREADS) as executor:
        results = executor.map(is_damaged, [directory / name for name in pending])
        damaged = [name for name, result in zip(pending, results, strict=True) if result]
    with suppress(OSError):  # the cache may be full or read-only
        write_json(record_path, {name: stat for name, stat in (record | pending).items() if name not in damaged})
    return [directory / name for name in damaged]


def list_weight_files(store: Path, omitted: Collection[str] = ()) -> list[str]:
    """Return the paths, relative to `store`, of its weight files, except those of the components `omitted`."""
    names = filter_store_files(path.relative_to(store).as_posix() for path in store.rglob("*.safetensors"))
    return [name for name in names if name.partition("/")[0] not in omitted]


def write_metadata_checksums(store: Path, names: Iterable[str]) -> None:
    write_json(store / METADATA_CHECKSUMS_FILE, {name: compute_file_checksum(store / name) for name in names})


def find_damaged_metadata(store: Path) -> list[Path]:
    """Return the configs and tokenizer files that differ from their checksums. A transformer may have been removed."""
    try:
        checksums = {store / name: checksum for name, checksum in read_json(store / METADATA_CHECKSUMS_FILE).items()}
    except FileNotFoundError:
        return []
    except (ValueError, AttributeError):
        return [store / METADATA_CHECKSUMS_FILE]
    return [path for path, checksum in checksums.items() if path.is_file() and compute_file_checksum(path) != checksum]


def check_store(store: Path, omitted: Collection[str], cache: Path, progress: ProgressCallback) -> None:
    """Raise CheckpointError if a config, a tokenizer file or a weight file is damaged."""
    if damaged_paths := find_damaged_metadata(store):
        hint = f"copy the store again or, if the file was edited on purpose, delete {METADATA_CHECKSUMS_FILE}"
        raise _make_damage_error(store, damaged_paths[0], hint)
    if damaged_paths := find_damaged_files(store, list_weight_files(store, omitted), cache, progress):
        raise _make_damage_error(store, damaged_paths[0], "convert or copy the store again")


def delete_damaged_files(store: Path, omitted: Collection[str], cache: Path, progress: ProgressCallback) -> None:
    """Delete the damaged weight files of a store that can be converted or downloaded again."""
    for path in find_damaged_files(store, list_weight_files(store, omitted), cache, progress):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise _make_damage_error(store, path, f"it cannot be replaced ({error.strerror})") from error
        progress(f"{path.relative_to(store)} does not match its checksum, and will be replaced")


class VerificationResult(NamedTuple):
    damaged_paths: list[Path]
    num_checked: int  # weight files
    num_unchecked: int  # weight files that were written before they had checksums


def verify_cache(cache: Path, checkpoint_directory: Path, progress: ProgressCallback) -> VerificationResult:
    """Read all stored weights and downloads, changed or not. A damaged file is replaced or refused at its next use."""
    stores = {checkpoint_directory, *cache.glob("stores/*/"), *cache.glob("hub/*/")}
    names = {store: list_weight_files(store) for store in sorted({store.resolve() for store in stores})}
    names |= {
        directory: [path.name for path in directory.glob("*.safetensors")] for directory in cache.glob("addons-v*")
    }
    damaged, has_checksums = list[Path](), list[bool]()
    for directory, directory_names in names.items():
        damaged += find_damaged_files(directory, directory_names, cache, progress, read_all=True)
        has_checksums += [directory / name in damaged or has_checksum(directory / name) for name in directory_names]
    damaged += [path for directory in names for path in find_damaged_metadata(directory)]
    for checksums_path in cache.rglob(CHECKSUMS_FILE):
        for path in find_damaged_entries(checksums_path.parent, read_all=True):
            damaged.append(path)
            with suppress(OSError):
                os.utime(path)  # it then counts as changed
    return VerificationResult(damaged, sum(has_checksums), has_checksums.count(False))


def _make_damage_error(store: Path, path: Path, hint: str) -> CheckpointError:
    message = f"{path.relative_to(store)} of the store {store.name} is damaged and does not match its checksum; {hint}."
    return CheckpointError(message, code="damaged_file")
