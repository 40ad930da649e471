"""Levels, fades, ducking and limiting. Waveforms are float32 (2, samples) at 32 kHz."""

from dataclasses import dataclass

import numpy as np

from h3_engine.geometry import SAMPLE_RATE

TARGET_LEVEL_DB = -20.0  # RMS relative to full scale, of the parts that are not silent
DUCKING_DB = 12.0
MAX_PEAK = 0.89  # -1 dBFS, which leaves headroom for AAC's overshoot

_MAX_BOOST_DB = 12.0  # more would turn room tone into noise
_SILENCE_DB = -60.0
_RELATIVE_GATE_DB = 10.0  # as in ITU-R BS.1770, so that pauses do not lower a level
_BLOCK_SAMPLES = SAMPLE_RATE // 50  # 20 ms
_AUDIBLE_BAND_HZ = (80, 16_000)
_SPEECH_BAND_HZ = (200, 4_000)
_MIN_SPEECH_DB = -50.0
_MIN_SPEECH_MARGIN_DB = 6.0  # above the noise floor
_NOISE_FLOOR_PERCENTILE = 10


def to_amplitude(decibels: float) -> float:
    return 10 ** (decibels / 20)


def slice_waveform(waveform: np.ndarray, start: int, num_samples: int) -> np.ndarray:
    """Return `num_samples` samples from index `start`, with silence wherever that range lies outside `waveform`."""
    result = np.zeros((2, num_samples), np.float32)
    available = waveform[:, max(start, 0) : max(start + num_samples, 0)]
    result[:, max(-start, 0) :][:, : available.shape[1]] = available
    return result


