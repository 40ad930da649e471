"""Test media whose content reveals how it was transformed, and the ffmpeg program as an oracle."""

import json
import shutil
import struct
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

# Top left, top right, bottom left, bottom right.
CORNER_COLORS = np.array([(200, 40, 40), (30, 200, 40), (40, 60, 200), (220, 210, 60)], np.uint8)
FAST_WAV_CODEC = "pcm_f32le"  # at every open, FFmpeg searches 16-bit PCM for a compressed stream
_BITS = 10


def make_quadrant_image(width=128, height=64):
    """Return four colored quadrants, so that every rotation and mirroring gives a different image."""
    heights, widths = ((size // 2, size - size // 2) for size in (height, width))
    return CORNER_COLORS.reshape(2, 2, 3).repeat(widths, axis=1).repeat(heights, axis=0)


def read_corners(pixels):
    """Return the colors near the corners of an image, in the order of CORNER_COLORS."""
    height, width = pixels.shape[:2]
    return np.array([pixels[height * y // 8, width * x // 8] for y in (1, 7) for x in (1, 7)], int)


def make_indexed_frame(frame_index, width=128, height=64):
    """Return the quadrant image with the bits of `frame_index` as black and white bars across its middle."""
    pixels = make_quadrant_image(width, height)
    bits = frame_index >> (np.arange(width) * _BITS // width) & 1
    pixels[height * 3 // 8 : height * 5 // 8] = 255 * bits[:, None]
    return pixels


def read_frame_indices(frames):
    """Decode the index of each frame of a video from `write_video`."""
    _, height, width, _ = frames.shape
    bars = frames[:, height // 2, ((np.arange(_BITS) + 0.5) * width / _BITS).astype(int), 1] > 127
    return (bars @ (1 << np.arange(_BITS))).tolist()


def make_clicks(seconds, at=(0.5,), rate=48_000, channels=2):
    """float32 (channels, samples): silence, with a 10 ms beep at each time."""
    samples = np.zeros((channels, round(seconds * rate)), np.float32)
    beep = 0.5 * np.hanning(rate // 100) * np.cos(2 * np.pi * 1000 * (np.arange(rate // 100) / rate - 0.005))
    for time in at:
        start_index = round((time - 0.005) * rate)
        samples[:, start_index : start_index + len(beep)] = beep
    return samples


def find_click_times(samples, rate=32_000):
    loud = np.flatnonzero(np.abs(samples[0]) > 0.3 * np.abs(samples[0]).max())
    return [float(run.mean()) / rate for run in np.split(loud, np.flatnonzero(np.diff(loud) > rate // 20) + 1)]


def make_tone(seconds, frequency, amplitude, rate=32_000):
    """float32 (2, samples): a sine wave."""
    times = np.arange(round(seconds * rate)) / rate
    return np.tile(amplitude * np.sin(2 * np.pi * frequency * times), (2, 1)).astype(np.float32)


def measure_tone_level(samples, frequency, start, end, rate=32_000):
    """Return the amplitude of `frequency` from `start` to `end` seconds, in dB."""
    indices = np.arange(round(start * rate), round(end * rate))
    return 20 * np.log10(2 * np.abs(np.mean(samples[0, indices] * np.exp(2j * np.pi * frequency * indices / rate))))


def write_image(path, width=128, height=64, **save_options):
    Image.fromarray(make_quadrant_image(width, height)).save(path, **save_options)
    return path


def write_audio(path, seconds=2.0, at=(0.5,), rate=48_000, layout="stereo", codec="pcm_s16le", samples=None):
    if samples is None:
        samples = make_clicks(seconds, at, rate, av.AudioLayout(layout).nb_channels)
    with av.open(str(path), "w") as container:
        _mux_audio(container, container.add_stream(codec, rate, layout=layout), samples, 0)
    return path


def write_video(path, seconds=2.0, fps=24, width=128, height=64, clicks_at=None, times=None, audio_delay=0.0):
    """Write indexed H.264 frames at `fps` or at the timestamps `times`. `clicks_at` adds an audio track."""
    if times is None:
        times = [Fraction(index) / Fraction(fps) for index in range(round(seconds * fps))]
    time_base = Fraction(1, 120_000)
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "crf": "16", "g": "24"}
        video = container.add_stream("libx264", Fraction(fps), options, width=width, height=height, time_base=time_base)
        audio = None if clicks_at is None else container.add_stream("aac", 48_000, layout="stereo")
        container.start_encoding()
        if audio is not None:
            _mux_audio(
                container, audio, make_clicks(seconds - audio_delay, [t - audio_delay for t in clicks_at]), audio_delay
            )
        for frame_index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(make_indexed_frame(frame_index, width, height), "rgb24")
            frame.pts, frame.time_base = round(time / time_base), time_base
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    return path


def _mux_audio(container, stream, samples, delay):
    rate, layout = stream.codec_context.sample_rate, stream.codec_context.layout.name
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T).reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(delay * rate)
    container.mux(stream.encode(frame) + stream.encode(None))


def set_display_matrix(path, a, b, c, d):
    """Rotate or mirror an mp4's first track, as a phone does: (x, y) is displayed at (ax + cy, bx + dy)."""
    content = bytearray(path.read_bytes())
    matrix = [value << 16 for value in (a, b, 0, c, d, 0, 0, 0)]
    struct.pack_into(
        ">9i",
        content,
        content.rindex(b"moov") + content[content.rindex(b"moov") :].index(b"tkhd") + 44,
        *matrix,
        1 << 30,
    )
    path.write_bytes(content)


def run_ffmpeg(*arguments, program="ffmpeg"):
    """Return the program's stdout. Text arguments are split at spaces, paths are not."""
    if not shutil.which(program):
        pytest.skip(f"needs the {program} program")
    argv = [word for part in arguments for word in (part.split() if isinstance(part, str) else [str(part)])]
    result = subprocess.run([program, "-v", "error", *argv], stdin=subprocess.DEVNULL, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def run_ffprobe(path):
    return json.loads(run_ffmpeg("-show_streams -show_format -of json", path, program="ffprobe"))


def decode_frames_with_ffmpeg(path, width, height, filters="null"):
    scale = f"scale={width}:{height}:flags=lanczos+accurate_rnd+full_chroma_int"
    raw = run_ffmpeg("-i", path, f"-vf {filters},{scale} -pix_fmt rgb24 -f rawvideo -")
    return np.frombuffer(raw, np.uint8).reshape(-1, height, width, 3)


def decode_audio_with_ffmpeg(path, filters="anull"):
    return np.frombuffer(run_ffmpeg("-i", path, f"-af {filters} -ar 32000 -ac 2 -f f32le -"), "<f4").reshape(-1, 2).T
