"""The ZeroGPU executor: the one `spaces.GPU` function, the tasks that share a booking, and the scheduler's refusals."""

import math
import tempfile
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Literal

import gradio as gr
import spaces

import h3_aoti
from h3_core import Model
from h3_engine.cost.estimator import Estimate
from h3_engine.cost.suggestions import suggest_smaller_request
from h3_engine.errors import GenerationError, H3Error, InputError
from h3_engine.output.interruption import check_cancelled
from h3_engine.pipeline.task_context import ContinuationState, TaskContext, TaskEvent
from h3_engine.plan.plans import Plan, PlanSummary
from h3_engine.plan.tasks import Task
from h3_engine.plan.workload import ClipWorkload, Workload
from h3_engine.planning.addons import is_addon_available
from h3_engine.schema.events import Event
from h3_engine.settings import Settings
from h3_studio.workers import file_transport, spaces_compat
from h3_studio.workers.executor import JobContext, QuotaError
from h3_studio.workers.fork_lock import install_fork_lock
from h3_studio.workers.local import LocalExecutor, translate_device_errors
from h3_studio.workers.read_rate import measure_read_rate
from h3_studio.workers.task_journal import TaskJournal

SIGNED_OUT_QUOTA_SECONDS = 120  # per day, and the largest booking that every account is known to be granted
MAX_BOOKING_QUOTA_SECONDS = 2400  # of a PRO account
VERIFY_SECONDS = 240


def get_booking_seconds(estimate: Estimate, settings: Settings) -> int:
    """Return the `duration` for `spaces.GPU`."""
    if settings.gpu_size == "xlarge":
        return estimate.booking
    # `large` is half a GPU, so compute takes twice as long. Divide out the factor that `spaces` applies to that size.
    return math.ceil((2 * estimate.seconds + estimate.cold_seconds) / spaces_compat.get_duration_factor())


def get_quota_seconds(estimate: Estimate, settings: Settings) -> int:
    """Return the remaining quota that a user needs to be admitted. Only the actual run time is charged."""
    factor = 2 if settings.gpu_size == "xlarge" else spaces_compat.get_duration_factor()
    return round(get_booking_seconds(estimate, settings) * factor)


@dataclass(frozen=True)
class WorkerCall:
    """A worker's complete input. A warm worker was forked for an earlier request and sees no later server state."""

    action: Literal["run", "compile", "verify"]
    booking_seconds: int
    has_package: bool  # whether the server process has loaded a compiled package
    tasks_path: Path | None = None  # for "run": the pickled tasks and the first one's context, in the spool directory
    task_count: int = 0  # how many of them to run
    is_storyboard: bool = False


class TaskBoundary:
    """A worker's message between the events of two tasks."""


