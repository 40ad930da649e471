"""Schedules jobs, records them in the job store, and deletes each with its result."""

import contextvars
import copy
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from h3_engine.errors import GenerationError, H3Error, InputError
from h3_engine.output.interruption import CancelledError
from h3_engine.utils.atomic_files import is_disk_full
from h3_engine.utils.disk_cache import delete_entry
from h3_studio.service.fairness import FairQueue, check_queue_capacity
from h3_studio.service.job_store import JobStore
from h3_studio.service.jobs import Job, JobEvent, JobSpec, JobStatus, Waiting
from h3_studio.service.storage import FileStore

STREAM_GRACE_SECONDS = 15.0  # a stream without a viewer is cancelled after this long
MAX_JOBS_WITHOUT_RESULT = 1000  # finished ones; the disk limit bounds those with a result
_SHUTDOWN_TIMEOUT_SECONDS = 5

logger = logging.getLogger(__name__)


class JobManager:
    """Runs at most `max_concurrent_jobs` at a time, alternating between clients. Every method is thread-safe.

    `run_job(job)` yields the job's events, and raises `CancelledError` soon after `job.cancel_event` is set. It is
    iterated to its end on one thread. A web framework would advance it from different threads, and might never close
    it when a client disconnects, which would leave the GPU reserved.
    """

    def __init__(
        self,
        run_job: Callable[[Job], Iterator[JobEvent]],
        max_concurrent_jobs: int,
        queue_size: int,
        file_store: FileStore,
        job_store: JobStore | None = None,
    ) -> None:
        self._run_job, self._max_concurrent_jobs, self._queue_size = run_job, max_concurrent_jobs, queue_size
        self._file_store, self._job_store = file_store, job_store or JobStore()
        self._jobs: dict[str, Job] = {}  # in submission order
        self._jobs_by_key: dict[str, Job] = {}
        self._queue = FairQueue[Job]()
        self._contexts: dict[Job, contextvars.Context] = {}  # of queued jobs
        self._running_jobs: set[Job] = set()
        self._started_jobs = queue.SimpleQueue[Job | None]()  # for the threads; None ends one
        self._threads: list[threading.Thread] = []
        self._is_closed = False
        self._lock = threading.RLock()
        self.finish_listeners: list[Callable[[Job], None]] = []
        with self._lock:
            for job in self._job_store.load_jobs():
                self._restore_job(job)
        file_store.eviction_listeners.append(self.delete_expired_jobs)

    def start(self) -> None:
        """Start the eviction of old files and jobs, and the jobs that were recovered from the job store."""
        self._file_store.start_eviction()
        with self._lock:
            self._start_queued_jobs()

    def submit_job(self, spec: JobSpec) -> Job:
        """Queue a job, or return the one with the same `idempotency_key`. Raise QueueFullError if it does not fit."""
        with self._lock:
            if job := self.find_job_by_key(spec.idempotency_key):
                return job
            if self._is_closed:
                raise H3Error("The server is shutting down; try again later.", code="unavailable")
            self.check_capacity(spec.client_id)
            job = Job(spec, self._file_store.make_entry_path())
            self._job_store.save_job(job)
            self._register_job(job)
            self._enqueue_job(job)
            self._start_queued_jobs()
        return job

    def continue_job(self, job: Job) -> Job:
        """Submit a job that reuses the finished tasks of `job` and runs the rest, in the caller's context."""
        if not job.can_continue:
            message = f"This job is {job.status}; only one that ZeroGPU refused a booking can be continued."
            raise InputError(message, code="not_continuable", param="job_id")
        assert job.continuation_spec is not None
        return self.submit_job(job.continuation_spec)

    def check_capacity(self, client_id: str, arriving_client_ids: Sequence[str] = ()) -> None:
        """Raise QueueFullError unless `client_id` may submit a job after one job of each `arriving_client_ids`."""
        with self._lock:
            free_slot_count = self._max_concurrent_jobs - len(self._running_jobs)
            waiting_client_ids = [*self._queue.client_ids, *arriving_client_ids][free_slot_count:]
        check_queue_capacity(waiting_client_ids, client_id, self._queue_size, "jobs")

    def get_job(self, job_id: object) -> Job | None:
        return self._jobs.get(job_id) if isinstance(job_id, str) else None

    def require_job(self, job_id: object) -> Job:
        if (job := self.get_job(job_id)) is None:
            message = "There is no job with this id; it has expired, or was deleted."
            raise InputError(message, code="job_not_found", param="job_id")
        return job

    def find_job_by_key(self, idempotency_key: str | None) -> Job | None:
        return None if idempotency_key is None else self._jobs_by_key.get(idempotency_key)

    def list_jobs(self) -> list[Job]:
        """Return all jobs, oldest first."""
        return list(self._jobs.values())

    def count_queued_jobs(self) -> int:
        return len(self._queue)

    def count_running_jobs(self) -> int:
        return len(self._running_jobs)

    def cancel_job(self, job: Job) -> None:
        """Remove a queued job, or stop a running one at the end of its current step. A finished job is unaffected."""
        with self._lock:
            job.cancel_event.set()
            if self._queue.remove_item(job):
                del self._contexts[job]
                self._finish_job(job, JobStatus.CANCELLED, CancelledError("The job was cancelled before it started."))
                self._update_queue_positions()
            elif job in self._running_jobs:  # so that a restart before it has stopped does not run it again
                error = CancelledError("The job was cancelled.")
                self._save_job(_copy_with(job, status=JobStatus.CANCELLED, error=error, finished_at=time.time()))

    def delete_job(self, job: Job) -> None:
        """Cancel the job, and delete its record and files. A running job's files are deleted once it has stopped."""
        with self._lock:
            if self._jobs.pop(job.id, None) is None:
                return
            # If a record's deletion has failed, a restart recovers two jobs with the same key.
            if (key := job.spec.idempotency_key) is not None and self._jobs_by_key.get(key) is job:
                del self._jobs_by_key[key]
            self._update_store(lambda: self._job_store.delete_job(job.id))
            self.cancel_job(job)
            if job.is_finished:
                self._delete_files(job)

    def delete_expired_jobs(self) -> None:
        """Delete the finished jobs whose result was evicted. One without a result expires after the same time."""
        finished_jobs = [job for job in self.list_jobs() if job.is_finished]
        expired_jobs = [job for job in finished_jobs if job.clips and not job.clips[0].path.exists()]
        for index, job in enumerate(job for job in reversed(finished_jobs) if not job.clips):
            if index >= MAX_JOBS_WITHOUT_RESULT or time.time() - (job.finished_at or 0) > self._file_store.keep_seconds:
                expired_jobs.append(job)
        for job in expired_jobs:
            self.delete_job(job)

    def close(self) -> None:
        """Stop all jobs and delete all files. Durable jobs keep theirs, and unfinished ones run at the next start."""
        if self._is_closed:
            return
        self._file_store.stop_eviction()
        with self._lock:
            for job in reversed(self.list_jobs()):
                if not job.spec.is_durable:
                    self.delete_job(job)
                elif job.status == JobStatus.RUNNING and not job.cancel_event.is_set():
                    self._save_job(_copy_with(job, status=JobStatus.QUEUED, events=[]))
                    job.cancel_event.set()
            self._is_closed = True
            self._job_store.close()
        for _ in self._threads:
            self._started_jobs.put(None)
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._file_store.delete_all_except(path for job in self.list_jobs() for path in job.list_paths())

    def _run_started_jobs(self) -> None:
        """A thread serves many jobs, because torch caches cuDNN's plans per thread, and a new one builds them again."""
        while (job := self._started_jobs.get()) is not None:
            self._contexts.pop(job).run(self._execute_job, job)
            del job  # an idle thread must not keep a deleted job's prompt and events alive

    def _execute_job(self, job: Job) -> None:
        status, failure = JobStatus.COMPLETED, None
        try:
            for event in self._run_job(job):
                job.add_event(event)
        except H3Error as error:
            status = JobStatus.CANCELLED if isinstance(error, CancelledError) else JobStatus.FAILED
            failure = copy.copy(error)  # drops the traceback, whose frames reference the plan's decoded inputs
        except Exception as error:  # its message may contain paths or secrets, so only the log gets it
            logger.exception("A job failed.")
            message = f"The run failed with {type(error).__name__}; try again, or with a smaller clip."
            status, failure = JobStatus.FAILED, GenerationError(message)
            if is_disk_full(error):
                failure = GenerationError("The server's disk is full; try again later.", code="disk_full")
        with self._lock:
            self._running_jobs.remove(job)
            self._finish_job(job, status, failure)
            self._start_queued_jobs()

    def _cancel_when_unviewed(self, job: Job) -> None:
        while not job.is_finished and not job.cancel_event.wait(STREAM_GRACE_SECONDS / 10):
            if job.unviewed_seconds > STREAM_GRACE_SECONDS:
                self.cancel_job(job)

    # The callers of the methods below hold `_lock`.

    def _register_job(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._file_store.set_owner(job.output_directory, job.spec.client_id, "result")
        if job.spec.idempotency_key is not None:
            self._jobs_by_key[job.spec.idempotency_key] = job

    def _restore_job(self, job: Job) -> None:
        if not job.is_finished:  # it starts again from the beginning
            delete_entry(job.output_directory)
            job.output_directory = self._file_store.make_entry_path()
        self._register_job(job)
        if job.is_finished:
            for clip in job.clips:  # so that extending it still uses its latents
                with suppress(OSError):
                    self._file_store.index_result(clip.path)
            return
        job.crash_count += job.status == JobStatus.RUNNING
        if job.is_stream or job.crash_count > 1:  # the job itself may be what kills the server
            cause = "during this stream" if job.is_stream else "twice while this job was running"
            job.mark_finished(JobStatus.FAILED, GenerationError(f"The server stopped {cause}; submit it again."))
        else:
            job.status = JobStatus.QUEUED
            self._enqueue_job(job)
        self._save_job(job)

    def _enqueue_job(self, job: Job) -> None:
        self._file_store.pin_paths(job.list_paths())
        # The context holds the HTTP request, from which ZeroGPU determines whose quota is charged.
        self._contexts[job] = contextvars.copy_context()
        self._queue.add_item(job, job.spec.client_id)
        if job.is_stream:
            threading.Thread(target=self._cancel_when_unviewed, args=(job,), name="stream-grace", daemon=True).start()

    def _start_queued_jobs(self) -> None:
        while self._queue and len(self._running_jobs) < self._max_concurrent_jobs and not self._is_closed:
            job = self._queue.pop_next()
            job.mark_running()
            self._save_job(job)
            self._running_jobs.add(job)
            self._started_jobs.put(job)
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) < len(self._running_jobs):
                self._threads.append(threading.Thread(target=self._run_started_jobs, name="job", daemon=True))
                self._threads[-1].start()
        self._update_queue_positions()

    def _update_queue_positions(self) -> None:
        for position, job in enumerate(self._queue):
            if (waiting := Waiting("queue", position, len(self._running_jobs))) != job.waiting:
                job.add_event(waiting)

    def _finish_job(self, job: Job, status: JobStatus, error: H3Error | None) -> None:
        if not job.clips:
            delete_entry(job.output_directory)
        self._file_store.unpin_paths(job.list_paths())
        # Stored first: a client that has seen the outcome must also find it after a crash.
        self._save_job(_copy_with(job, status=status, error=error, finished_at=time.time()))
        if job.id not in self._jobs:
            self._delete_files(job)
        job.mark_finished(status, error)
        for listener in self.finish_listeners:
            listener(job)

    def _delete_files(self, job: Job) -> None:
        for directory in filter(None, [job.output_directory, job.spec.upload_directory]):
            self._file_store.delete_unless_pinned(directory)  # another job may be extending the result

    def _save_job(self, job: Job) -> None:
        if job.id in self._jobs:
            self._update_store(lambda: self._job_store.save_job(job))

    def _update_store(self, update: Callable[[], None]) -> None:
        """A failed write loses only the recovery after a restart, so the job goes on."""
        try:
            if not self._is_closed:
                update()
        except H3Error as error:
            logger.error("%s", error)


def _copy_with(job: Job, **attributes: object) -> Job:
    snapshot = copy.copy(job)
    vars(snapshot).update(attributes)
    return snapshot
