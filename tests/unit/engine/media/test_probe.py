import os
import socket
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from h3_engine import limits
from h3_engine.errors import InputError
from h3_engine.media.probe import probe_media
from h3_engine.planning.preflight import select_references
from h3_engine.planning.references import load_reference
from h3_engine.schema.request import Reference
from tests.support.measures import measure_cpu_seconds
from tests.support.media_files import run_ffmpeg, write_audio, write_image, write_video

IMAGE_NAMES = ["a.jpg", "a.png", "a.webp", "a.gif", "a.tiff", "a.avif", "a.heic"]
CONTAINER_NAMES = ["a.mp4", "faststart.mp4", "a.mkv", "a.flac", "a.m4a", "a.wav", "a.avi"]


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole")
    pillow_heif.register_heif_opener()
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))
    for name in IMAGE_NAMES:
        noise.save(directory / name)
    clip = write_video(directory / "a.mp4", seconds=3, clicks_at=[1])
    run_ffmpeg("-i", clip, "-c copy -movflags faststart", directory / "faststart.mp4")
    run_ffmpeg("-i", clip, "-c copy", directory / "a.mkv", "-an", directory / "a.avi")
    white_noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 144_000)).astype(np.float32)
    audio_path = write_audio(directory / "a.wav", samples=white_noise)
    run_ffmpeg("-i", audio_path, directory / "a.flac", "-movflags faststart", directory / "a.m4a")
    return directory


def load_as_reference(path, valid_files):
    (selection, _) = select_references([Reference(path), Reference(valid_files / "a.png")], "match", (64, 64))
    return load_reference(selection, 56)[0]


def get_probe_error(path):
    with pytest.raises(InputError) as caught:
        probe_media(Path(path))
    return str(caught.value)


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.75])
@pytest.mark.parametrize("name", IMAGE_NAMES + CONTAINER_NAMES)
def test_truncated_file_is_rejected_by_name(tmp_path, valid_files, name, fraction):
    load_as_reference(valid_files / name, valid_files)
    content = (valid_files / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(InputError, match=f"^{name} .*cut short; ") as caught:
        load_as_reference(tmp_path / name, valid_files)
    assert str(tmp_path) not in str(caught.value)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(IMAGE_NAMES + CONTAINER_NAMES), st.integers(0, 2**32))
def test_corrupt_bytes_decode_or_raise_input_error(valid_files, name, seed):
    content, rng = np.fromfile(valid_files / name, np.uint8), np.random.default_rng(seed)
    content[rng.integers(0, rng.choice([100, 1000, len(content)]), 4)] = rng.integers(0, 256, 4)
    content.tofile(valid_files / "damaged")
    try:
        prepared = load_as_reference(valid_files / "damaged", valid_files)
    except InputError as error:
        assert str(error).startswith("damaged ")
    else:
        assert prepared.frames.dtype == np.uint8 if prepared.waveform is None else np.abs(prepared.waveform).max() <= 1