class ZeroGpuExecutor:
    """An `Executor` that puts as many consecutive tasks into one booking as the scheduler admits.

    Create it once, before the app is launched: each function decorated with `spaces.GPU` has its own workers.
    """

    max_concurrent_jobs = 8  # each has its own worker, so the limit is host memory for plans and mp4 encoders

    def __init__(self, model: Model) -> None:
        self.model = model
        self._has_tiny_decoder = is_addon_available("tiny_decoder", model.checkpoint, model.settings)
        install_fork_lock()
        if model.settings.device == "cuda" and (store := model.engine.weights.store):
            model.engine.read_bytes_per_second = measure_read_rate(list(store.rglob("*.safetensors")))

        @spaces.GPU(duration=lambda call: call.booking_seconds, size=model.settings.gpu_size)
        def call_worker(call: WorkerCall) -> Generator[Any, None, None]:
            # `spaces` discards a worker that raises, and forwards the message of a gr.Error only.
            try:
                with translate_device_errors():
                    yield from _handle_call(model, call)
            except (InputError, GenerationError) as error:  # specific to this request, so keep the worker warm
                yield error
            except H3Error as error:
                raise gr.Error(str(error)) from error

        self.call_worker: Callable[[WorkerCall], Generator[Any, None, None]] = call_worker

    def run_plan(
        self, plan: Plan, previews: bool = False, prompt_channel: Path | None = None, job: JobContext | None = None
    ) -> Generator[Event, None, None]:
        with closing(_PlanBookings(self, plan, job or JobContext())) as bookings:
            yield from self.model.run(plan, previews, run_task=bookings.run_task, prompt_channel=prompt_channel)

    def estimate_quota(self, plan: PlanSummary) -> dict[str, int]:
        def count_runs(quota_limit: int) -> int:
            indices = _list_pending_indices(plan)
            run_count = 0
            while indices:
                booked_indices = self.group_tasks(plan, indices, quota_limit)
                indices = indices[len(booked_indices) :]
                run_count += 1
            return run_count

        return {
            "quota_seconds": self.get_quota_seconds(plan.pending_workloads) if plan.pending_workloads else 0,
            "runs": count_runs(MAX_BOOKING_QUOTA_SECONDS),
            "max_runs": count_runs(SIGNED_OUT_QUOTA_SECONDS),
        }

    def count_live_workers(self) -> int:
        return self.max_concurrent_jobs

    def estimate_booking(self, workloads: Sequence[Workload]) -> Estimate:
        """Count previews for every clip, so that a request needs the same quota from the page and the API."""
        workloads = [
            replace(each, decodes_previews=self._has_tiny_decoder) if isinstance(each, ClipWorkload) else each
            for each in workloads
        ]
        return self.model.estimate_workloads(workloads)

    def get_quota_seconds(self, workloads: Sequence[Workload]) -> int:
        return get_quota_seconds(self.estimate_booking(workloads), self.model.settings)

    def group_tasks(self, plan: PlanSummary, indices: Sequence[int], quota_limit: int) -> Sequence[int]:
        """Return the longest prefix of the task `indices` that one booking can run. It has at least one task."""

        def exceeds_limit(count: int) -> bool:
            return self.get_quota_seconds([plan.workloads[index] for index in indices[:count]]) > quota_limit

        max_count = len(indices)
        for position, (previous_index, index) in enumerate(pairwise(indices), 1):
            workload = plan.workloads[index]
            if index != previous_index + 1 and isinstance(workload, ClipWorkload) and workload.has_base_video:
                max_count = position  # it continues a cached task, whose latents only the server process has
                break
        num_further_tasks = bisect_left(range(2, max_count + 1), True, key=exceeds_limit)  # the counts that fit
        return indices[: 1 + num_further_tasks]

    def compile_package(self) -> Iterator[str]:
        return self._run_action("compile", h3_aoti.duration())

    def verify_accuracy(self) -> Iterator[str]:
        return self._run_action("verify", VERIFY_SECONDS)

    def _run_action(self, action: Literal["compile", "verify"], booking_seconds: int) -> Iterator[str]:
        with _translate_zerogpu_errors(get_advice=lambda quota: ""):
            yield from _raise_errors(self.call_worker(WorkerCall(action, booking_seconds, self.model.package.patched)))


class _Booking:
    """A call that the scheduler has admitted. Its worker sends a TaskBoundary before the events of each task."""

    def __init__(self, indices: Sequence[int], messages: Iterator[Any]) -> None:
        """`messages` starts with the events of the first task."""
        self.unread_indices = deque(indices)
        self._messages = messages

    def read_task(self, index: int) -> Generator[TaskEvent, None, None]:
        """Yield the events of task `index`. Skip earlier unread tasks, which were cached after they were booked."""
        while self.unread_indices.popleft() != index:
            for _ in self._read_until_boundary():
                pass
        yield from self._read_until_boundary()

    def _read_until_boundary(self) -> Iterator[TaskEvent]:
        return takewhile(lambda message: not isinstance(message, TaskBoundary), self._messages)


