import wave

import numpy as np
import pytest

from h3_engine.errors import InputError
from h3_engine.media.audio import read_audio
from h3_engine.media.probe import probe_media
from tests.support.media_files import (
    decode_audio_with_ffmpeg,
    find_click_times,
    make_clicks,
    run_ffmpeg,
    write_audio,
    write_image,
    write_video,
)


def load_waveform(path, start=0.0, seconds=15):
    return read_audio(probe_media(path), start, seconds * 32_000)[0]


@pytest.mark.parametrize(
    ("rate", "codec"),
    [(8000, "pcm_u8"), (22_050, "pcm_s16le"), (44_100, "pcm_s24le"), (48_000, "pcm_f32le"), (192_000, "pcm_s32le")],
)
def test_resampling_matches_ffmpeg(tmp_path, rate, codec):
    path = write_audio(tmp_path / "a.wav", at=[0.5, 1.5], rate=rate, codec=codec)
    actual = load_waveform(path)
    assert (actual.shape, actual.dtype) == ((2, 64_000), np.float32)
    np.testing.assert_allclose(actual, decode_audio_with_ffmpeg(path), atol=1e-3)
    assert find_click_times(actual) == pytest.approx([0.5, 1.5], abs=0.001)


def test_native_format_is_unchanged(tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, (2, 40_000)).astype(np.float32)
    path = write_audio(tmp_path / "a.wav", rate=32_000, codec="pcm_f32le", samples=samples)
    assert np.array_equal(load_waveform(path), samples)


def test_mono_is_duplicated_at_full_level(tmp_path):
    left, right = load_waveform(write_audio(tmp_path / "voice.wav", layout="mono"))
    assert np.array_equal(left, right)
    assert left.max() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("layout", "channels"), [("quad", 4), ("5.1", 6), ("7.1", 8)])
def test_surround_downmix_matches_ffmpeg(tmp_path, layout, channels):
    samples = np.concatenate([make_clicks(2, [0.2 * (1 + channel)], channels=1) for channel in range(channels)])
    path = write_audio(tmp_path / "surround.wav", layout=layout, samples=samples)
    np.testing.assert_allclose(load_waveform(path), decode_audio_with_ffmpeg(path), atol=1e-3)


@pytest.mark.parametrize("channels", [3, 6, 9, 12])
def test_unnamed_channels_are_downmixed(tmp_path, channels):
    with wave.open(str(tmp_path / "recorder.wav"), "wb") as file:
        file.setparams((channels, 2, 48_000, 0, "NONE", ""))
        file.writeframes((make_clicks(2, channels=channels).T * 32767).astype("<i2").tobytes())
    assert find_click_times(load_waveform(tmp_path / "recorder.wav")) == pytest.approx([0.5], abs=0.001)


def test_loud_downmix_is_normalized(tmp_path):
    actual = load_waveform(write_audio(tmp_path / "loud.wav", layout="5.1", samples=1.9 * make_clicks(2, channels=6)))
    assert np.abs(actual).max() == 1
    assert (np.abs(actual[0]) > 0.999).sum() <= 2


@pytest.mark.parametrize("start", [0, 4.75])
@pytest.mark.parametrize("suffix", ["mp3", "m4a", "flac", "ogg", "opus", "aiff", "caf", "wv", "mka"])
def test_timing_is_exact_in_every_format(tmp_path, suffix, start):
    path = tmp_path / f"a.{suffix}"
    run_ffmpeg("-i", write_audio(tmp_path / "a.wav", seconds=7, at=[5, 6], rate=44_100), path)
    unnamed = path.rename(tmp_path / "upload")
    assert find_click_times(load_waveform(unnamed, start)) == pytest.approx([5 - start, 6 - start], abs=0.005)


