"""The executor that runs GPU work in the current process."""

import queue
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import h3_core
from h3_engine.errors import GenerationError, H3Error
from h3_engine.output.interruption import check_cancelled
from h3_engine.pipeline.task_context import TaskContext, TaskEvent
from h3_engine.plan.plans import Plan, PlanSummary
from h3_engine.plan.tasks import Task
from h3_engine.schema.events import Event
from h3_studio.workers.executor import JobContext, wait_for_worker
from spaces_constant_binding_patch import PackageError


class LocalExecutor:
    """An `Executor` for one model, which runs one job, compilation or verification at a time."""

    max_concurrent_jobs = 1

    def __init__(self, model: h3_core.Model) -> None:
        self._idle_models = queue.SimpleQueue[h3_core.Model]()
        self._idle_models.put(model)

    def run_plan(
        self, plan: Plan, previews: bool = False, prompt_channel: Path | None = None, job: JobContext | None = None
    ) -> Generator[Event, None, None]:
        job = job or JobContext()

        def report_weights_progress(line: str) -> None:
            check_cancelled(job.cancel_event)  # a conversion yields no event, so closing the generator cannot stop it
            job.on_weights_progress(line)

        with self._acquire_model(job) as model:

            def run_task(task: Task, context: TaskContext) -> Generator[TaskEvent, None, None]:
                model.prepare_weights(task, report_weights_progress)
                yield from model.run_task(task, context)

            yield from model.run(plan, previews, run_task=run_task, prompt_channel=prompt_channel)

    def estimate_quota(self, plan: PlanSummary) -> dict[str, int]:
        return {}

    def count_live_workers(self) -> int:
        return 1

    def compile_package(self) -> Iterator[str]:
        with self._acquire_model() as model:
            yield from h3_core.build_package(model)

    def verify_accuracy(self) -> Iterator[str]:
        from benchmarks.accuracy import iter_report_lines

        with self._acquire_model() as model:
            yield from iter_report_lines(model)

    @contextmanager
    def _acquire_model(self, job: JobContext | None = None) -> Iterator[h3_core.Model]:
        model = wait_for_worker(self._idle_models, job)
        try:
            with translate_device_errors():
                yield model
        finally:
            self._idle_models.put(model)


@contextmanager
def translate_device_errors() -> Iterator[None]:
    """Raise package and out-of-memory errors as a plain `H3Error`, whose message is shown to the user."""
    try:
        yield
    except PackageError as error:
        raise H3Error(str(error), code=GenerationError.code) from error
    except torch.OutOfMemoryError as error:
        message = "The GPU ran out of memory; choose a smaller canvas or a shorter duration."
        raise H3Error(message, code=GenerationError.code) from error
