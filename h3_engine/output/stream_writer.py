"""Encodes a stream's events into segments as they arrive, and into one mp4."""

import threading
import time
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from h3_engine.errors import GenerationError, H3Error
from h3_engine.geometry import FPS
from h3_engine.media.fmp4 import Segment, SegmentWriter
from h3_engine.media.mp4_metadata import make_stream_settings
from h3_engine.media.remux import replace_settings
from h3_engine.output.interruption import PartialOutputGuard, iter_until_cancelled, raise_after_report
from h3_engine.output.paths import check_output_paths
from h3_engine.output.report import Report, make_report
from h3_engine.plan.plans import StreamPlan
from h3_engine.planning.stream import merge_live_prompts
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Event, Progress, PromptApplied, TaskFinished
from h3_engine.settings import Precision
from h3_engine.utils.paths import get_display_name
from h3_engine.utils.signals import defer_stop_signals
from h3_engine.weights.checkpoint import Checkpoint


def write_stream(
    plan: StreamPlan,
    events: Iterable[Event],
    output_path: Path,
    segment_directory: Path | None,
    checkpoint: Checkpoint,
    precision: Precision,
    default_finished: TaskFinished,
    cancel_event: threading.Event | None = None,
) -> Generator[Progress | Segment | Report, None, None]:
    """Yield progress, segments and the Report. After the first frames, a failure or a cancellation keeps the mp4.

    The Report uses `default_finished` if the run ends without its own TaskFinished.
    """
    check_output_paths(plan.request, output_path)
    start_time = time.perf_counter()
    spec = plan.output
    finished = default_finished
    live_prompts = dict[int, str]()
    settings = _make_settings(plan)
    writer = SegmentWriter(output_path, spec.width, spec.height, spec.num_frames, settings, segment_directory)
    writer.min_kept_frames = 1
    with ExitStack() as stack:
        with writer:
            guard = PartialOutputGuard(has_output=lambda: writer.num_frames_added > 0)
            with guard:
                finished = yield from _write_segments(iter_until_cancelled(events, cancel_event), writer, live_prompts)
            if guard.error:
                writer.truncate_output()
            stack.enter_context(defer_stop_signals())  # until the mp4 is written
        if live_prompts:
            warnings = _store_live_prompts(plan, live_prompts, output_path)
            finished = replace(finished, warnings=finished.warnings + warnings)
    report = make_report(plan, checkpoint, precision, finished, time.perf_counter() - start_time)
    if error := guard.error or writer.disk_error:
        message = f"The first {writer.num_frames / FPS:.2f} s are kept in {get_display_name(output_path)}."
        yield from raise_after_report(error, report, writer.num_frames, 1, message)
    else:
        yield report


def _write_segments(
    events: Iterable[Event], writer: SegmentWriter, live_prompts: dict[int, str]
) -> Generator[Progress | Segment, None, TaskFinished]:
    """Write until the run has finished, and add each live prompt to `live_prompts` under its chunk index."""
    waveform = None  # buffered until its frames arrive, so that a stop between the two leaves no extra audio
    for event in events:
        match event:
            case Progress():
                yield event
            case PromptApplied():
                live_prompts[event.chunk_index] = event.prompt
            case DecodedAudio():
                waveform = event.waveform
            case DecodedFrames() if waveform is not None:
                # The run has enqueued the chunk's clean pass, so the GPU is busy while this waits for the encoder.
                if segment := writer.add_segment(waveform, event.yuv):
                    yield segment
            case TaskFinished() if writer.num_frames_added == writer.num_frames:
                return event
    raise GenerationError("The run ended before its stream was complete; try again.")


def _store_live_prompts(plan: StreamPlan, live_prompts: dict[int, str], output_path: Path) -> tuple[str, ...]:
    """Remux the mp4 with `live_prompts` in its settings. Return the warnings for the report."""
    try:
        replace_settings(output_path, _make_settings(merge_live_prompts(plan, live_prompts)))
    except H3Error as error:  # the mp4 itself is intact
        warning = f"The mp4's settings lack the prompts that were sent as it ran, because its copy failed: {error}"
        return (*plan.live_prompt_warnings, warning)
    return plan.live_prompt_warnings


def _make_settings(plan: StreamPlan) -> dict[str, Any]:
    spec = plan.output
    return make_stream_settings(plan.request, (spec.width, spec.height), spec.seed, plan.task.config)
