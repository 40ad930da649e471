"""Runs conversion tasks: says what they need, downloads their shards just in time, and reports progress."""

import shutil
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from h3_engine.errors import CheckpointError
from h3_engine.settings import Settings
from h3_engine.utils.hub import Pin
from h3_engine.utils.progress import ByteProgressBar, ProgressCallback
from h3_engine.weights.conversion.shards import ShardDownloader, schedule_shards
from h3_engine.weights.conversion.tasks import ConversionTask, run_task

DOWNLOAD_DIRECTORY = ".downloads"
PROGRESS_INTERVAL_SECONDS = 5.0
_MIN_FREE_GPU_BYTES = 8 * 2**30  # packing the text encoder's largest weight takes five float32 copies of 1 GB
_CPU = torch.device("cpu")


class ConversionCost(NamedTuple):
    """The bytes that the unfinished tasks still need."""

    download_bytes: int
    store_bytes: int
    peak_disk_bytes: int  # the store so far, and the shards that are on disk at the same time


def estimate_cost(store: Path, tasks: Sequence[ConversionTask]) -> ConversionCost:
    download_bytes = store_bytes = peak_bytes = retained_bytes = 0
    for pin, pin_tasks in _group_by_pin(tasks):
        sizes = {shard: pin.get_file_size(shard) for task in pin_tasks for shard in task.shards} if pin else {}
        for shard, size in sizes.items():
            if pin and (_get_download_directory(store, pin) / shard).exists():  # from an interrupted run
                retained_bytes += size
            else:
                download_bytes += size
        for task, shards in zip(pin_tasks, schedule_shards([task.shards for task in pin_tasks]), strict=True):
            store_bytes += 0 if task.path.exists() else task.output_bytes
            peak_bytes = max(peak_bytes, store_bytes + sum(sizes.get(shard, 0) for shard in shards))
    return ConversionCost(download_bytes, store_bytes, max(peak_bytes - retained_bytes, 0))


def check_disk_space(store: Path, required_bytes: int) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(store).free):
        raise CheckpointError(
            f"The store needs {required_bytes / 1e9:.1f} GB more and the disk has {free_bytes / 1e9:.1f} GB; free some "
            "space, or set H3_CACHE to a larger disk."
        )


def select_conversion_device(settings: Settings) -> torch.device:
    """Return the GPU if it has enough free memory. A Space's main process must not initialize CUDA: it forks."""
    if settings.device == "cpu" or settings.is_space:
        return _CPU
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    allowed_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction() - torch.cuda.memory_reserved()
    return torch.device(settings.device) if min(free_bytes, allowed_bytes) >= _MIN_FREE_GPU_BYTES else _CPU


def run_conversion_tasks(
    store: Path, tasks: Sequence[ConversionTask], progress: ProgressCallback, device: torch.device = _CPU
) -> None:
    """Run `tasks` in order. Report progress at most every PROGRESS_INTERVAL_SECONDS, and after the last task."""
    cost = estimate_cost(store, tasks)
    components = ", ".join(dict.fromkeys(task.source.name for task in tasks))
    progress(
        f"Converting {components} on the {'CPU' if device == _CPU else 'GPU'}: {cost.download_bytes / 1e9:.1f} GB to "
        f"download, {cost.store_bytes / 1e9:.1f} GB to store, {cost.peak_disk_bytes / 1e9:.1f} GB of disk at the peak"
    )
    bar = ByteProgressBar(sum(task.output_bytes for task in tasks))
    done_bytes = 0
    last_report_time = time.monotonic()
    with closing(_iter_ready_tasks(store, tasks, progress)) as ready_tasks:
        for count, (task, shard_directory) in enumerate(ready_tasks, 1):
            run_task(task, shard_directory, device)
            done_bytes += task.output_bytes
            if count == len(tasks) or time.monotonic() - last_report_time >= PROGRESS_INTERVAL_SECONDS:
                label = f"Converted {count} of {len(tasks)}: {task.path.relative_to(store).with_suffix('')}"
                progress(bar.format_line(label, done_bytes))
                last_report_time = time.monotonic()
    shutil.rmtree(store / DOWNLOAD_DIRECTORY, ignore_errors=True)


def _group_by_pin(tasks: Sequence[ConversionTask]) -> list[tuple[Pin | None, list[ConversionTask]]]:
    """Group consecutive tasks by the commit that they download from. Local sources have None."""
    return [(pin, list(group)) for pin, group in groupby(tasks, lambda task: task.source.pin)]


def _get_download_directory(store: Path, pin: Pin) -> Path:
    return store / DOWNLOAD_DIRECTORY / pin.revision


def _iter_ready_tasks(
    store: Path, tasks: Sequence[ConversionTask], progress: ProgressCallback
) -> Generator[tuple[ConversionTask, Path], None, None]:
    """Yield each task with the directory of its shards. Hub shards are prefetched, and deleted after their last use."""
    for pin, pin_tasks in _group_by_pin(tasks):
        if pin is None:
            yield from ((task, task.source.directory) for task in pin_tasks)
            continue
        directory = _get_download_directory(store, pin)
        task_shards = [task.shards for task in pin_tasks]
        all_shards = {shard for shards in task_shards for shard in shards}
        with closing(ShardDownloader(pin, directory, all_shards, progress)) as downloader:
            for task, shards in zip(pin_tasks, schedule_shards(task_shards), strict=True):
                downloader.retain_shards(shards, wait_for=task.shards)
                for shard in task.shards:
                    task.source.check_shard(directory, shard)
                yield task, directory
        shutil.rmtree(directory)