@pytest.mark.parametrize("suffix", ["mp3", "m4a", "flac"])
def test_file_with_cover_art_is_audio(tmp_path, suffix):
    song, cover = write_audio(tmp_path / "a.wav"), write_image(tmp_path / "cover.jpg")
    path = tmp_path / f"song.{suffix}"
    run_ffmpeg("-i", song, "-i", cover, "-map 0 -map 1 -c:v copy -disposition:v attached_pic", path)
    assert probe_media(path).kind == "audio"
    assert find_click_times(load_waveform(path)) == pytest.approx([0.5], abs=0.002)


@pytest.mark.parametrize("start", [0, 0.5, 1.25])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_delayed_audio_stays_in_sync(tmp_path, suffix, start):
    path = write_video(tmp_path / f"late.{suffix}", seconds=3, clicks_at=[1.5, 2.5], audio_delay=1)
    assert find_click_times(load_waveform(path, start)) == pytest.approx([1.5 - start, 2.5 - start], abs=0.002)


def test_audio_before_first_frame_is_kept(tmp_path):
    path = write_video(tmp_path / "early.mkv", seconds=3, clicks_at=[0.5], times=[1 + i / 24 for i in range(48)])
    assert find_click_times(load_waveform(path)) == pytest.approx([0.5], abs=0.025)


def test_timestamp_gap_becomes_silence(tmp_path):
    path = tmp_path / "dropout.mka"
    complete_path = write_audio(tmp_path / "a.wav", seconds=3, at=[0.5, 2.5])
    run_ffmpeg("-i", complete_path, r"-af aselect=not(between(t\,1\,2)) -c:a pcm_s16le", path)
    assert find_click_times(load_waveform(path)) == pytest.approx([0.5, 2.5], abs=0.002)


def test_concatenated_mp3_formats_play_in_sequence(tmp_path):
    mono = write_audio(tmp_path / "a.wav", layout="mono", rate=44_100)
    stereo = write_audio(tmp_path / "b.wav")
    path = tmp_path / "joined.mp3"
    path.write_bytes(b"".join(run_ffmpeg("-i", part, "-f mp3 -") for part in (mono, stereo)))
    assert find_click_times(load_waveform(path)) == pytest.approx([0.5, 2.5], abs=0.12)


def test_default_track_is_selected(tmp_path):
    first, second = write_audio(tmp_path / "a.wav", at=[0.5]), write_audio(tmp_path / "b.wav", at=[1.5])
    path = tmp_path / "dubbed.mka"
    run_ffmpeg("-i", first, "-i", second, "-map 0 -map 1 -c copy -disposition:0 0 -disposition:1 default", path)
    assert find_click_times(load_waveform(path)) == pytest.approx([1.5], abs=0.002)


def test_read_audio_reports_remaining_audio(tmp_path):
    info = probe_media(write_audio(tmp_path / "a.wav", seconds=3))
    assert [(s.shape[1], more) for s, more in (read_audio(info, 0, n) for n in (32_000, 96_000))] == [
        (32_000, True),
        (96_000, False),
    ]


def test_nan_samples_are_rejected(tmp_path):
    samples = make_clicks(1)
    samples[0, 100] = np.nan
    with pytest.raises(InputError, match=r"nan\.wav has samples that are not numbers"):
        load_waveform(write_audio(tmp_path / "nan.wav", codec="pcm_f32le", samples=samples))


def test_piped_wav_is_not_truncated(tmp_path):
    (tmp_path / "piped.wav").write_bytes(run_ffmpeg("-i", write_audio(tmp_path / "a.wav"), "-f wav -"))
    assert load_waveform(tmp_path / "piped.wav").shape == (2, 64_000)


def test_implausible_sample_rate_is_rejected(tmp_path):
    with pytest.raises(InputError, match="has audio at 2 Hz"):
        probe_media(write_audio(tmp_path / "a.wav", rate=2, samples=make_clicks(0.1, at=[])))


def test_non_utf8_metadata_is_ignored(tmp_path):
    path = tmp_path / "old.wav"
    run_ffmpeg("-i", write_audio(tmp_path / "a.wav"), "-metadata title=cafe", path)
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert load_waveform(path).shape == (2, 64_000)
