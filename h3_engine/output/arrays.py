"""Collects a run's events into arrays instead of an mp4."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from h3_engine.geometry import count_audio_samples
from h3_engine.media.raw_frames import convert_to_image
from h3_engine.output.clip_writer import copy_leading_frames, copy_trailing_frames, make_clip_report, write_window
from h3_engine.output.delivery import DeliveryFilter
from h3_engine.output.report import Report
from h3_engine.plan.plans import ClipPlan
from h3_engine.schema.events import Event, Progress, TaskFinished
from h3_engine.settings import Precision
from h3_engine.weights.checkpoint import Checkpoint


class ClipArrays(NamedTuple):
    frames: np.ndarray  # uint8 RGB (frames, height, width, 3) at 24 frames per second
    audio: np.ndarray  # float32 (2, samples) at 32 kHz
    report: Report


class _ArraySink:
    """Like `Mp4Writer`, it cuts or pads the audio to the duration of the frames."""

    def __init__(self, size: tuple[int, int], num_frames: int) -> None:
        self.frames = np.zeros((num_frames, size[1], size[0], 3), np.uint8)
        self.audio = np.zeros((2, count_audio_samples(num_frames)), np.float32)
        self._num_frames = self._num_samples = 0

    def add_audio(self, waveform: np.ndarray) -> None:
        target = self.audio[:, self._num_samples : self._num_samples + waveform.shape[1]]
        target[:] = waveform[:, : target.shape[1]]
        self._num_samples += target.shape[1]

    def add_frames(self, yuv: np.ndarray) -> None:
        for planes in yuv:
            self.frames[self._num_frames] = np.asarray(convert_to_image(planes))
            self._num_frames += 1
        self._num_samples = max(self._num_samples, count_audio_samples(self._num_frames - 1))


def collect_arrays(plan: ClipPlan, events: Iterator[Event], checkpoint: Checkpoint, precision: Precision) -> ClipArrays:
    """Return what `write_clips` would encode for the first variation."""
    start_time = time.perf_counter()
    spec = plan.output
    finished = list[TaskFinished]()
    arrays = _ArraySink(spec.delivered_size, spec.num_delivered_frames)
    sink = DeliveryFilter(spec, audio_sink=arrays, frame_sink=arrays)

    def iter_progress() -> Iterator[Progress]:
        yield from copy_leading_frames(spec, sink, None)
        for _ in range(plan.num_windows):
            _, task_finished = yield from write_window(events, sink)
            finished.append(task_finished)
        yield from copy_trailing_frames(spec, sink, None)

    deque(iter_progress(), maxlen=0)
    report = make_clip_report(plan, checkpoint, precision, finished, time.perf_counter() - start_time)
    width, height = spec.delivered_size  # also where an mp4 would have the source's own video stream
    return ClipArrays(arrays.frames, arrays.audio, replace(report, width=width, height=height))
