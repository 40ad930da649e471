"""Runs `h3 stream`. The request is planned and checked before the weights are loaded."""

import argparse
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import h3_core
from h3_core import CancelledError, Progress, Report, StreamRequest
from h3_engine.utils.progress import print_status
from h3_engine.utils.signals import STOP_SIGNALS, handle_signals
from h3_studio.cli.results import open_progress_line, print_result
from h3_studio.service.formatting import format_progress, serialize_estimate, serialize_report
from h3_studio.workers.local import translate_device_errors


def run_stream(request: StreamRequest, args: argparse.Namespace) -> int:
    settings = h3_core.read_settings()
    stdout = sys.stdout
    checkpoint = h3_core.open_checkpoint(settings)
    if args.output is not None:
        h3_core.check_outputs(request, args.output)
    plan = h3_core.plan(request, checkpoint, settings)
    if args.dry_run:
        estimate = h3_core.estimate(plan, checkpoint, settings)
        print_result(args, stdout, serialize_estimate(plan, checkpoint, settings, estimate))
        return 0

    model = h3_core.load(settings, checkpoint=checkpoint, progress=print_status)
    cancel_event = threading.Event()
    events = model.run(plan)
    outputs = model.write_stream(plan, events, args.output, args.segments, cancel_event=cancel_event)
    with translate_device_errors(), _cancel_on_signal(cancel_event) as received_signals:
        try:
            with open_progress_line() as progress_line, closing(events), closing(outputs):
                for event in outputs:
                    if isinstance(event, Report):
                        progress_line.clear()
                        print_result(args, stdout, serialize_report(event, plan, None) | {"output": str(args.output)})
                    elif isinstance(event, Progress):
                        progress_line.set_description_str(format_progress(event, streaming=True))
        except CancelledError:
            return 128 + received_signals[0]
    return 0


@contextmanager
def _cancel_on_signal(cancel_event: threading.Event) -> Iterator[list[int]]:
    """Handle SIGINT, SIGTERM and SIGHUP, and yield the list of received signals.

    The first signal cancels the stream after the current chunk, so that there is a report. The second interrupts the
    chunk. Later ones are ignored, because they would interrupt the writing of the mp4.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:
            cancel_event.set()
        elif len(received_signals) == 2:
            raise KeyboardInterrupt

    with handle_signals(STOP_SIGNALS, handle_signal):
        yield received_signals
