"""Exact sizes and lengths, music, and soundtracks that outlast retakes and extensions."""

from dataclasses import replace

import numpy as np
import pytest

from h3_core import InputError, Request
from h3_engine.geometry import SAMPLE_RATE
from h3_engine.media.audio import read_audio
from h3_engine.media.mixing import compute_correlation
from h3_engine.media.probe import probe_media
from h3_engine.schema.events import DecodedAudio
from tests.support.media_files import make_tone, measure_tone_level, run_ffprobe, write_audio

pytestmark = pytest.mark.slow

REQUEST = Request("A red ball bounces.", canvas="64x32", duration=2, steps=1, seed=7)
CLIP_SECONDS = 56 / 24


def read_waveform(path):
    return read_audio(probe_media(path), 0, 20 * SAMPLE_RATE)[0]


def write_song(path, seed):
    """Write 12 s of low-pass noise, which AAC preserves and which never repeats."""
    noise = np.random.default_rng(seed).normal(0, 0.1, 12 * SAMPLE_RATE)
    samples = np.tile(np.convolve(noise, np.hanning(16) / 4, "same"), (2, 1)).astype(np.float32)
    return write_audio(path, rate=SAMPLE_RATE, samples=samples)


def generate_without_audio(model, request, path):
    """Generate with silence in place of the model's audio, so that the mp4 has only the music."""
    plan = model.plan(request)
    events = (
        DecodedAudio(np.zeros_like(event.waveform)) if isinstance(event, DecodedAudio) else event
        for event in model.run(plan)
    )
    return list(model.write(plan, events, path))[-1]


def test_mp4_has_exact_size_and_length(model, tmp_path):
    report = model.generate(replace(REQUEST, output_size="90x160", output_duration=2), tmp_path / "clip.mp4")
    assert (report.width, report.height, report.frames) == (90, 160, 48)
    probed = run_ffprobe(tmp_path / "clip.mp4")
    video, audio = probed["streams"]
    assert (video["width"], video["height"], video["nb_frames"]) == (90, 160, "48")
    assert float(video["duration"]) == float(audio["duration"]) == 2


def test_other_container_suffix_is_refused(model, tmp_path):
    with pytest.raises(InputError, match=r"end its name in \.mp4"):
        model.generate(REQUEST, tmp_path / "clip.webm")
    assert not list(tmp_path.iterdir())


def test_music_has_gain_offset_and_fades_and_is_not_mixed_twice(model, tmp_path):
    samples = np.concatenate([make_tone(1, 300, 0.5), make_tone(9, 100, 0.5)], axis=1)
    music = {"music": write_audio(tmp_path / "m.wav", rate=SAMPLE_RATE, samples=samples), "music_start": 1}
    generate_without_audio(model, replace(REQUEST, **music, music_gain=-14), tmp_path / "a.mp4")
    waveform = read_waveform(tmp_path / "a.mp4")
    assert measure_tone_level(waveform, 100, 0.3, 1) == pytest.approx(-20, abs=0.3)
    assert max(measure_tone_level(waveform, 100, *times) for times in ((0, 0.04), (2.23, 2.33))) < -38

    extension = replace(REQUEST, extend=tmp_path / "a.mp4")
    assert any("give it again as music" in warning for warning in model.plan(extension).warnings)
    generate_without_audio(model, replace(extension, **music, music_gain=-14), tmp_path / "b.mp4")
    waveform = read_waveform(tmp_path / "b.mp4")
    levels = [measure_tone_level(waveform, 100, *times) for times in ((0.3, 1), (2.6, 2.9))]
    assert levels == pytest.approx([-20, -20], abs=0.3)

    retake = model.plan(replace(REQUEST, **music, source=tmp_path / "a.mp4", retake=(0.75, 1.25)))
    times = np.flatnonzero(retake.output.delivery.music[0]) / SAMPLE_RATE
    assert (times[0], times[-1]) == pytest.approx((0.75, 1.25), abs=0.03)
    restyle = model.plan(replace(REQUEST, **music, source=tmp_path / "a.mp4", strength=0.5))
    assert (restyle.output.delivery.music, "not mixed again" in restyle.warnings[-1]) == (None, True)


def test_soundtrack_survives_retake_and_continues_through_extensions(model, tmp_path):
    song, paths = write_song(tmp_path / "song.wav", 0), [tmp_path / f"{index}.mp4" for index in range(4)]
    model.generate(replace(REQUEST, soundtrack=song), paths[0])
    model.generate(replace(REQUEST, source=paths[0], retake=(0.5, 1.5)), paths[1])
    model.generate(replace(REQUEST, extend=paths[1], soundtrack=song), paths[2])
    model.generate(replace(REQUEST, extend=paths[2], soundtrack=song), paths[3])
    actual, expected = read_waveform(paths[3]), read_waveform(song)
    for start in range(0, 6 * SAMPLE_RATE, SAMPLE_RATE // 2):
        samples = slice(start, start + SAMPLE_RATE // 2)
        assert compute_correlation(actual[:, samples], expected[:, samples]) > 0.95

    retake = replace(REQUEST, source=paths[1], retake=(0.5, 1.5))
    assert model.plan(retake).tasks[0].soundtrack.conditioning_mask.all()
    assert not model.plan(replace(retake, keep_sound=False)).tasks[0].soundtrack.conditioning_mask.all()


def test_extension_continues_only_the_same_soundtrack(model, tmp_path):
    song, other_song = write_song(tmp_path / "song.wav", 0), write_song(tmp_path / "other.wav", 1)
    model.generate(replace(REQUEST, soundtrack=song, soundtrack_start=3), tmp_path / "a.mp4")

    def plan_extension(**fields):
        plan = model.plan(replace(REQUEST, extend=tmp_path / "a.mp4", **fields))
        return plan.request.soundtrack_start, " ".join(plan.warnings)

    assert plan_extension(soundtrack=song)[0] == pytest.approx(3 + CLIP_SECONDS)
    assert plan_extension(soundtrack=song, soundtrack_start=0)[0] == 0
    start, warnings = plan_extension(soundtrack=other_song)
    assert (start, "plays from its beginning" in warnings) == (None, True)
    assert "give soundtrack to continue it" in plan_extension()[1]


def test_soundtrack_continues_through_saved_latents(model, tmp_path):
    song, other_song = write_song(tmp_path / "song.wav", 0), write_song(tmp_path / "other.wav", 1)
    first_path, second_path = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    model.generate(replace(REQUEST, soundtrack=song, soundtrack_start=3), tmp_path / "a.mp4", first_path)
    model.generate(replace(REQUEST, extend=first_path, soundtrack=song), tmp_path / "b.mp4", second_path)

    def plan_extension(path, **fields):
        plan = model.plan(replace(REQUEST, extend=path, **fields))
        return plan.request.soundtrack_start, " ".join(plan.warnings)

    assert plan_extension(first_path, soundtrack=song)[0] == pytest.approx(3 + CLIP_SECONDS)
    assert plan_extension(second_path, soundtrack=song)[0] == pytest.approx(3 + CLIP_SECONDS + 51 / 24)
    assert plan_extension(first_path, soundtrack=song, soundtrack_start=0)[0] == 0
    start, warnings = plan_extension(first_path, soundtrack=other_song)
    assert (start, "plays from its beginning" in warnings) == (None, True)
    assert "give soundtrack to continue it" in plan_extension(first_path)[1]
