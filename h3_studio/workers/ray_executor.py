"""The executor of `h3 serve --workers N`: a pool of Ray actors. Import it after `ray_cluster.connect_to_ray`."""

import itertools
import logging
import pickle
import queue
import secrets
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError

from h3_core import Model
from h3_engine.errors import GenerationError, H3Error, InputError
from h3_engine.pipeline.prompt_channel import take_prompt
from h3_engine.pipeline.task_context import TaskContext, TaskEvent
from h3_engine.plan.plans import Plan, PlanSummary
from h3_engine.plan.tasks import StreamTask, Task
from h3_engine.schema.events import Event, Progress
from h3_studio.workers.executor import JobContext, wait_for_worker
from h3_studio.workers.ray_worker import RayWorker, WorkerFailure, compute_checkpoint_digest
from h3_studio.workers.task_transfer import pack_message

_HEALTH_CHECK_SECONDS, _RESTART_DELAY_SECONDS = 5, 10
# A dead machine also loses its objects, and Ray kills a worker when its machine runs out of memory.
_WORKER_DEATH_ERRORS = (RayActorError, ObjectLostError, OutOfMemoryError)

logger = logging.getLogger(__name__)


class RayExecutor:
    """An `Executor` that gives each job one worker. `model` only plans and writes; each worker loads its own."""

    def __init__(self, model: Model, worker_count: int) -> None:
        self.model, self.max_concurrent_jobs = model, worker_count
        gpu_count = int(ray.cluster_resources().get("GPU", 0))
        if 0 < gpu_count < worker_count:
            raise InputError(f"--workers is {worker_count}, but Ray has {gpu_count} GPUs; give at most {gpu_count}.")
        self._actor_class: Any = ray.remote(RayWorker).options(
            num_cpus=0, num_gpus=min(gpu_count, 1), max_concurrency=2
        )
        self._live_workers: set[Any] = set()
        self._idle_workers = queue.SimpleQueue[Any]()
        self._closed = threading.Event()
        with ThreadPoolExecutor(worker_count) as pool:
            for started in [pool.submit(self._start_worker) for _ in range(worker_count)]:
                started.result()
        threading.Thread(target=self._replace_dead_idle_workers, name="ray-health", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def run_plan(
        self, plan: Plan, previews: bool = False, prompt_channel: Path | None = None, job: JobContext | None = None
    ) -> Generator[Event, None, None]:
        with closing(_WorkerLease(self, job)) as lease:
            yield from self.model.run(plan, previews, run_task=lease.run_task, prompt_channel=prompt_channel)

    def estimate_quota(self, plan: PlanSummary) -> dict[str, int]:
        return {}

    def count_live_workers(self) -> int:
        return len(self._live_workers)

    def compile_package(self) -> Iterator[str]:
        raise H3Error("Each worker's machine needs its own package; run h3 compile there, and restart the server.")

    def verify_accuracy(self) -> Iterator[str]:
        worker = self.acquire_worker(None)
        try:
            yield from _receive_messages(worker.verify_accuracy.remote())
        finally:
            self.release_worker(worker)

    def acquire_worker(self, job: JobContext | None) -> Any:
        """Wait for an idle worker that responds, so that one which died while idle does not use up a job's retry."""
        while not self._check_worker(worker := wait_for_worker(self._idle_workers, job)):
            pass
        return worker

    def release_worker(self, worker: Any) -> None:
        self._idle_workers.put(worker)

    def replace_worker(self, worker: Any) -> None:
        """Kill `worker`, and add a new one to the pool once it has loaded the model."""

        def start_until_successful() -> None:
            for delay in itertools.chain([0], itertools.repeat(_RESTART_DELAY_SECONDS)):
                if self._closed.wait(delay):
                    return
                try:
                    return self._start_worker()
                except H3Error as error:
                    logger.error("%s", error)

        self._live_workers.discard(worker)
        if not self._closed.is_set():
            logger.warning("A worker has failed, and is being replaced.")
            ray.kill(worker)
            threading.Thread(target=start_until_successful, name="ray-restart", daemon=True).start()

    def _start_worker(self) -> None:
        settings = self.model.settings
        worker = self._actor_class.remote()
        digest = compute_checkpoint_digest(self.model.checkpoint)
        try:
            failure = ray.get(worker.load_model.remote(settings.model_repo, settings.quant, digest))
        except RayError as error:
            failure = H3Error(f"A worker could not load the model: {str(error).strip().splitlines()[-1]}")
        if failure is not None:
            raise failure  # Ray stops the actor when its last handle is dropped
        self._live_workers.add(worker)
        self._idle_workers.put(worker)

    def _check_worker(self, worker: Any) -> bool:
        """Return whether `worker` is alive. If it is not, replace it."""
        try:
            ray.get(worker.list_missing_files.remote(()))
        except _WORKER_DEATH_ERRORS:
            self.replace_worker(worker)
            return False
        return True

    def _replace_dead_idle_workers(self) -> None:
        while not self._closed.wait(_HEALTH_CHECK_SECONDS):
            for _ in range(self._idle_workers.qsize()):
                with suppress(queue.Empty):
                    if self._check_worker(worker := self._idle_workers.get_nowait()):
                        self.release_worker(worker)


class _WorkerLease:
    """One job's worker. If it dies, its task runs again on another one, once per job."""

    def __init__(self, executor: RayExecutor, job: JobContext | None) -> None:
        self._executor, self._job = executor, job
        self._worker: Any = None
        self._has_retried = False

    def close(self) -> None:
        if self._worker is not None:
            self._executor.release_worker(self._worker)

    def run_task(self, task: Task, context: TaskContext) -> Generator[TaskEvent, None, None]:
        delivered_count = 0  # of the events other than Progress, which a second run repeats in the same order
        while True:
            self._worker = self._worker or self._executor.acquire_worker(self._job)
            try:
                with closing(_run_on_worker(self._worker, task, context)) as events:
                    skip_count = delivered_count
                    for event in events:
                        if not isinstance(event, Progress):
                            if (skip_count := skip_count - 1) >= 0:
                                continue
                            delivered_count += 1
                        yield event
                return
            except (*_WORKER_DEATH_ERRORS, WorkerFailure) as error:
                self._executor.replace_worker(self._worker)
                self._worker = None
                if isinstance(error, WorkerFailure):
                    raise
            # A stream's viewer has already seen its frames, which prompts sent while it ran may have changed.
            if self._has_retried or (isinstance(task, StreamTask) and delivered_count):
                cause = "Two workers died while running this job" if self._has_retried else "The stream's worker died"
                raise GenerationError(f"{cause}; try again, or with a smaller clip.", code="worker_died")
            self._has_retried = True


def _run_on_worker(worker: Any, task: Task, context: TaskContext) -> Generator[TaskEvent, None, None]:
    """Closing the generator stops the task at its next event and waits for that."""
    channel = context.prompt_channel
    call_id = secrets.token_hex(8)
    message = pack_message((task, replace(context, prompt_channel=None)))
    for file in ray.get(worker.list_missing_files.remote(message.files)):
        for offset, chunk in file.iter_chunks():
            ray.get(worker.write_chunk.remote(file, offset, chunk))
    references = worker.run_task.remote(call_id, message, channel is not None)
    try:
        for event in _receive_messages(references):
            yield event
            if prompt := take_prompt(channel):
                worker.send_prompt.remote(pickle.dumps(prompt))
    except GeneratorExit:
        with suppress(RayError):
            worker.stop_task.remote(call_id)
            ray.get(references.completed())
        raise


def _receive_messages(references: Any) -> Iterator[Any]:
    """Yield a worker's messages, and raise an error that it sent as a message."""
    for reference in references:
        if isinstance(message := pickle.loads(ray.get(reference)), H3Error):
            raise message
        yield message
