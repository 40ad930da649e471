"""Applies a request's `output_size`, `output_duration` and `music` to decoded frames and audio."""

from typing import Protocol

import numpy as np

from h3_engine.geometry import count_audio_samples
from h3_engine.media.mixing import MusicMixer, apply_fades
from h3_engine.media.raw_frames import resize_frames
from h3_engine.plan.plans import OutputSpec

_TRIM_FADE_SECONDS = 0.01  # audio that is cut off without a fade clicks


class AudioSink(Protocol):
    def add_audio(self, waveform: np.ndarray) -> None: ...


class FrameSink(Protocol):
    def add_frames(self, yuv: np.ndarray) -> None: ...


class DeliveryFilter:
    """Takes the generated audio and frames, and passes the delivered ones on to the sinks.

    `frame_sink` is None if the mp4 gets a copy of the source's video stream. Then add only audio.
    """

    def __init__(self, spec: OutputSpec, audio_sink: AudioSink, frame_sink: FrameSink | None) -> None:
        self._audio_sink, self._frame_sink = audio_sink, frame_sink
        self.needs_frames = frame_sink is not None
        self._delivery = spec.delivery
        self._mixer = None if spec.delivery.music is None else MusicMixer(spec.delivery.music)
        self._remaining_frames = spec.num_delivered_frames
        self._remaining_samples = count_audio_samples(spec.num_delivered_frames)

    def add_audio(self, waveform: np.ndarray) -> None:
        if self._delivery.num_frames is not None and waveform.shape[1] >= self._remaining_samples:
            waveform = apply_fades(waveform[:, : self._remaining_samples], 0, _TRIM_FADE_SECONDS)
        self._remaining_samples -= waveform.shape[1]
        self._audio_sink.add_audio(self._mixer.mix_chunk(waveform) if self._mixer else waveform)

    def add_frames(self, yuv: np.ndarray) -> None:
        assert self._frame_sink is not None
        if self._delivery.num_frames is not None:
            yuv = yuv[: self._remaining_frames]
            self._remaining_frames -= len(yuv)
        if len(yuv):
            self._frame_sink.add_frames(resize_frames(yuv, self._delivery.size) if self._delivery.size else yuv)
