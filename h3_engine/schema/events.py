"""The picklable events of a task, in this order: Progress, Latents, DecodedAudio, DecodedFrames, TaskFinished.

DecodedAudio and DecodedFrames repeat when saved latents are decoded ahead of their extension, and in a stream.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from h3_engine.geometry import PIXELS_PER_LATENT, count_clip_frames


@dataclass(frozen=True)
class Progress:
    stage: Literal["condition", "sample", "decode"]
    done: int
    total: int
    part: int = 1  # the 1-based number of the task (window or variation); `done` and `total` count within it
    parts: int = 1
    # With previews, after each step: the predicted clean video at evenly spaced times, as uint8 RGB (frames, height,
    # width, 3). The tiny decoder gives up to 32 frames of up to 256 pixels a side; without it, 8 at 1/16 of the size.
    preview: np.ndarray | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Latents:
    """The latents that a task appends to its clip."""

    video: np.ndarray  # float32 (1, 24, frames, height, width), as diffusers' `latents`
    audio: np.ndarray  # float32 (2, 32, latents), as diffusers' `audio_latents`

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) in pixels."""
        return self.video.shape[4] * PIXELS_PER_LATENT, self.video.shape[3] * PIXELS_PER_LATENT

    @property
    def num_frames(self) -> int:
        """The number of frames, if these are a whole clip's latents."""
        return count_clip_frames(self.video.shape[2])


@dataclass(frozen=True)
class DecodedAudio:
    waveform: np.ndarray  # float32 (2, samples) at 32 kHz


@dataclass(frozen=True)
class DecodedFrames:
    """The next frames in the mp4's pixel format, which is half the size of RGB and needs no conversion on the CPU."""

    yuv: np.ndarray  # uint8 (frames, height * 3 / 2, width): planar 4:2:0, BT.709, limited range


@dataclass(frozen=True)
class PromptApplied:
    """A running stream has switched to a prompt that was sent to it."""

    chunk_index: int  # the first chunk that uses the prompt
    prompt: str


@dataclass(frozen=True)
class TaskFinished:
    stage_seconds: dict[str, float]
    approximations: tuple[str, ...]
    compiled: bool = False
    warnings: tuple[str, ...] = ()
    cached: bool = False  # whether the task's events were replayed from the shot cache
    used_chunked_blocks: bool = False  # whether the blocks ran in chunks to fit the GPU's memory, and so uncompiled


Event = Progress | Latents | DecodedAudio | DecodedFrames | PromptApplied | TaskFinished
