"""Transfers tasks and their events between the server process and a ZeroGPU worker, as files in a spool directory.

The pipe of `spaces` is unsuitable for large messages:
- Its buffer is small, so a busy server process would block the worker and consume the user's quota.
- A worker that is killed in the middle of a message blocks the reader forever.
- Its pickler moves tensors to /dev/shm, which in a container can be smaller than one reference image's tensors.
"""

import pickle
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from h3_engine.schema.events import Progress

_STOP_FILE_NAME = "stop"  # created by the server process to stop the worker


def write_message(message: object, path: Path) -> Path:
    with path.open("wb") as file:
        pickle.dump(message, file, protocol=5)  # protocol 5 writes arrays without copying them
    return path


def read_message(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def consume_message(path: Path) -> Any:
    """Load the message at `path` and delete the file."""
    message = read_message(path)
    path.unlink()
    return message


def send_events(events: Generator[object, None, None], spool_directory: Path) -> Iterator[Progress | Path]:
    """In the worker, yield small events directly and all others as paths in `spool_directory`."""
    with closing(events):
        for index, event in enumerate(events):
            if (spool_directory / _STOP_FILE_NAME).exists():
                return
            if isinstance(event, Progress) and event.preview is None:
                yield event
            else:
                yield write_message(event, spool_directory / str(index))


def receive_events(start_worker: Callable[[], Iterator[Any]], spool_directory: Path) -> Generator[Any, None, None]:
    """In the server process, yield the messages of `start_worker()`, loading those that were sent as files.

    Closing the generator stops the worker at its next event and waits for it. A thread drains the worker, because in
    `spaces` 0.53 a worker blocks until its next item is requested, so a slow mp4 encoder would hold the GPU.
    """
    messages: SimpleQueue[Any] = SimpleQueue()

    def drain_worker() -> None:
        try:
            for message in start_worker():
                messages.put(message)
        finally:
            messages.put(None)

    with ThreadPoolExecutor(1, "spool") as pool:
        drained = pool.submit(copy_context().run, drain_worker)  # the context identifies whose quota is charged
        try:
            while (message := messages.get()) is not None:
                yield consume_message(message) if isinstance(message, Path) else message
        except BaseException:  # including GeneratorExit
            (spool_directory / _STOP_FILE_NAME).touch()
            raise
    drained.result()
