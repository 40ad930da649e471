"""The directory of uploads and results: access checks, the result index, and eviction."""

import logging
import os
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from h3_engine.errors import H3Error, InputError
from h3_engine.utils.disk_cache import CacheEntry, delete_entry, evict_entries, list_entries
from h3_engine.utils.fingerprints import compute_file_sha256
from h3_engine.utils.paths import get_display_name

ROOT_PREFIX = "h3-studio-"  # of every server's root
_MIN_EVICTION_AGE_SECONDS = 10  # a newer file may still be uploading or downloading

EntryKind = Literal["upload", "result"]

logger = logging.getLogger(__name__)


def get_latents_path(clip_path: Path) -> Path:
    """Return where a result's latents are saved: one level deeper than an upload, so that no request can name them."""
    return clip_path.parent / "latents" / f"{clip_path.stem}.safetensors"


def make_storage_error(error: OSError) -> H3Error:
    return H3Error(f"The server cannot store the files ({error.strerror}); try again later.", code="storage_error")


@dataclass(frozen=True)
class _IndexedResult:
    clip_path: Path
    size_bytes: int


class FileStore:
    """Each entry of `root` is a directory with an unguessable name that holds uploads or one job's results."""

    def __init__(self, root: Path, keep_seconds: float, keep_bytes: int, database_path: Path | None = None) -> None:
        self.database_path = database_path  # of the job records that refer to these files, if they are persistent
        self.root, self.keep_seconds, self._keep_bytes = root, keep_seconds, keep_bytes
        self.eviction_listeners: list[Callable[[], None]] = []  # called after each eviction pass
        self._pin_counts: Counter[Path] = Counter()
        self._owners: dict[Path, tuple[str, EntryKind]] = {}
        self._results_by_hash: dict[str, _IndexedResult] = {}
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self._eviction_thread = threading.Thread(target=self._run_eviction_loop, name="eviction", daemon=True)

    def resolve_upload(self, raw_path: object) -> Path:
        """Return the stored file that a client's `raw_path` names, and renew its expiry. Reject any other path."""
        path = Path(os.path.normpath(raw_path if isinstance(raw_path, str) else ""))
        is_stored = path.parent.parent == self.root
        if str(path) != raw_path or not (is_stored or path.parent.parent.name.startswith(ROOT_PREFIX)):
            message = "Only uploaded files are read; send a local file with gradio_client.handle_file."
            raise InputError(message, code="not_an_upload")
        with suppress(OSError, ValueError):
            if is_stored and path.stat():  # otherwise it was uploaded before a restart
                os.utime(path.parent)
                return path
        raise InputError(f"{get_display_name(path)} is no longer on the server; upload it again.", code="file_expired")

    def make_entry_path(self) -> Path:
        return self.root / secrets.token_hex(32)

    def set_owner(self, entry: Path, client_id: str, kind: EntryKind) -> None:
        """Count `entry` toward a share of `keep_bytes`. A client has one share for uploads and one for results."""
        with self._lock:
            self._owners[entry] = client_id, kind

    def pin_paths(self, paths: Iterable[Path]) -> None:
        """Protect the entries that hold `paths` from eviction, until as many calls of `unpin_paths`."""
        with self._lock:
            self._pin_counts += Counter(self._get_entries(paths))

    def unpin_paths(self, paths: Iterable[Path]) -> None:
        with self._lock:
            self._pin_counts -= Counter(self._get_entries(paths))

    @contextmanager
    def pin_new_entry(self, client_id: str, kind: EntryKind) -> Iterator[Path]:
        """Yield the path of an entry that does not exist yet, and is pinned until the block exits."""
        self.pin_paths([entry := self.make_entry_path()])
        self.set_owner(entry, client_id, kind)
        try:
            yield entry
        finally:
            self.unpin_paths([entry])

    def index_result(self, clip_path: Path) -> None:
        """Index the clip by content hash for `find_latents`, if its latents were saved."""
        if get_latents_path(clip_path).exists():
            digest = compute_file_sha256(clip_path)
            result = _IndexedResult(clip_path, clip_path.stat().st_size)
            with self._lock:
                self._results_by_hash[digest] = result

    def find_latents(self, video_path: Path) -> Path | None:
        """Return the saved latents of the result whose bytes equal `video_path`, which may be a new upload of it."""
        with self._lock:
            result_sizes = {result.size_bytes for result in self._results_by_hash.values()}
        with suppress(OSError):  # either file may have been evicted
            # The size check avoids hashing a large unrelated upload for every estimate.
            if video_path.stat().st_size in result_sizes and (
                result := self._results_by_hash.get(compute_file_sha256(video_path))
            ):
                os.utime(result.clip_path.parent)
                latents_path = get_latents_path(result.clip_path)
                return latents_path if latents_path.exists() else None
        return None

    def get_total_bytes(self) -> int:
        return sum(entry.size_bytes for entry in list_entries(self.root))

    def evict_entries(self) -> None:
        """Remove expired entries. Then, while the total exceeds `keep_bytes`, the oldest of the largest share."""
        evict_entries(
            self.root,
            max_bytes=self._keep_bytes,
            min_age_seconds=_MIN_EVICTION_AGE_SECONDS,
            max_age_seconds=self.keep_seconds,
            delete=self.delete_unless_pinned,
            sort_entries=self._sort_by_owner_usage,
        )
        with self._lock:
            self._results_by_hash = {
                digest: result for digest, result in self._results_by_hash.items() if result.clip_path.exists()
            }
            self._owners = {
                entry: owner for entry, owner in self._owners.items() if entry in self._pin_counts or entry.exists()
            }
        for listener in self.eviction_listeners:
            listener()

    def start_eviction(self) -> None:
        """Evict now and then periodically. Call this after the files of recovered jobs have been pinned."""
        self.evict_entries()
        self._eviction_thread.start()

    def stop_eviction(self) -> None:
        self._stop_event.set()
        if self._eviction_thread.is_alive():
            self._eviction_thread.join()

    def delete_unless_pinned(self, entry: Path) -> bool:
        with self._lock:
            return entry not in self._pin_counts and delete_entry(entry)

    def delete_all_except(self, paths: Iterable[Path]) -> None:
        for entry in set(self.root.glob("*")) - set(self._get_entries(paths)):
            delete_entry(entry)

    def _run_eviction_loop(self) -> None:
        while not self._stop_event.wait(min(_MIN_EVICTION_AGE_SECONDS, self.keep_seconds / 2)):
            try:
                self.evict_entries()
            except OSError:  # the loop must survive, or the disk would fill
                logger.exception("Old uploads and results could not be deleted.")

    def _get_entries(self, paths: Iterable[Path]) -> list[Path]:
        """Return the entry that holds each path, skipping those outside `root`."""
        return [self.root / path.relative_to(self.root).parts[0] for path in paths if self.root in path.parents]

    def _sort_by_owner_usage(self, entries: list[CacheEntry]) -> list[CacheEntry]:
        """Sort by the bytes that an entry and its owner's newer entries hold together, largest first."""
        owner_bytes, cumulative_bytes = Counter[object](), dict[CacheEntry, int]()
        for entry in sorted(entries, reverse=True):
            owner = self._owners.get(entry.path)
            owner_bytes[owner] += entry.size_bytes
            cumulative_bytes[entry] = owner_bytes[owner]
        return sorted(entries, key=lambda entry: (-cumulative_bytes[entry], entry.last_used))
