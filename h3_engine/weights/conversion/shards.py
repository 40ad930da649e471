"""A checkpoint's released weight files: their index, their fingerprint, and downloads that keep few of them on disk."""

import hashlib
import re
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from h3_engine.errors import CheckpointError
from h3_engine.settings import Precision
from h3_engine.utils.atomic_files import read_json
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.hub import Pin, abort_xet_downloads, download_file
from h3_engine.utils.progress import ByteProgressBar, ProgressCallback
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.configs import get_weights_stem
from h3_engine.weights.manifest import STORE_FORMAT

_SAMPLE_BYTES = 65_536
DOWNLOAD_REPORT_SECONDS = 5.0


def compute_component_fingerprint(checkpoint: Checkpoint, component: str, precision: Precision) -> str:
    """Return a digest that changes whenever the converted component would."""
    if single_file := checkpoint.files.get(component):
        location, name = single_file.file.location, single_file.file.path
        content = (
            [location.revision, name] if isinstance(location, Pin) else _compute_shard_fingerprint(location / name)
        )
        config = read_json(checkpoint.directory / component / "config.json")
        return compute_digest([STORE_FORMAT, precision, component, config, content, single_file.is_interleaved])
    if pin := checkpoint.pin:
        return compute_digest([STORE_FORMAT, precision, component, pin.revision])
    directory = checkpoint.directory / component
    files = [_compute_shard_fingerprint(path) for path in sorted(directory.glob("*.safetensors*")) if path.is_file()]
    # Read the file instead of `checkpoint.configs`: some transformers versions add keys to the dict that they receive.
    return compute_digest([STORE_FORMAT, precision, component, read_json(directory / "config.json"), files])


def _compute_shard_fingerprint(path: Path) -> tuple[str, int, int, str]:
    """Hash a sample only. Hashing 210 GB at each start is too slow, and some file systems have constant mtimes."""
    stat = path.stat()
    with path.open("rb") as file:
        file.seek(stat.st_size // 2)
        sample = file.read(_SAMPLE_BYTES)
    return path.name, stat.st_size, stat.st_mtime_ns, hashlib.sha256(sample).hexdigest()


def read_shard_map(checkpoint: Checkpoint, component: str, expected_names: Iterable[str]) -> dict[str, str]:
    """Return the shard of each released tensor. Without an index, one file is assumed to hold `expected_names`."""
    single_file = f"{component}/{get_weights_stem(component)}.safetensors"
    index_path = checkpoint.directory / f"{single_file}.index.json"
    if not index_path.is_file():
        return dict.fromkeys(expected_names, single_file)
    try:
        weight_map = dict(read_json(index_path)["weight_map"])
        if not all(re.fullmatch(r"[\w.-]+\.safetensors", file) for file in weight_map.values()):
            raise ValueError("weight_map names a file outside the index's directory")
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"{component}/{index_path.name} of {checkpoint.name} is corrupt; fetch it again."
        ) from error
    return {name: f"{component}/{file}" for name, file in weight_map.items()}


@contextmanager
def open_shard(directory: Path, shard: str, checkpoint: Checkpoint) -> Iterator[Any]:
    """Yield the `safe_open` handle of `directory / shard`."""
    try:
        file = safe_open(directory / shard, "pt")
    except FileNotFoundError:
        raise CheckpointError(f"{checkpoint.name} has no {shard}, so the checkpoint is incomplete.") from None
    except SafetensorError as error:
        if checkpoint.pin:
            (directory / shard).unlink()  # a downloaded copy, which the next run downloads again
        raise CheckpointError(f"{shard} of {checkpoint.name} is truncated or corrupt; fetch it again.") from error
    with file:
        yield file


def schedule_shards(shards_by_task: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """Yield, for each task, the shards to keep on disk while it runs, in download order.

    These are the task's shards, earlier shards that a later task needs, and the next new shard as a prefetch.
    """
    download_order = list(dict.fromkeys(shard for shards in shards_by_task for shard in shards))
    last_use = {shard: task_index for task_index, shards in enumerate(shards_by_task) for shard in shards}
    downloaded_count = 0
    for task_index, shards in enumerate(shards_by_task):
        downloaded_count = max(downloaded_count, *(download_order.index(shard) + 1 for shard in shards))
        yield [shard for shard in download_order[: downloaded_count + 1] if last_use[shard] >= task_index]


def remove_partial_downloads(directory: Path) -> None:
    """Delete the incomplete files that the Hub client leaves under its `local_dir` when the process is killed."""
    shutil.rmtree(directory / ".cache", ignore_errors=True)


class ShardDownloader:
    """Downloads `all_shards` of one commit into `directory`, as they are requested, and reports its progress."""

    def __init__(
        self, pin: Pin, directory: Path, all_shards: Collection[str], progress: ProgressCallback, num_threads: int = 1
    ) -> None:
        self._pin, self._directory, self._progress = pin, directory, progress
        self._executor = ThreadPoolExecutor(num_threads, "h3-download")
        self._downloads: dict[str, Future[Path]] = {}
        self._cancel_event = threading.Event()
        self._sizes = {shard: pin.get_file_size(shard) for shard in all_shards if not (directory / shard).exists()}
        self._bar = ByteProgressBar(sum(self._sizes.values()))
        remove_partial_downloads(directory)

    def retain_shards(self, shards: Sequence[str], wait_for: Iterable[str]) -> None:
        """Delete all shards except `shards`, then `download_shards`. `directory` must be dedicated to downloads."""
        for path in self._directory.rglob("*.safetensors"):
            if path.relative_to(self._directory).as_posix() not in shards:
                path.unlink()
        self.download_shards(shards, wait_for)

    def download_shards(self, shards: Sequence[str], wait_for: Iterable[str]) -> None:
        """Start to download the missing `shards`, and block until those in `wait_for` are complete."""
        for shard in shards:
            if shard not in self._downloads:
                self._downloads[shard] = self._executor.submit(
                    download_file, self._pin, shard, self._directory, cancel_event=self._cancel_event
                )
        for shard in wait_for:
            while wait([self._downloads[shard]], DOWNLOAD_REPORT_SECONDS).not_done:
                self._progress(self._bar.format_line(f"Downloading {self._pin.repo}", self._count_downloaded_bytes()))
            self._downloads[shard].result()

    def _count_downloaded_bytes(self) -> int:
        num_bytes = sum(self._sizes.get(shard, 0) for shard, download in self._downloads.items() if download.done())
        for path in self._directory.glob(".cache/**/*.incomplete"):
            with suppress(FileNotFoundError):  # it was completed meanwhile
                num_bytes += path.stat().st_size
        return num_bytes

    def close(self) -> None:
        """Stop the unfinished downloads: a single file has up to 66 GB, and Ctrl-C must not wait for it."""
        self._cancel_event.set()
        is_running = any(download.running() for download in self._downloads.values())
        if is_running and threading.current_thread() is threading.main_thread():  # a server's other jobs may use Xet
            abort_xet_downloads()
        self._executor.shutdown(cancel_futures=True)
