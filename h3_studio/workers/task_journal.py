"""Stores the events of finished tasks, so that a continued job replays them without a GPU, bit for bit."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path

from h3_engine.pipeline.task_context import TaskEvent
from h3_engine.schema.events import Progress, TaskFinished
from h3_engine.utils.checksums import find_damaged_entries, write_directory_checksums
from h3_engine.utils.disk_cache import delete_entry
from h3_studio.workers.file_transport import read_message, write_message


class TaskJournal:
    """One directory per task index, with one file per event. Without a `directory`, it stores nothing."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def has_task(self, index: int) -> bool:
        directory = self._directory and self._directory / str(index)
        return directory is not None and directory.is_dir() and not find_damaged_entries(directory)

    def replay_task(self, index: int) -> Iterator[TaskEvent]:
        assert self._directory is not None
        paths = (self._directory / str(index)).glob("[0-9]*")
        return map(read_message, sorted(paths, key=lambda path: int(path.name)))

    def record_task(self, index: int, events: Generator[TaskEvent, None, None]) -> Iterator[TaskEvent]:
        """Yield `events` and store them. A task that fails, or does not fit on the disk, is not stored."""
        directory = self._directory and self._directory / f"{index}.partial"
        has_finished = False
        if directory:
            delete_entry(directory)  # of an earlier attempt that failed
        with closing(events):
            for event_index, event in enumerate(events):
                if directory and not isinstance(event, Progress):
                    try:
                        directory.mkdir(parents=True, exist_ok=True)
                        write_message(event, directory / str(event_index))
                    except OSError:
                        delete_entry(directory)
                        directory = None
                has_finished |= isinstance(event, TaskFinished)
                yield event
        if directory and has_finished:
            with suppress(OSError):
                write_directory_checksums(directory)
                directory.rename(directory.with_suffix(""))
