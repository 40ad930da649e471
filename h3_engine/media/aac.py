"""Prepares float32 (2, samples) waveforms for FFmpeg's AAC encoder, at a gain at which they do not clip."""

import io
from fractions import Fraction

import av
import numpy as np
from av.container import OutputContainer

from h3_engine.errors import GenerationError
from h3_engine.geometry import SAMPLE_RATE

_MAX_DECODED_PEAK = 0.98  # of the audio after AAC decoding
_GAIN_RAMP_SAMPLES = 320  # length of the ramp to a lower gain


def check_waveform(waveform: np.ndarray) -> None:
    if waveform.ndim != 2 or len(waveform) != 2:
        raise ValueError(f"waveform must have the shape (2, samples), got {waveform.shape}.")
    if not np.isfinite(waveform).all():
        raise GenerationError(
            "The model generated audio that is not finite; try another seed or a higher-precision H3_QUANT."
        )


class PeakLimiter:
    """Scales the consecutive chunks of one track. The gain only decreases, so that loudness does not fluctuate."""

    def __init__(self) -> None:
        self._gain = 1.0

    def make_frame(self, waveform: np.ndarray, start_index: int) -> av.AudioFrame:
        """Return the scaled `waveform` as the frame that starts at sample `start_index`."""
        previous_gain, self._gain = self._gain, _find_unclipped_gain(waveform, self._gain)
        scaled = waveform * np.float32(self._gain)
        if start_index and self._gain < previous_gain:  # a step in the gain would click
            ramp = np.linspace(previous_gain, self._gain, _GAIN_RAMP_SAMPLES)[: waveform.shape[1]]
            peak = np.abs(scaled).max()
            scaled[:, : len(ramp)] = np.clip(waveform[:, : len(ramp)] * ramp, -peak, peak)
        return _make_audio_frame(scaled, start_index)


def add_aac_stream(container: OutputContainer) -> av.AudioStream:
    # FFmpeg's encoder adds clicks to pure tones at lower rates, and distorts them with its "fast" coder.
    return container.add_stream("aac", SAMPLE_RATE, layout="stereo", bit_rate=320_000)


def _make_audio_frame(waveform: np.ndarray, start_index: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(waveform, "fltp", "stereo")
    frame.sample_rate, frame.pts, frame.time_base = SAMPLE_RATE, start_index, Fraction(1, SAMPLE_RATE)
    return frame


def _find_unclipped_gain(waveform: np.ndarray, gain: float) -> float:
    """Lower `gain` just enough to avoid clipping. AAC's overshoot is known only after a trial encoding."""
    peak = float(np.abs(waveform).max())
    if peak * gain < 0.25:
        return gain
    gain = min(gain, _MAX_DECODED_PEAK / peak)
    while (peak := _measure_decoded_peak(waveform * np.float32(gain))) > _MAX_DECODED_PEAK:
        gain *= 0.95 * _MAX_DECODED_PEAK / peak
    return gain


def _measure_decoded_peak(waveform: np.ndarray) -> float:
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = add_aac_stream(container)
        container.mux(stream.encode(_make_audio_frame(waveform, 0)) + stream.encode(None))
    buffer.seek(0)
    with av.open(buffer, "r") as encoded:
        return max(float(np.abs(frame.to_ndarray()).max()) for frame in encoded.decode(audio=0))