def test_non_media_path_is_rejected_by_name(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.txt").write_text("A page of notes, which FFmpeg would draw as a video.\n" * 100)
    (tmp_path / "drawing.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 64 64\n")
    os.mkfifo(tmp_path / "pipe")
    assert get_probe_error(tmp_path / "empty.png").startswith("empty.png is empty;")
    assert get_probe_error(tmp_path / "notes.txt").startswith("notes.txt is not an image, video or audio file")
    assert get_probe_error(tmp_path / "drawing.eps").startswith("drawing.eps is not an image, video or audio file")
    assert get_probe_error(tmp_path / "gone.png").startswith("gone.png was not found;")
    assert get_probe_error(tmp_path / "pipe").startswith("pipe was not found;")
    assert get_probe_error(tmp_path).startswith(f"{tmp_path.name} is a directory;")
    assert "cannot be read" in get_probe_error(tmp_path / ("long" * 100))
    assert "\n" not in get_probe_error(tmp_path / "two\nlines")


@pytest.fixture
def listener():
    """The address of a local server, which fails the test if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


HLS = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
DASH = (
    '<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static">'
    '<Period><AdaptationSet mimeType="video/mp4"><Representation id="0"><BaseURL>{}</BaseURL></Representation>'
    "</AdaptationSet></Period></MPD>"
)


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
@pytest.mark.parametrize("playlist", [HLS, DASH, "ffconcat version 1.0\nfile {}\n"], ids=["hls", "dash", "concat"])
def test_playlist_is_rejected_without_opening_entries(tmp_path, monkeypatch, listener, playlist, name):
    monkeypatch.chdir(tmp_path)
    other = write_video(tmp_path / "other.ts", seconds=1)
    os.utime(other, (1, 2))  # a read would move the access time
    for target in ("other.ts", other, f"http://{listener}/other.ts"):
        (tmp_path / name).write_text(playlist.format(target))
        assert get_probe_error(tmp_path / name).startswith(f"{name} is not an image, video or audio file")
    assert other.stat().st_atime == 1


def test_url_or_pattern_is_a_missing_file(tmp_path, listener):
    clip = write_video(tmp_path / "a.ts", seconds=1)
    write_image(tmp_path / "frame1.png")
    names = [f"http://{listener}/a.mp4", f"tcp://{listener}", f"file:{clip}", f"concat:{clip}|{clip}"]
    for name in (*names, tmp_path / "frame%d.png"):
        assert "was not found" in get_probe_error(name)


def test_protocol_like_file_name_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", seconds=1).rename("concat:take %d.png")
    assert probe_media(Path("concat:take %d.png")).kind == "video"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_pixel_limit_is_checked_from_header(tmp_path, side):
    content = bytearray(write_image(tmp_path / "huge.png").read_bytes())
    struct.pack_into(">II", content, 16, side, side)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    assert (
        get_probe_error(tmp_path / "huge.png")
        == "huge.png has more than the limit of 110 megapixels (210 for a JPEG or HEIC); scale it down."
    )


@pytest.mark.slow
def test_size_limits_are_checked_without_decoding(tmp_path):
    os.truncate(write_image(tmp_path / "heavy.png"), limits.MAX_IMAGE_BYTES + 1)
    os.truncate(write_video(tmp_path / "heavy.mp4", seconds=1), limits.MAX_FILE_BYTES + 1)
    write_video(tmp_path / "long.mkv", times=[0, 1, limits.MAX_FILE_SECONDS + 1])
    run_ffmpeg("-f lavfi -i color=size=8704x4352 -frames:v 1 -preset ultrafast", tmp_path / "wide.mp4")
    for name, limit in [
        ("heavy.png", "256 MiB"),
        ("heavy.mp4", "16,384 MiB"),
        ("long.mkv", "4 hours"),
        ("wide.mp4", "8K"),
    ]:
        assert measure_cpu_seconds(partial(get_probe_error, tmp_path / name)) < 1
        assert f"the limit of {limit};" in get_probe_error(tmp_path / name)


@pytest.mark.slow
def test_truncated_streaming_formats_are_rejected(tmp_path, valid_files):
    audio_paths = [tmp_path / f"a.{suffix}" for suffix in ("mp3", "ogg", "opus", "aiff", "caf", "w64", "wma", "au")]
    run_ffmpeg(
        "-i", valid_files / "a.wav", *audio_paths, "-rf64 always", tmp_path / "rf64.wav", "-q:a 4", tmp_path / "vbr.mp3"
    )
    run_ffmpeg(
        "-i",
        valid_files / "a.mp4",
        *(tmp_path / f"a.{suffix}" for suffix in ("ts", "m2ts", "mpg", "vob", "flv", "mxf")),
    )
    for path in list(tmp_path.iterdir()):
        probe_media(path)
        os.truncate(path, path.stat().st_size * 6 // 10 + 77)
        assert "cut short; " in get_probe_error(path)


def test_long_subtitle_is_not_truncation(tmp_path, valid_files):
    (tmp_path / "a.srt").write_text("1\n00:00:00,000 --> 00:00:09,000\nHello\n")
    run_ffmpeg("-i", valid_files / "a.mp4", "-i", tmp_path / "a.srt", "-c copy", tmp_path / "a.mkv")
    assert probe_media(tmp_path / "a.mkv").duration == pytest.approx(3, abs=0.1)


def test_estimated_duration_does_not_reject_start_time(tmp_path, valid_files):
    path = tmp_path / "loud-then-quiet.mp3"
    run_ffmpeg("-i", valid_files / "a.wav", "-af apad=whole_dur=10 -q:a 0 -write_xing 0", path)
    (selection, _) = select_references([Reference(path, start=8), Reference(valid_files / "a.png")], "match", (64, 64))
    assert load_reference(selection, 56)[0].waveform.shape[1] == pytest.approx(2 * 32_000, abs=3200)
