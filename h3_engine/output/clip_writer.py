"""Encodes a run's events into one mp4 per variation, with any frames and audio that pass through from an input."""

import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from h3_engine.errors import GenerationError
from h3_engine.geometry import FPS, UPSCALE_FACTOR, count_audio_samples
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.media.mp4_metadata import make_clip_settings
from h3_engine.media.remux import VideoCopyWriter
from h3_engine.media.video import iter_frames
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.output.delivery import DeliveryFilter
from h3_engine.output.interruption import PartialOutputGuard, check_cancelled, iter_until_cancelled, raise_after_report
from h3_engine.output.paths import check_output_paths
from h3_engine.output.report import Report, describe_shots, make_report
from h3_engine.plan.plans import ClipPlan, OutputSpec
from h3_engine.planning.latents_file import save_latents
from h3_engine.planning.soundtrack import get_soundtrack_end
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Event, Latents, Progress, TaskFinished
from h3_engine.schema.serialization import get_variation_paths
from h3_engine.settings import Precision
from h3_engine.utils.paths import get_display_name
from h3_engine.utils.signals import defer_stop_signals
from h3_engine.weights.checkpoint import Checkpoint

_PASSTHROUGH_BATCH_FRAMES = 12
_PARTIAL_LATENTS_WARNING = (
    "{name} lacks the frames or audio that came from an input file or a pixel head, and any change by output_size or "
    "output_duration; to continue the video, extend the mp4."
)


def write_clips(
    plan: ClipPlan,
    events: Iterable[Event],
    output_path: Path,
    latents_path: Path | None,
    checkpoint: Checkpoint,
    precision: Precision,
    cancel_event: threading.Event | None = None,
) -> Generator[Progress | Report, None, None]:
    """Yield progress, and each variation's Report once its mp4 is written."""
    check_output_paths(plan.request, output_path, latents_path)
    events = iter_until_cancelled(events, cancel_event)
    num_variations = plan.output.num_variations
    for index, clip_path in enumerate(get_variation_paths(output_path, num_variations)):
        variation = replace(plan, output=replace(plan.output, seed=plan.output.seed + index))
        saved_path = latents_path and get_variation_paths(latents_path, num_variations)[index]
        clip_writer = _ClipWriter(variation, clip_path, saved_path, checkpoint, precision)
        yield from clip_writer.write_files(events, cancel_event)
        yield from clip_writer.report_result()