class _PlanBookings:
    """The bookings of one plan. `Model.run` asks for one task at a time, while the worker runs ahead of it."""

    def __init__(self, executor: ZeroGpuExecutor, plan: Plan, job: JobContext) -> None:
        self._executor, self._plan, self._job = executor, plan, job
        self._journal = TaskJournal(None if plan.shots else job.journal_directory)  # shots have their own cache
        self._quota_limit = MAX_BOOKING_QUOTA_SECONDS  # lowered by each refusal
        self._booking: _Booking | None = None
        self._cleanup = ExitStack()  # of the current booking's worker and spool directory

    def close(self) -> None:
        """Stop the current booking's worker, and wait until it has released the GPU."""
        self._cleanup.close()

    def run_task(self, task: Task, context: TaskContext) -> Generator[TaskEvent, None, None]:
        """A `TaskRunner`. Yield the task's events from the journal, the current booking, or else a new booking."""
        index = context.task_index
        if self._journal.has_task(index):
            yield from self._journal.replay_task(index)
            return
        with _translate_zerogpu_errors(partial(self._get_advice, index)):
            if self._booking is None or index not in self._booking.unread_indices:
                self.close()
                self._booking = self._start_booking(context)
            is_last_booking = self._booking.unread_indices[-1] == len(self._plan.tasks) - 1
            events = self._booking.read_task(index)
            # If a later booking is refused, the job's continuation replays this task from the journal.
            yield from events if is_last_booking else self._journal.record_task(index, events)

    def _start_booking(self, context: TaskContext) -> _Booking:
        """Book the task of `context` with as many later ones as the scheduler admits.

        The scheduler does not publish an account's limits. A refusal is free, so it is retried with fewer tasks.
        """
        later_indices = [
            index
            for index in _list_pending_indices(self._plan)
            if index > context.task_index and not self._journal.has_task(index)
        ]
        indices = self._executor.group_tasks(self._plan, [context.task_index, *later_indices], self._quota_limit)
        tasks_path = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="h3-spool-")), "tasks")
        file_transport.write_message(([self._plan.tasks[index] for index in indices], context), tasks_path)
        while True:
            try:
                return self._request_booking(indices, tasks_path)
            except spaces_compat.ZEROGPU_ERRORS as error:
                failure = spaces_compat.parse_error(error)
                if len(indices) == 1 or not failure.may_accept_shorter_booking:
                    raise
            self._quota_limit = self._compute_quota_limit(indices, failure)
            indices = self._executor.group_tasks(self._plan, indices, self._quota_limit)

    def _request_booking(self, indices: Sequence[int], tasks_path: Path) -> _Booking:
        """Wait until a worker has started the tasks `indices`, the first in `tasks_path`. Raise a refusal."""
        model = self._executor.model
        estimate = self._executor.estimate_booking([self._plan.workloads[index] for index in indices])
        seconds = get_booking_seconds(estimate, model.settings)
        call = WorkerCall("run", seconds, model.package.patched, tasks_path, len(indices), bool(self._plan.shots))
        messages = _raise_errors(file_transport.receive_events(partial(self._call_worker, call), tasks_path.parent))
        self._cleanup.callback(messages.close)
        next(messages)  # the first TaskBoundary
        return _Booking(indices, messages)

    def _compute_quota_limit(self, refused_indices: Sequence[int], failure: spaces_compat.ZeroGpuFailure) -> int:
        """Return the most quota seconds that the scheduler may still admit after `failure`."""
        limit = self._executor.get_quota_seconds([self._plan.workloads[index] for index in refused_indices]) - 1
        return min(limit, failure.remaining_seconds) if failure.kind == "insufficient_quota" else limit

    def _get_advice(self, index: int, quota: int) -> str:
        workload, is_only_task = self._plan.workloads[index], len(self._plan.tasks) == 1
        return suggest_smaller_request(
            workload, lambda one: self._executor.get_quota_seconds([one]), quota, is_only_task
        )

    def _call_worker(self, call: WorkerCall) -> Iterator[Any]:
        spaces_compat.detach_from_connection(self._job.cancel_event.is_set)
        try:
            yield from self._executor.call_worker(call)
        except RuntimeError:  # how `spaces` leaves the scheduler's queue
            check_cancelled(self._job.cancel_event)
            raise


