"""Cancellation and failure handling, shared by the clip writer and the stream writer."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

from h3_engine.errors import GenerationError, H3Error
from h3_engine.output.report import Report
from h3_engine.schema.events import Event


class CancelledError(GenerationError):
    """A writer's `cancel_event` was set. The writer has already yielded the Report of whatever it kept."""


def check_cancelled(cancel_event: threading.Event | None) -> None:
    if cancel_event is not None and cancel_event.is_set():
        raise CancelledError("The run was stopped.")


def iter_until_cancelled(events: Iterable[Event], cancel_event: threading.Event | None) -> Iterator[Event]:
    """Yield `events`. Once `cancel_event` is set, close their generator, which frees the GPU, and raise."""
    iterator = iter(events)
    try:
        check_cancelled(cancel_event)
        for event in iterator:
            yield event
            check_cancelled(cancel_event)
    except CancelledError:
        if isinstance(iterator, Generator):
            iterator.close()
        raise


@dataclass
class PartialOutputGuard:
    """A context manager that suppresses an exception once `has_output()` is true, so that the mp4 can be finalized.

    The caller passes `error` to `raise_after_report` afterwards.
    """

    has_output: Callable[[], bool]
    error: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if error is None or not self.has_output():
            return False
        self.error = error
        return True


def raise_after_report(
    error: BaseException, report: Report, num_frames: int, num_windows: int, kept_message: str
) -> Iterator[Report]:
    """Yield `report` as that of an incomplete mp4 with `num_frames`, and then raise `error` with `kept_message`."""
    if isinstance(error, Exception):  # not GeneratorExit or KeyboardInterrupt, after which nothing is consumed
        warnings = (*report.warnings, kept_message)
        yield replace(report, frames=num_frames, windows=num_windows, complete=False, warnings=warnings)
    if isinstance(error, KeyboardInterrupt):
        error.add_note(kept_message)
    if isinstance(error, H3Error):
        raise type(error)(f"{error} {kept_message}", code=error.code, param=error.param) from error
    raise error
