"""Write scenes as mp4 files, and read mp4 files as arrays."""

from pathlib import Path

import numpy as np
import torch

from h3_engine.geometry import count_audio_samples
from h3_engine.media.audio import read_audio
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.media.probe import probe_media
from h3_engine.media.video import iter_frames
from h3_engine.media.yuv import rgb_to_yuv420
from h3_miniature import scenes


def write_scene(scene: scenes.Scene, num_frames: int, path: Path) -> Path:
    rgb = torch.tensor(scenes.render_frames(scene, np.arange(num_frames))).permute(3, 0, 1, 2) / 255
    with Mp4Writer(path, scenes.WIDTH, scenes.HEIGHT, num_frames, {}) as writer:
        writer.add_audio(scenes.render_audio(scene, num_frames))
        writer.add_frames(rgb_to_yuv420(rgb).numpy())
    return path


def read_clip(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 frames (frames, height, width, 3) and float32 audio (2, samples)."""
    media = probe_media(path)
    frames = np.stack(list(iter_frames(media, 0, media.size)))
    return frames, read_audio(media, 0, count_audio_samples(len(frames)))[0]
