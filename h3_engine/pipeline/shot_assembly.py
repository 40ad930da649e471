"""Joins a storyboard's shots: trims each to its length, matches their audio levels, and fades at their boundaries."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np
import torch

from h3_engine.geometry import SAMPLE_RATE, TAIL_FRAMES, count_audio_samples
from h3_engine.media.mixing import apply_fades, compute_leveling_gain
from h3_engine.plan.plans import ClipPlan
from h3_engine.plan.tasks import ClipTask
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Event, TaskFinished
from h3_engine.vae.decoder import cross_fade

_CUT_FADE_SECONDS = 0.01  # a cut without a fade clicks
_GAIN_RAMP_SAMPLES = SAMPLE_RATE // 2  # from a shot's gain to that of its continuation


def assemble_shots(plan: ClipPlan, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
    """Yield the events of the plan's tasks, with exactly the frames and the audio of the film."""
    leveler = _AudioLeveler()
    start_frame = 0
    with closing(events):
        blended_events = _blend_decoder_changes(plan.tasks, events)
        for shot_index, shot in enumerate(plan.shots):
            tasks = plan.tasks[shot.task_range.start : shot.task_range.stop]
            is_last_shot = shot_index == len(plan.shots) - 1
            is_continued = not is_last_shot and plan.shots[shot_index + 1].transition == "continue"
            leveler.start_shot(tasks, shot.transition == "continue")
            for task in tasks:
                remaining_frames = shot.start_frame + shot.num_frames - start_frame
                frames = range(start_frame, start_frame + min(len(task.window.output_range), remaining_frames))
                precedes_cut = len(frames) == remaining_frames and not is_continued
                yield from _trim_task(blended_events, frames, leveler, precedes_cut)
                start_frame = frames.stop


def _blend_decoder_changes(tasks: Sequence[ClipTask], events: Iterator[Event]) -> Iterator[Event]:
    """Cross-fade where a continuation changes between the released decoder and an add-on. The pipeline blends the rest.

    A shot's last task also decodes the 5 frames with which its continuation starts.
    """
    tail = np.empty(0, np.uint8)
    for previous_task, task in pairwise([tasks[0], *tasks]):
        needs_fade = task.overlap is not None and (previous_task.decoder is None) != (task.decoder is None)
        for event in events:
            if isinstance(event, DecodedFrames):
                if needs_fade:
                    head, rest = np.split(event.yuv, [TAIL_FRAMES])
                    faded = cross_fade(torch.tensor(tail).float(), torch.tensor(head).float()).round().byte()
                    event = DecodedFrames(np.concatenate([faded.numpy(), rest]))
                    needs_fade = False
                tail = event.yuv[-TAIL_FRAMES:]
            yield event
            if isinstance(event, TaskFinished):
                break


class _AudioLeveler:
    """Applies one gain per shot, measured on its first window. A shot with a soundtrack is left unchanged."""

    def __init__(self) -> None:
        self._gain = 1.0
        self._is_first_window = True
        self._is_continuation = False
        self._has_soundtrack = False

    def start_shot(self, tasks: Sequence[ClipTask], is_continuation: bool) -> None:
        self._is_first_window = True
        self._is_continuation = is_continuation
        self._has_soundtrack = any(task.soundtrack is not None for task in tasks)

    def process_window(self, waveform: np.ndarray, precedes_cut: bool) -> np.ndarray:
        """Ramp from the previous window's gain unless a cut lies between them, and fade on each side of a cut."""
        previous_gain = self._gain
        follows_cut = self._is_first_window and not self._is_continuation
        if self._is_first_window:
            self._gain = 1.0 if self._has_soundtrack else compute_leveling_gain(waveform)
            self._is_first_window = False
        start_gain = self._gain if follows_cut else previous_gain
        gains = np.interp(np.arange(waveform.shape[1]), [0, _GAIN_RAMP_SAMPLES], [start_gain, self._gain])
        fade_seconds = 0 if self._has_soundtrack else _CUT_FADE_SECONDS
        return apply_fades(waveform * gains, fade_seconds if follows_cut else 0, fade_seconds if precedes_cut else 0)


def _trim_task(events: Iterator[Event], frames: range, leveler: _AudioLeveler, precedes_cut: bool) -> Iterator[Event]:
    """Yield the events of one task, which provides `frames` of the film."""
    remaining_frames = len(frames)
    num_samples = count_audio_samples(frames.stop) - count_audio_samples(frames.start)
    for event in events:
        match event:
            case DecodedAudio():
                waveform = leveler.process_window(event.waveform[:, :num_samples], precedes_cut)
                # Audio latents end up to 13 ms before the frames, and a join can be a sample short by rounding.
                yield DecodedAudio(np.pad(waveform, [(0, 0), (0, num_samples - waveform.shape[1])], "edge"))
            case DecodedFrames():
                if len(yuv := event.yuv[:remaining_frames]):
                    remaining_frames -= len(yuv)
                    yield DecodedFrames(yuv)
            case _:
                yield event
        if isinstance(event, TaskFinished):
            return
