"""Decodes audio of any sample rate, sample format and channel layout to 32 kHz stereo, aligned by its timestamps."""

from collections.abc import Iterator
from contextlib import closing

import av
import numpy as np

from h3_engine.errors import InputError
from h3_engine.geometry import SAMPLE_RATE
from h3_engine.media.containers import decode_stream, get_frame_duration
from h3_engine.media.media_info import MediaInfo

_MAX_JITTER_SECONDS = 0.03  # a larger timestamp error counts as a gap
_MAX_PADDING_SAMPLES = SAMPLE_RATE // 10  # encoder padding past the requested end does not count as more audio


def read_audio(info: MediaInfo, start: float, max_samples: int) -> tuple[np.ndarray, bool]:
    """Return up to `max_samples` from `start` seconds as float32 (2, samples), and whether more audio follows."""
    waveform = np.zeros((2, max_samples), np.float32)
    num_samples, has_more = 0, False
    assert info.audio_stream_index is not None
    with closing(decode_stream(info.path, info.audio_stream_index, info.start_time, start)) as frames:
        try:
            for position, chunk in _resample_frames(frames):
                end = position + chunk.shape[1]
                first, last = max(position, 0), min(end, max_samples)
                if first < last:
                    waveform[:, first:last] = chunk[:, first - position : last - position]  # broadcasts mono
                    num_samples = max(num_samples, last)
                if end > max_samples + _MAX_PADDING_SAMPLES:
                    has_more = True
                    break
        except av.FFmpegError as error:
            raise InputError(f"{info.name} has audio that cannot be mixed to stereo; export it in stereo.") from error
    peak = np.abs(waveform).max(initial=1.0)  # a downmix, or a file of floats, can exceed full scale
    if not np.isfinite(peak):
        raise InputError(f"{info.name} has samples that are not numbers; export it again.")
    return waveform[:, :num_samples] / peak, has_more


def _resample_frames(frames: Iterator[tuple[float, av.AudioFrame]]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (sample position, array of shape (1 or 2, samples)). A gap or a format change starts a new resampler."""
    resampler, current_format, expected_time, position = None, None, 0.0, 0

    def resample_frame(frame: av.AudioFrame | None) -> Iterator[tuple[int, np.ndarray]]:
        nonlocal position
        chunks: list[av.AudioFrame] = resampler.resample(frame) if resampler else []
        for chunk in chunks:
            channels = chunk.to_ndarray().reshape(chunk.samples, -1).T
            yield position, channels if len(channels) == 2 else channels.mean(axis=0, keepdims=True)
            position += chunk.samples

    for time, frame in frames:
        frame_format = frame.format.name, frame.layout.name, frame.sample_rate
        if frame_format != current_format or abs(time - expected_time) > _MAX_JITTER_SECONDS:
            yield from resample_frame(None)
            resampler = av.AudioResampler("flt", "stereo" if _can_ffmpeg_downmix(frame.layout) else None, SAMPLE_RATE)
            current_format, expected_time, position = frame_format, time, round(time * SAMPLE_RATE)
        expected_time += get_frame_duration(frame)
        yield from resample_frame(frame)
    yield from resample_frame(None)


def _can_ffmpeg_downmix(layout: av.AudioLayout) -> bool:
    """FFmpeg attenuates mono by 3 dB and has no matrix for over 8 unnamed channels. The caller averages those."""
    has_unnamed_channels = layout.name.endswith("channels")
    return layout.nb_channels > 1 and not (has_unnamed_channels and layout.nb_channels > 8)