def _list_pending_indices(plan: PlanSummary) -> list[int]:
    return [index for index in range(len(plan.workloads)) if index not in plan.cached_task_indices]


def _handle_call(model: Model, call: WorkerCall) -> Iterator[Any]:
    """Execute `call` in the worker process."""
    if call.has_package and not model.package.patched:  # it was built after this worker was forked
        model.use_package()
    if call.tasks_path is not None:
        tasks, context = file_transport.consume_message(call.tasks_path)
        events = _run_tasks(model, tasks[: call.task_count], context, call.is_storyboard)
        return file_transport.send_events(events, call.tasks_path.parent)
    if call.action == "verify":
        return LocalExecutor(model).verify_accuracy()
    spaces_compat.restore_maybe_exchange_device()
    spaces_compat.register_device_type_with_dynamo()
    return LocalExecutor(model).compile_package()


def _run_tasks(
    model: Model, tasks: Sequence[Task], context: TaskContext, is_storyboard: bool
) -> Generator[TaskEvent | TaskBoundary, None, None]:
    """Run `tasks` back to back, so that the booked GPU never waits for the server process."""
    for task in tasks:
        yield TaskBoundary()
        with closing(model.run_task(task, context)) as events:
            for event in events:
                if isinstance(event, ContinuationState):
                    context = replace(context, continuation=event.drop_conditions() if is_storyboard else event)
                yield event


def _raise_errors(messages: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Yield a worker's messages, and raise an error that it sent as a message."""
    with closing(messages):
        for message in messages:
            if isinstance(message, H3Error):
                raise message
            yield message


@contextmanager
def _translate_zerogpu_errors(get_advice: Callable[[int], str]) -> Iterator[None]:
    """Raise the errors of `spaces` as `H3Error`. `get_advice(quota)` suggests a request that fits `quota` seconds."""
    try:
        yield
    except spaces_compat.ZEROGPU_ERRORS as error:
        raise _make_error(spaces_compat.parse_error(error), get_advice) from None


def _make_error(failure: spaces_compat.ZeroGpuFailure, get_advice: Callable[[int], str]) -> H3Error:
    requirement = f"This needs {failure.requested_seconds} s of ZeroGPU quota"
    match failure.kind:
        case "insufficient_quota":
            advice = get_advice(failure.remaining_seconds)
            return QuotaError(
                f"{requirement} and you have {failure.remaining_seconds} s left. {advice}"
                f"Your quota returns in {failure.reset_delay} (h:mm:ss); signed-in and PRO accounts have more."
            )
        case "duration_too_long":
            advice = get_advice(min(SIGNED_OUT_QUOTA_SECONDS, failure.requested_seconds - 1))
            return QuotaError(
                f"{requirement}, more than your account may book at once. {advice}"
                "Signed-in and PRO accounts may book more."
            )
        case "token_expired":
            return QuotaError("The request's ZeroGPU token expired before its next booking.", code="token_expired")
        case "runs_exceeded":
            message = "You have reached your ZeroGPU runs limit for the day; signed-in and PRO accounts have more runs."
            return QuotaError(message, code="runs_exceeded")
        case "over_limit" | "rejected":
            return QuotaError(failure.message)
        case "aborted":
            return GenerationError("ZeroGPU stopped the run, most likely at the end of its booking; try again.")
        case "worker_error":
            return GenerationError(f"The run failed on the GPU ({failure.message}); try again.")
        case "other":
            return GenerationError(failure.message)
