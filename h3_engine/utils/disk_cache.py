"""Least-recently-used eviction for a directory whose children are cache entries."""

import math
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class CacheEntry(NamedTuple):
    last_used: float  # the newest modification time in it
    size_bytes: int
    path: Path


def list_entries(root: Path) -> list[CacheEntry]:
    entries = []
    for path in root.iterdir():
        with suppress(FileNotFoundError):  # renamed or deleted by another thread
            stats = [child.stat() for child in (path, *path.rglob("*"))]
            entries.append(CacheEntry(max(stat.st_mtime for stat in stats), sum(stat.st_size for stat in stats), path))
    return entries


def delete_entry(path: Path) -> bool:
    """Delete a file or a directory tree, and return whether that succeeded."""
    try:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    except OSError:
        return False
    return True


def evict_entries(
    root: Path,
    *,
    max_bytes: int,
    min_age_seconds: float,
    max_age_seconds: float = math.inf,
    max_entries: float = math.inf,
    delete: Callable[[Path], bool] = delete_entry,
    sort_entries: Callable[[list[CacheEntry]], list[CacheEntry]] = sorted,
) -> bool:
    """Delete expired entries, then the least recently used ones until the limits hold. Return whether they hold.

    An entry's age counts from the newest modification time in it, so `os.utime(entry)` marks it as used. Entries
    younger than `min_age_seconds` are kept even over the limits. `delete` may return False to keep an entry, and
    `sort_entries` may choose another order than least recently used.
    """
    entries = list_entries(root)
    total_bytes, entry_count = sum(size for _, size, _ in entries), len(entries)

    def is_over_limit() -> bool:
        return total_bytes > max_bytes or entry_count > max_entries

    expired = {entry for entry in entries if time.time() - entry.last_used > max_age_seconds}
    for last_used, size, path in [*expired, *sort_entries([entry for entry in entries if entry not in expired])]:
        age = time.time() - last_used
        if (age > max_age_seconds or (is_over_limit() and age > min_age_seconds)) and delete(path):
            total_bytes -= size
            entry_count -= 1
    return not is_over_limit()
