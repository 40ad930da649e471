"""The handle of a running stream in the Python API."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from h3_engine.errors import InputError
from h3_engine.media.fmp4 import Segment
from h3_engine.output.interruption import CancelledError
from h3_engine.output.report import Report
from h3_engine.pipeline.prompt_channel import STREAM_ENDED_MESSAGE
from h3_engine.plan.plans import StreamPlan
from h3_engine.planning.stream import send_prompt
from h3_engine.schema.events import Progress
from h3_engine.weights.checkpoint import Checkpoint


@dataclass
class Live:
    """An iterable of segments. The stream advances only while it is iterated."""

    plan: StreamPlan
    checkpoint: Checkpoint
    prompt_channel: Path
    cancel_event: threading.Event
    writer_events: Iterator[Progress | Segment | Report]
    report: Report | None = None  # set once the mp4 is written

    def __iter__(self) -> Iterator[Segment]:
        with suppress(CancelledError):
            for event in self.writer_events:
                if isinstance(event, Report):
                    self.report = event
                elif isinstance(event, Segment):
                    yield event

    def change_prompt(self, prompt: str) -> None:
        """Use `prompt` from the next chunk on. The first generated chunk always uses the request's prompt."""
        if self.report is not None:
            raise InputError(STREAM_ENDED_MESSAGE)
        send_prompt(self.plan, self.checkpoint, prompt, self.prompt_channel)

    def stop(self) -> None:
        """Free the GPU, and finalize the mp4 with the segments so far, if there are any."""
        self.cancel_event.set()
        for _ in self:
            pass