def make_plan_settings(plan: ClipPlan) -> dict[str, Any]:
    spec = plan.output
    factor = UPSCALE_FACTOR if plan.request.upscale else 1
    canvas = (spec.width // factor, spec.height // factor)
    return make_clip_settings(plan.resolved_request, canvas, spec.seed, plan.sampling.preset, plan.sampling.steps)


class _ClipWriter:
    """Writes one variation. `write_files` records a failure that leaves a usable mp4, and `report_result` raises it."""

    def __init__(
        self, plan: ClipPlan, output_path: Path, latents_path: Path | None, checkpoint: Checkpoint, precision: Precision
    ) -> None:
        self._start_time = time.perf_counter()
        self._plan, self._checkpoint, self._precision = plan, checkpoint, precision
        self._output_name, self._latents_path = get_display_name(output_path), latents_path
        self._mp4 = _make_writer(plan, output_path)
        self._finished_windows: list[TaskFinished] = []
        self._window_latents: list[Latents] = []
        self._window_guard = PartialOutputGuard(has_output=partial(bool, self._finished_windows))
        self._latents_error: GenerationError | None = None

    def write_files(self, events: Iterator[Event], cancel_event: threading.Event | None) -> Iterator[Progress]:
        spec = self._plan.output
        frame_sink = self._mp4 if isinstance(self._mp4, Mp4Writer) else None
        with self._open_files():
            sink = DeliveryFilter(spec, self._mp4, frame_sink)
            yield from copy_leading_frames(spec, sink, cancel_event)
            # After the first window, the guard suppresses even GeneratorExit, so that the mp4 is finalized. It must be
            # in the generator that opens the files, since `yield from` raises GeneratorExit again in the caller.
            with self._window_guard:
                yield from self._encode_windows(events, sink)
            if self._window_guard.error and frame_sink:
                frame_sink.truncate_output()
            yield from copy_trailing_frames(spec, sink, cancel_event)

    def report_result(self) -> Iterator[Report]:
        """Yield the Report of what the mp4 contains, and then raise any recorded error."""
        windows, num_frames = self._finished_windows, self._mp4.num_frames
        error = self._window_guard.error or self._mp4.disk_error
        if error is None:
            yield self._make_report(windows)
            if self._latents_error:
                raise self._latents_error
            return
        if self._mp4.disk_error:  # the mp4 has the frames that fitted on the disk, and no latents are saved
            windows = windows[: bisect_right(_get_window_ends(self._plan), num_frames)]
            message = f"The first {num_frames / FPS:.2f} s are kept in {self._output_name}."
        else:  # a later window failed or was cancelled: the mp4 and the latents have the earlier ones
            message = f"The first {len(windows)} of {self._plan.num_windows} windows are kept in {self._output_name}."
        yield from raise_after_report(error, self._make_report(windows), num_frames, len(windows), message)

    @contextmanager
    def _open_files(self) -> Iterator[None]:
        """Open the mp4. After the block, finalize it and save the latents, with stop signals deferred during both."""
        with ExitStack() as signal_scope:
            with self._mp4:  # suppresses its `disk_error` if the first window is on the disk
                yield
                signal_scope.enter_context(defer_stop_signals())
            if self._latents_path and not self._mp4.disk_error:
                self._save_latents(self._latents_path)

    def _encode_windows(self, events: Iterator[Event], sink: DeliveryFilter) -> Iterator[Progress]:
        for _ in range(self._plan.num_windows):
            latents, task_finished = yield from write_window(events, sink)
            if self._latents_path:
                self._window_latents.append(latents)
            self._finished_windows.append(task_finished)

    def _save_latents(self, path: Path) -> None:
        windows = [task.window for task in self._plan.tasks[: len(self._window_latents)]]
        try:
            save_latents(path, self._window_latents, self._checkpoint, get_soundtrack_end(self._plan.request, windows))
        except GenerationError as error:
            message = f"{error} {self._output_name} is kept as it was encoded."
            self._latents_error = GenerationError(message, code=error.code)

    def _make_report(self, windows: list[TaskFinished]) -> Report:
        seconds = time.perf_counter() - self._start_time
        report = make_clip_report(self._plan, self._checkpoint, self._precision, windows, seconds)
        warnings = list(report.warnings)
        if self._latents_path and not self._plan.latents_hold_clip:
            warnings.append(_PARTIAL_LATENTS_WARNING.format(name=get_display_name(self._latents_path)))
        if self._latents_error:
            warnings.append(str(self._latents_error))
        return replace(report, warnings=tuple(warnings))


def _make_writer(plan: ClipPlan, output_path: Path) -> Mp4Writer | VideoCopyWriter:
    spec = plan.output
    settings = make_plan_settings(plan)
    if spec.passthrough and spec.passthrough.copies_stream:
        return VideoCopyWriter(output_path, spec.passthrough.info, spec.num_frames, settings)
    writer = Mp4Writer(output_path, *spec.delivered_size, spec.num_delivered_frames, settings)
    writer.min_kept_frames = _get_window_ends(plan)[0]
    return writer


def make_clip_report(
    plan: ClipPlan, checkpoint: Checkpoint, precision: Precision, finished: list[TaskFinished], seconds: float
) -> Report:
    report = make_report(plan, checkpoint, precision, _merge_finished(finished), seconds)
    cached_task_indices = {index for index, task in enumerate(finished) if task.cached}
    return replace(report, shots=describe_shots(plan, cached_task_indices, len(finished)))


def _get_window_ends(plan: ClipPlan) -> list[int]:
    """Return the mp4's frame count at the end of each window."""
    start = plan.output.passthrough.replaced_range.start if plan.output.passthrough else 0
    lengths = (len(task.window.output_range) for task in plan.tasks[: plan.num_windows])
    return [min(start + end, plan.output.num_delivered_frames) for end in accumulate(lengths)]


def write_window(
    events: Iterator[Event], sink: DeliveryFilter
) -> Generator[Progress, None, tuple[Latents, TaskFinished]]:
    """Pass one task's audio and frames to `sink`, yield its progress, and return its latents and last event."""
    latents = None
    for event in events:
        match event:
            case Progress():
                yield event
            case Latents():
                latents = event
            case DecodedAudio():
                sink.add_audio(event.waveform)
            case DecodedFrames() if sink.needs_frames:
                sink.add_frames(event.yuv)
            case TaskFinished() if latents is not None:
                return latents, event
    raise GenerationError("The run ended before its clip was complete; try again.")


def copy_leading_frames(
    spec: OutputSpec, sink: DeliveryFilter, cancel_event: threading.Event | None
) -> Iterator[Progress]:
    """Copy the part of the input video that precedes the generated range, if there is one."""
    if video := spec.passthrough:
        frames = range(video.replaced_range.start)
        yield from _copy_frames(spec, frames, sink, Progress("condition", 0, 2), cancel_event)


def copy_trailing_frames(
    spec: OutputSpec, sink: DeliveryFilter, cancel_event: threading.Event | None
) -> Iterator[Progress]:
    """Copy the part of the input video that follows the generated range, if there is one."""
    if video := spec.passthrough:
        frames = range(video.replaced_range.stop, video.num_frames)
        yield from _copy_frames(spec, frames, sink, Progress("decode", spec.num_frames, spec.num_frames), cancel_event)


def _copy_frames(
    spec: OutputSpec, frames: range, sink: DeliveryFilter, progress: Progress, cancel_event: threading.Event | None
) -> Iterator[Progress]:
    """Copy `frames` and their audio from the input video, yielding `progress` after each batch."""
    if not frames or (video := spec.passthrough) is None:
        return
    sink.add_audio(video.waveform[:, count_audio_samples(frames.start) : count_audio_samples(frames.stop)])
    if not sink.needs_frames:
        return
    with closing(iter_frames(video.info, frames.start / FPS, (spec.width, spec.height))) as decoded_frames:
        remaining = islice(decoded_frames, len(frames))
        while batch := list(islice(remaining, _PASSTHROUGH_BATCH_FRAMES)):
            check_cancelled(cancel_event)
            sink.add_frames(rgb_to_yuv420(torch.from_numpy(np.stack(batch)).permute(3, 0, 1, 2) / 255).numpy())
            yield progress


def _merge_finished(windows: list[TaskFinished]) -> TaskFinished:
    stage_seconds: Counter[str] = Counter()
    for window in windows:
        stage_seconds.update(window.stage_seconds)
    return TaskFinished(
        stage_seconds={stage: round(seconds, 3) for stage, seconds in stage_seconds.items()},
        approximations=tuple(dict.fromkeys(line for window in windows for line in window.approximations)),
        compiled=all(window.compiled for window in windows),
        warnings=tuple(dict.fromkeys(line for window in windows for line in window.warnings)),
    )
