"""Jobs: requests that run independently of the connection that submitted them. `job_manager` schedules them."""

import asyncio
import copy
import secrets
import threading
import time
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from h3_engine.errors import H3Error
from h3_engine.media.fmp4 import Segment
from h3_engine.schema.events import Progress
from h3_engine.schema.options import list_input_files
from h3_engine.schema.request import Request, StreamRequest


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class JobSpec:
    """Everything that is needed to run a job, as plain data."""

    request: Request | StreamRequest
    rewrite_prompt: bool = False
    previews: bool = False  # whether Progress events carry preview frames
    accepts_prompts: bool = False  # whether a stream takes new prompts while it runs
    client_id: str = ""  # whose share of the queue and the disk the job uses
    idempotency_key: str | None = None  # submitting the same key again returns the first job
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON that the submitter reads back
    is_durable: bool = False  # whether the job also survives an orderly shutdown, and not only a crash
    upload_directory: Path | None = None  # holds uploads of this job alone, and is deleted with it
    journal_directory: Path | None = None  # holds the tasks that the job's predecessor finished
    rewritten_by: str | None = None  # who rewrote the prompts for the job's predecessor


@dataclass(frozen=True)
class Clip:
    """One mp4 of a job's result."""

    path: Path
    report: dict[str, Any]
    prompt: str  # after rewriting


@dataclass(frozen=True)
class StreamSegment:
    segment: Segment
    total_frames: int  # planned length of the stream
    output_path: Path  # where the complete mp4 will be written


@dataclass(frozen=True)
class Waiting:
    """Why an unfinished job has no progress yet."""

    reason: Literal["queue", "planning", "gpu", "weights"]
    position: int = 0  # in the queue: the number of queued jobs that start earlier
    num_running: int = 0  # in the queue: the number of running jobs
    message: str = ""  # for the weights: the latest line of their download or conversion


JobEvent = Progress | StreamSegment | Clip | Waiting


class Job:
    """The state of one request. Only the service modifies it; any thread or event loop may read it."""

    def __init__(self, spec: JobSpec, output_directory: Path) -> None:
        self.id = secrets.token_hex(16)  # unguessable: knowing it is the authorization to access the job
        self.spec, self.output_directory = spec, output_directory
        self.status = JobStatus.QUEUED
        self.created_at = time.time()
        self.started_at: float | None = None
        self.finished_at: float | None = None
        self.crash_count = 0  # how often the server died while the job was running
        self.events: list[Progress | StreamSegment | Clip] = []
        self.waiting: Waiting | None = None
        self.progress: Progress | None = None  # the latest
        self.error: H3Error | None = None
        self.continuation_spec: JobSpec | None = None  # of the job that would finish this one's remaining tasks
        self.cancel_event = threading.Event()
        self._preview_index: int | None = None
        self._readers: set[object] = set()
        self._last_viewed = time.monotonic()
        self._next_update = _make_update_future()

    @property
    def is_finished(self) -> bool:
        return self.status not in (JobStatus.QUEUED, JobStatus.RUNNING)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.spec.request, StreamRequest)

    @property
    def can_continue(self) -> bool:
        return self.status == JobStatus.FAILED and self.continuation_spec is not None

    @property
    def clips(self) -> list[Clip]:
        """The result so far. A failed or cancelled job keeps the variations and windows that it finished."""
        return [event for event in self.events if isinstance(event, Clip)]

    @property
    def unviewed_seconds(self) -> float:
        return 0.0 if self._readers else time.monotonic() - self._last_viewed

    def list_paths(self) -> list[Path]:
        """Return the inputs and directories that the job needs until it has finished."""
        spec = self.spec
        directories = [self.output_directory, spec.upload_directory, spec.journal_directory]
        return [*map(Path, list_input_files(spec.request)), *filter(None, directories)]

    def mark_viewed(self) -> None:
        """Keep a stream running. A client that polls calls this; `iter_events` does so itself."""
        self._last_viewed = time.monotonic()

    async def iter_events(self, with_waiting: bool = False) -> AsyncGenerator[JobEvent, None]:
        """Yield every event from the first, then raise the job's error if it has one. Closing this does not cancel.

        A job that has already finished yields no Progress.
        """
        events = self.events
        index = 0
        last_waiting = None
        self._readers.add(reader := object())
        try:
            while True:
                # Read in this order, so that no update can fall between the check and the wait.
                next_update, is_finished, waiting = self._next_update, self.is_finished, self.waiting
                if with_waiting and waiting not in (None, last_waiting):
                    assert waiting is not None
                    yield (last_waiting := waiting)
                while index < len(events):
                    yield events[index]
                    index += 1
                if is_finished:
                    break
                await asyncio.wrap_future(next_update)
        finally:
            self.mark_viewed()
            self._readers.remove(reader)
        if self.error is not None:
            raise copy.copy(self.error)  # raising the original would attach this caller's frames to the job

    async def wait_until_finished(self) -> None:
        while True:
            next_update = self._next_update
            if self.is_finished:
                return
            await asyncio.wrap_future(next_update)

    def add_event(self, event: JobEvent) -> None:
        if isinstance(event, Waiting):
            self.waiting = event
        else:
            if isinstance(event, Progress):
                self._set_progress(event)
            self.waiting = None
            self.events.append(event)
        self._notify_readers()

    def mark_running(self) -> None:
        self.started_at = time.time()
        self.waiting = None
        self.status = JobStatus.RUNNING
        self._notify_readers()

    def mark_finished(self, status: JobStatus, error: H3Error | None) -> None:
        # A finished job stays in memory as long as its result. Current readers hold the previous, complete list.
        self.events = [event for event in self.events if not isinstance(event, Progress)]
        self.progress = self.progress and replace(self.progress, preview=None)
        self.finished_at = time.time()
        self.waiting = None
        self.error = error
        self.status = status
        self._notify_readers()

    def _set_progress(self, progress: Progress) -> None:
        self.progress = progress
        if progress.preview is not None:  # keep only the latest preview: a long video has thousands
            if self._preview_index is not None and isinstance(previous := self.events[self._preview_index], Progress):
                self.events[self._preview_index] = replace(previous, preview=None)
            self._preview_index = len(self.events)

    def _notify_readers(self) -> None:
        update, self._next_update = self._next_update, _make_update_future()
        update.set_result(None)


def _make_update_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # so that one cancelled reader cannot cancel it for the others
    return future