def apply_fades(waveform: np.ndarray, fade_in_seconds: float, fade_out_seconds: float) -> np.ndarray:
    """Return a copy with linear fades, each over at most half of it."""
    result = np.array(waveform, np.float32)
    for view, seconds in ((result, fade_in_seconds), (result[:, ::-1], fade_out_seconds)):
        num_samples = min(round(seconds * SAMPLE_RATE), result.shape[1] // 2)
        view[:, :num_samples] *= np.linspace(0, 1, num_samples, endpoint=False, dtype=np.float32)
    return result


def compute_leveling_gain(waveform: np.ndarray) -> float:
    """Return the gain toward TARGET_LEVEL_DB that keeps the peak within MAX_PEAK. It is 1 for silence."""
    levels = _measure_block_levels(waveform, _AUDIBLE_BAND_HZ)
    if not (levels := levels[levels > _SILENCE_DB]).size:
        return 1.0
    level = _average_levels(levels[levels > _average_levels(levels) - _RELATIVE_GATE_DB])
    return min(to_amplitude(min(TARGET_LEVEL_DB - level, _MAX_BOOST_DB)), MAX_PEAK / float(np.abs(waveform).max()))


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return the normalized correlation of two waveforms of one length, or None if both are silent."""
    norms = [float(np.linalg.norm(waveform)) for waveform in (first, second)]
    if max(norms) <= to_amplitude(_SILENCE_DB) * first.size**0.5:
        return None
    return float(np.vdot(first, second)) / (norms[0] * norms[1] or 1.0)


@dataclass
class _GainSmoother:
    """Turns each block's required attenuation into a gain per sample. Its state carries over to the next chunk."""

    attack_blocks: int  # the attenuation is complete by the block that requires it
    hold_blocks: int
    release_db_per_block: float
    attenuation_db: float = 0.0
    remaining_hold_blocks: int = 0

    def compute_gains(self, required_db: np.ndarray, num_samples: int) -> np.ndarray:
        """`required_db` holds a non-negative attenuation for each block of a chunk of `num_samples` samples."""
        padded = np.pad(required_db, (0, self.attack_blocks))
        ramp = 1 - np.arange(self.attack_blocks + 1) / self.attack_blocks
        # The value at a block's end is also that at the next block's start, so it has to satisfy both.
        weights = np.append(1, ramp[:-1])
        upcoming = np.lib.stride_tricks.sliding_window_view(padded, len(ramp)) * weights
        boundary_db = [self.attenuation_db]
        for target_db in upcoming.max(axis=1).tolist():
            if target_db and target_db >= self.attenuation_db:
                self.attenuation_db, self.remaining_hold_blocks = target_db, self.hold_blocks
            elif self.remaining_hold_blocks:
                self.remaining_hold_blocks -= 1
            else:
                self.attenuation_db = max(target_db, self.attenuation_db - self.release_db_per_block)
            boundary_db.append(self.attenuation_db)
        boundaries = np.minimum(np.arange(len(boundary_db)) * _BLOCK_SAMPLES, num_samples)
        return np.interp(np.arange(num_samples), boundaries, 10 ** (np.array(boundary_db) / -20)).astype(np.float32)


class MusicMixer:
    """Mixes `music` under consecutive chunks of audio, ducks it under speech, and limits the sum to MAX_PEAK.

    Speech is detected by level: sound in the speech band that rises above the chunk's noise floor. Steady ambience
    therefore does not duck the music, and a loud sound effect does.
    """

    def __init__(self, music: np.ndarray) -> None:
        self._music, self._position = music, 0
        self._ducking = _GainSmoother(attack_blocks=5, hold_blocks=15, release_db_per_block=0.5)
        self._limiter = _GainSmoother(attack_blocks=1, hold_blocks=2, release_db_per_block=0.25)

    def mix_chunk(self, waveform: np.ndarray) -> np.ndarray:
        if not (num_samples := waveform.shape[1]):
            return waveform
        music = slice_waveform(self._music, self._position, num_samples)
        self._position += num_samples
        mixed = waveform + music * self._ducking.compute_gains(DUCKING_DB * _detect_speech(waveform), num_samples)
        peaks = np.abs(_split_blocks(mixed)).max(axis=(0, 2))
        mixed *= self._limiter.compute_gains(20 * np.log10(np.maximum(peaks / MAX_PEAK, 1)), num_samples)
        return mixed.clip(-MAX_PEAK, MAX_PEAK)  # the limiter has no lookahead for a chunk's first block


def _detect_speech(waveform: np.ndarray) -> np.ndarray:
    """Return a bool for each block."""
    levels = _measure_block_levels(waveform, _SPEECH_BAND_HZ)
    return levels > max(_MIN_SPEECH_DB, np.percentile(levels, _NOISE_FLOOR_PERCENTILE) + _MIN_SPEECH_MARGIN_DB)


def _split_blocks(waveform: np.ndarray) -> np.ndarray:
    """Return (2, blocks, _BLOCK_SAMPLES), with the last block padded by silence."""
    return np.pad(waveform, [(0, 0), (0, -waveform.shape[1] % _BLOCK_SAMPLES)]).reshape(2, -1, _BLOCK_SAMPLES)


def _measure_block_levels(waveform: np.ndarray, band_hz: tuple[int, int]) -> np.ndarray:
    """Return each block's RMS within `band_hz`, in dB relative to full scale."""
    window = np.hanning(_BLOCK_SAMPLES).astype(np.float32)
    frequencies = np.fft.rfftfreq(_BLOCK_SAMPLES, 1 / SAMPLE_RATE)
    spectra = np.fft.rfft(_split_blocks(waveform) * window)[
        ..., (frequencies >= band_hz[0]) & (frequencies < band_hz[1])
    ]
    power = 2 * (np.abs(spectra) ** 2).sum(axis=2).mean(axis=0) / (_BLOCK_SAMPLES * (window**2).sum())
    return 10 * np.log10(power + 1e-12)


def _average_levels(levels_db: np.ndarray) -> float:
    return float(10 * np.log10(np.mean(10 ** (levels_db / 10))))
