import json
import threading

import av
import numpy as np
import pytest
import torch

from h3_engine.errors import GenerationError, InputError
from h3_engine.media.mp4 import Mp4Writer, read_settings
from h3_engine.media.yuv import rgb_to_yuv420
from tests.support.measures import assert_threads_end
from tests.support.media_files import (
    CORNER_COLORS,
    decode_audio_with_ffmpeg,
    decode_frames_with_ffmpeg,
    find_click_times,
    make_clicks,
    make_indexed_frame,
    read_corners,
    read_frame_indices,
    run_ffmpeg,
    run_ffprobe,
    write_image,
    write_video,
)

SETTINGS = {
    "prompt": 'A café, 雨 🌧, "quoted" <b>\\ \0\n<d>[English] Hello.</d>',
    "first_frame": None,
    "last_frame": None,
    "references": [{"name": "dance.mov", "start": 1.5, "sound": False}],
    "ref_size": "match",
    "canvas": "128x64",
    "duration": 56 / 24,
    "seed": 2**63 - 1,
    "preset": "quality",
    "steps": 8,
    "loras": [{"name": "owner/repo/style.safetensors", "scale": 0.5}],
}


def convert_to_yuv(pixels):
    return rgb_to_yuv420(torch.from_numpy(np.stack(pixels)).permute(3, 0, 1, 2) / 255).numpy()


def write_mp4(path, frames=56, waveform=None, settings=SETTINGS):
    with Mp4Writer(path, 128, 64, frames, settings) as writer:
        writer.add_audio(make_clicks(2, rate=32_000) if waveform is None else waveform)
        for batch in np.array_split(convert_to_yuv([make_indexed_frame(n) for n in range(frames)]), 3):
            writer.add_frames(batch)
    return path


def test_yuv_conversion_matches_ffmpeg_with_left_chroma_siting(tmp_path):
    coarse = torch.rand(3, 2, 16, 24, generator=torch.Generator().manual_seed(0))
    rgb = torch.nn.functional.interpolate(coarse, scale_factor=4, mode="bilinear")
    rgb[[1, 2, 0]].transpose(0, 1).contiguous().numpy().tofile(tmp_path / "rgb")

    def compute_difference(siting):
        convert = f"-vf zscale=m=bt709:r=tv:c={siting}:f=bilinear,format=yuv420p -f rawvideo -"
        raw = run_ffmpeg("-f rawvideo -pix_fmt gbrpf32le -s 96x64 -i", tmp_path / "rgb", convert)
        return np.abs(np.frombuffer(raw, np.uint8).reshape(2, 96, 96) - rgb_to_yuv420(rgb).numpy().astype(int))

    left, center = compute_difference("left"), compute_difference("center")
    assert left[:, :64].max() <= 1
    assert left[:, 64:].mean() < 1.2 < center[:, 64:].mean() / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_yuv_conversion_gives_bt709_reference_values(dtype):
    colors = torch.tensor([[-0.5, 0, 0], [1, 1, 1.5], [1, 0, 0], [0, 1, 0], [0, 0, 1]], dtype=dtype)
    rgb = colors.T[:, :, None, None].repeat(1, 1, 2, 2)
    before = rgb.clone()
    yuv = rgb_to_yuv420(rgb).flatten(1)[:, 3:]
    assert yuv.tolist() == [[16, 128, 128], [235, 128, 128], [63, 102, 240], [173, 42, 26], [32, 240, 118]]
    assert torch.equal(rgb, before)


def test_ffmpeg_decodes_written_frames_and_audio(tmp_path):
    path = write_mp4(tmp_path / "clip.mp4", waveform=make_clicks(56 / 24, [0.5, 2.25], rate=32_000))
    frames = decode_frames_with_ffmpeg(path, 128, 64)
    assert read_frame_indices(frames) == list(range(56))
    assert np.abs(read_corners(frames[30]) - CORNER_COLORS).max() <= 3
    assert find_click_times(decode_audio_with_ffmpeg(path)) == pytest.approx([0.5, 2.25], abs=0.0005)


def test_mp4_is_tagged_interleaved_and_faststart(tmp_path):
    path = write_mp4(tmp_path / "clip.mp4", frames=362)
    report = run_ffprobe(path)
    video, audio = report["streams"]
    assert (video["codec_name"], video["pix_fmt"], video["avg_frame_rate"]) == ("h264", "yuv420p", "24/1")
    assert {video["color_space"], video["color_transfer"], video["color_primaries"]} == {"bt709"}
    assert (video["color_range"], video["chroma_location"]) == ("tv", "left")
    assert (audio["codec_name"], audio["sample_rate"], audio["channels"]) == ("aac", "32000", 2)
    assert report["format"]["tags"]["description"] == "AI-generated with MiniMax H3"
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    with av.open(path) as container:
        times = [t for _, t in sorted((p.pos, p.dts * p.time_base) for p in container.demux() if p.size)]
    assert np.abs(np.diff(times)).max() < 0.2
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("frames", "latents"), [(56, 93), (124, 207), (141, 235)])
def test_audio_duration_equals_video_duration(tmp_path, frames, latents):
    video, audio = run_ffprobe(write_mp4(tmp_path / "a.mp4", frames, np.zeros((2, latents * 800), np.float32)))[
        "streams"
    ]
    assert float(video["duration"]) == pytest.approx(frames / 24, abs=1e-6)
    assert float(audio["duration"]) == pytest.approx(frames / 24, abs=1 / 32_000)
    assert float(video["start_time"]) == float(audio["start_time"]) == 0


