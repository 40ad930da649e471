"""The interface between the service and the processes that own a GPU."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from h3_engine.errors import H3Error
from h3_engine.output.interruption import check_cancelled
from h3_engine.plan.plans import Plan, PlanSummary
from h3_engine.schema.events import Event
from h3_engine.utils.progress import ProgressCallback

_CANCEL_POLL_SECONDS = 0.2


class QuotaError(H3Error):
    """ZeroGPU refused a booking. No quota was charged for it, and the job can be continued by another request."""

    code = "quota_exceeded"


@dataclass(frozen=True)
class JobContext:
    """What an executor needs to know about the job whose plan it runs."""

    cancel_event: threading.Event = field(default_factory=threading.Event)  # also ends a wait for a GPU
    # Where an executor with a quota keeps finished tasks, so that another run of the same plan can skip them.
    journal_directory: Path | None = None
    on_weights_progress: ProgressCallback = lambda _line: None  # gets each line of a deferred download or conversion


class Executor(Protocol):
    """Runs GPU work. A generator acquires the GPU when it is first iterated, and closing it stops the work.

    Failures that the user can act on are raised as `H3Error`.
    """

    max_concurrent_jobs: int

    def run_plan(
        self, plan: Plan, previews: bool = False, prompt_channel: Path | None = None, job: JobContext | None = None
    ) -> Generator[Event, None, None]:
        """Run the tasks of `plan` in order and yield their events, as `Model.run` does.

        This takes the whole plan, so that an implementation decides how tasks are grouped and assigned to workers.
        """

    def estimate_quota(self, plan: PlanSummary) -> dict[str, int]:
        """Return the estimate's fields that describe a user's quota. Empty if this executor has no quota."""

    def count_live_workers(self) -> int:
        """Return how many workers are running a job or could start one now."""

    def compile_package(self) -> Iterator[str]:
        """Build the compiled package and load it. Yields log lines."""

    def verify_accuracy(self) -> Iterator[str]:
        """Compare each approximation with dense bf16. Yields report lines."""


def wait_for_worker[T](idle_workers: queue.SimpleQueue[T], job: JobContext | None = None) -> T:
    """Remove and return a worker as soon as one is idle. Raise CancelledError if `job` is cancelled first."""
    while True:
        check_cancelled(job.cancel_event if job else None)
        with suppress(queue.Empty):
            return idle_workers.get(timeout=_CANCEL_POLL_SECONDS)
