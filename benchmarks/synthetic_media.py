"""Seeded noise as real media files, for requests whose content does not matter."""

from pathlib import Path

import av
import numpy as np
from PIL import Image

from h3_engine.geometry import FPS, SAMPLE_RATE


def make_noise_frames(width: int, height: int, num_frames: int) -> np.ndarray:
    """Return smooth uint8 RGB noise of shape (num_frames, height, width, 3)."""
    generator, coarse_shape = np.random.default_rng(width), (height // 16 + 2, width // 16 + 2, 3)
    images = (Image.fromarray(generator.integers(0, 256, coarse_shape, dtype=np.uint8)) for _ in range(num_frames))
    return np.stack([np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)) for image in images])


def write_noise_image(path: Path, width: int, height: int) -> Path:
    Image.fromarray(make_noise_frames(width, height, 1)[0]).save(path)
    return path


def write_noise_audio(path: Path, duration: float) -> Path:
    with av.open(path, "w") as container:
        _mux_noise_audio(container, container.add_stream("pcm_s16le", SAMPLE_RATE), duration)
    return path


def write_noise_video(path: Path, width: int, height: int, num_frames: int, with_audio: bool) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast"}, width=width, height=height)
        if with_audio:
            _mux_noise_audio(container, container.add_stream("aac", SAMPLE_RATE), num_frames / FPS)
        for pixels in make_noise_frames(width, height, num_frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def _mux_noise_audio(container: av.container.OutputContainer, stream: av.AudioStream, duration: float) -> None:
    waveform = np.random.default_rng(0).normal(0, 0.1, (2, round(duration * SAMPLE_RATE))).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(waveform, "fltp", "stereo")
    frame.rate = SAMPLE_RATE
    container.mux(stream.encode(frame) + stream.encode())