@pytest.mark.parametrize("level", [0.9, 1.0, 3.0])
def test_loud_audio_does_not_clip_after_decoding(tmp_path, level):
    square = level * np.sign(np.random.default_rng(0).standard_normal((2, 7500))).repeat(10, axis=1)
    assert (
        0.5
        < np.abs(decode_audio_with_ffmpeg(write_mp4(tmp_path / "a.mp4", waveform=square.astype(np.float32)))).max()
        < 1
    )


def test_normal_audio_keeps_channel_levels(tmp_path):
    tone = np.sin(np.arange(75_000) * 0.1, dtype=np.float32) * np.float32([[0.7], [0.1]])
    decoded = decode_audio_with_ffmpeg(write_mp4(tmp_path / "a.mp4", waveform=tone))
    assert decoded[:, :70_000].std(axis=1) == pytest.approx(tone.std(axis=1), rel=0.02)


def test_add_frames_does_not_block_on_encoder(tmp_path, monkeypatch):
    release, encode = threading.Event(), Mp4Writer._encode_video
    monkeypatch.setattr(Mp4Writer, "_encode_video", lambda *arguments: release.wait(10) and encode(*arguments))
    with Mp4Writer(tmp_path / "a.mp4", 128, 64, 5, SETTINGS) as writer:
        writer.add_audio(make_clicks(1))
        for index in range(5):
            writer.add_frames(convert_to_yuv([make_indexed_frame(index)]))
        release.set()
    assert read_frame_indices(decode_frames_with_ffmpeg(tmp_path / "a.mp4", 128, 64)) == list(range(5))


def raise_interrupt(writer):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (raise_interrupt, KeyboardInterrupt),
        (lambda writer: None, GenerationError),
        (lambda writer: writer.add_frames(convert_to_yuv([make_indexed_frame(0)] * 3)), GenerationError),
        (lambda writer: writer.add_frames(np.zeros((2, 64, 128), np.uint8)), ValueError),
    ],
    ids=["cancelled", "too few frames", "too many frames", "wrong shape"],
)
def test_failure_keeps_existing_file(tmp_path, action, error):
    path = tmp_path / "a.mp4"
    path.write_text("old")
    with assert_threads_end(), pytest.raises(error), Mp4Writer(path, 128, 64, 5, SETTINGS) as writer:
        writer.add_audio(make_clicks(1))
        writer.add_frames(convert_to_yuv([make_indexed_frame(0)] * 3))
        action(writer)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_encoder_thread_error_propagates(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Mp4Writer, "_encode_video", raise_disk_full)
    with pytest.raises(GenerationError, match=r"a\.mp4 could not be written \(No space left"):
        write_mp4(tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_audio_raises(tmp_path, value):
    with pytest.raises(GenerationError, match="not finite"):
        write_mp4(tmp_path / "a.mp4", waveform=np.full((2, 100), value, np.float32))
    assert not list(tmp_path.iterdir())


def test_unusable_path_is_rejected_on_enter(tmp_path):
    for name, cause in [("gone/a.mp4", "a.mp4 cannot be written"), ("", "is not a file"), ("long" * 100, "too long")]:
        with pytest.raises(InputError, match=cause), Mp4Writer(tmp_path / name, 128, 64, 5, SETTINGS):
            pytest.fail("the run began")


def test_settings_survive_remux(tmp_path):
    path = write_mp4(tmp_path / "a.mp4", frames=5)
    run_ffmpeg("-i", path, "-c copy", tmp_path / "copy.mp4")
    assert read_settings(path) == read_settings(tmp_path / "copy.mp4") == SETTINGS
    assert json.loads(run_ffprobe(path)["format"]["tags"]["comment"])["version"] == 4


def test_foreign_file_has_no_settings(tmp_path):
    for path in (write_video(tmp_path / "a.mp4", 0.2), write_image(tmp_path / "a.png")):
        with pytest.raises(InputError, match=f"^{path.name} carries no settings;"):
            read_settings(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 5}, "version 5, newer than 4"),
        ({"format": "other"}, "no settings"),
        *(
            ({"version": 1, key: value}, "damaged settings")
            for key in ("version", "prompt", "seed", "loras")
            for value in (None, [3])
        ),
        ({"canvas": "99999x1"}, "damaged settings"),
        ({"duration": 1e9}, "damaged settings"),
        ({"references": [{"name": "a"}]}, "damaged settings"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read_settings(write_mp4(tmp_path / "a.mp4", frames=5, settings=SETTINGS | change))


def test_settings_drop_directories_and_unknown_keys(tmp_path):
    extra = {"first_frame": "/home/me/a.png", "loras": [{"name": "../b.safetensors", "scale": 1}], "output": "c"}
    restored = read_settings(write_mp4(tmp_path / "a.mp4", frames=5, settings=SETTINGS | extra))
    assert restored == SETTINGS | {"first_frame": "a.png", "loras": [{"name": "b.safetensors", "scale": 1}]}
