import numpy as np
import pytest

from h3_engine.geometry import SAMPLE_RATE
from h3_engine.media.mixing import (
    DUCKING_DB,
    MAX_PEAK,
    TARGET_LEVEL_DB,
    MusicMixer,
    apply_fades,
    compute_leveling_gain,
)
from tests.support.media_files import make_tone, measure_tone_level


def mix_in_chunks(music, waveform, num_chunks=1):
    mixer = MusicMixer(music)
    return np.concatenate([mixer.mix_chunk(chunk) for chunk in np.array_split(waveform, num_chunks, axis=1)], axis=1)


@pytest.mark.parametrize("num_chunks", [1, 2, 3])
def test_music_ducks_under_speech_and_recovers(num_chunks):
    speech = make_tone(6, 1000, 0.2)
    speech[:, : 5 * SAMPLE_RATE // 2] = speech[:, 7 * SAMPLE_RATE // 2 :] = 0
    mixed = mix_in_chunks(make_tone(6, 100, 0.1), speech, num_chunks)
    levels = [measure_tone_level(mixed, 100, *times) for times in ((1, 2), (2.5, 3.5), (5, 6))]
    assert levels == pytest.approx([-20, -20 - DUCKING_DB, -20], abs=0.2)
    assert measure_tone_level(mixed, 1000, 2.5, 3.5) == pytest.approx(20 * np.log10(0.2), abs=0.1)


def test_steady_ambience_does_not_duck_music():
    ambience = np.random.default_rng(0).normal(0, 0.05, (2, 3 * SAMPLE_RATE)).astype(np.float32)
    music = make_tone(3, 100, 0.1)
    np.testing.assert_allclose(mix_in_chunks(music, ambience), music + ambience, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_loud_mix_is_limited_without_flat_peaks(seed):
    generator = np.random.default_rng(seed)
    envelope = generator.uniform(0, 1.2, 30).repeat(SAMPLE_RATE // 10).astype(np.float32)
    mixed = mix_in_chunks(make_tone(3, 110, 1.0), make_tone(3, 700, 1.0) * envelope)
    assert np.abs(mixed).max() <= MAX_PEAK + 1e-6
    is_at_limit = np.abs(mixed[0, SAMPLE_RATE // 50 :]) >= MAX_PEAK - 1e-7
    assert not (is_at_limit[2:] & is_at_limit[1:-1] & is_at_limit[:-2]).any()


@pytest.mark.parametrize("amplitude", [0.05, 0.2, 0.8])
def test_leveling_reaches_target_despite_pauses(amplitude):
    waveform = np.concatenate([make_tone(1, 500, amplitude), make_tone(2, 500, amplitude / 30)], axis=1)
    level = 20 * np.log10(compute_leveling_gain(waveform) * amplitude / 2**0.5)
    assert level == pytest.approx(TARGET_LEVEL_DB, abs=0.3)


def test_leveling_bounds_boost_and_peak():
    assert compute_leveling_gain(np.zeros((2, SAMPLE_RATE), np.float32)) == 1
    assert compute_leveling_gain(make_tone(1, 500, 0.003)) == pytest.approx(10 ** (12 / 20))
    waveform = make_tone(1, 500, 0.04)
    waveform[:, 0] = 0.8
    assert compute_leveling_gain(waveform) * 0.8 == pytest.approx(MAX_PEAK)


def test_fades_do_not_overlap_or_modify_input():
    waveform = np.ones((2, 100), np.float32)
    faded = apply_fades(waveform, 1, 1)
    assert (faded[0, 0], faded[0, -1], waveform.min()) == (0, 0, 1)
    assert faded[0, 49] == faded[0, 50] == pytest.approx(0.98)
