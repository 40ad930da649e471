"""The planner's only access to the content of input files, with a second implementation that reads headers alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from h3_engine.geometry import FPS, SAMPLE_RATE
from h3_engine.media.audio import read_audio
from h3_engine.media.image import read_image
from h3_engine.media.mask import read_mask
from h3_engine.media.media_info import MediaInfo
from h3_engine.media.video import count_frames, estimate_frame_count, read_frames
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.planning.latents_file import read_latents, read_latents_shapes
from h3_engine.planning.prompt_inputs import tokenize_prompt, tokenize_prompt_from_shapes
from h3_engine.schema.events import Latents
from h3_engine.schema.resolution import Size
from h3_engine.utils.paths import make_corrupt_file_error
from h3_engine.weights.checkpoint import Checkpoint


class InputReader:
    """Decodes input files. Images and frames are uint8 RGB, and waveforms float32 (2, samples)."""

    reads_content = True  # if false, the planner also downloads and converts no add-on

    def read_image(self, info: MediaInfo, size: Size, crop: bool) -> np.ndarray:
        return read_image(info, size, crop)

    def read_mask(self, info: MediaInfo, size: Size) -> np.ndarray:
        return read_mask(info, size)

    def count_frames(self, info: MediaInfo, max_frames: int) -> int:
        """Return the number of frames at 24 fps, or any number above `max_frames`."""
        return count_frames(info, max_frames)

    def read_frames(
        self, info: MediaInfo, start: float, max_frames: int, size: Size, crop: bool
    ) -> tuple[np.ndarray, bool]:
        """Return up to `max_frames` frames from `start` seconds, and whether the video has more."""
        return read_frames(info, start, max_frames, size, crop)

    def read_frame_range(
        self, info: MediaInfo, indices: range, size: Size, num_padding_frames: int = 0, margins: Size = (0, 0)
    ) -> np.ndarray:
        """Return the frames at `indices`, which must exist, followed by repeats of the last one.

        `margins` are the columns and rows at each edge of `size` that repeat the video's outermost pixels.
        """
        x, y = margins
        frames, _ = read_frames(info, indices.start / FPS, len(indices), (size[0] - 2 * x, size[1] - 2 * y))
        if len(frames) < len(indices):
            raise make_corrupt_file_error(info.path)
        padding = [(0, num_padding_frames), (y, y), (x, x), (0, 0)]
        return np.pad(frames, padding, "edge") if np.any(padding) else frames

    def read_audio(self, info: MediaInfo, start: float, max_samples: int) -> tuple[np.ndarray, bool]:
        """Return up to `max_samples` samples from `start` seconds, and whether the audio has more."""
        return read_audio(info, start, max_samples)

    def read_latents(self, path: Path, checkpoint: Checkpoint) -> Latents:
        return read_latents(path, checkpoint)

    def tokenize_prompt(self, prompt: str, references: Sequence[ReferenceCondition], processor: Any) -> PromptInputs:
        return tokenize_prompt(prompt, references, processor)


class HeaderReader(InputReader):
    """Returns arrays that have the right shape and no storage, as torch's meta device does.

    Only `summarize_request` uses it, so that an estimate runs the planner's own checks and arithmetic without decoding.
    """

    reads_content = False

    def read_image(self, info: MediaInfo, size: Size, crop: bool) -> np.ndarray:
        return _make_placeholder_frames(1, size)[0]

    def read_mask(self, info: MediaInfo, size: Size) -> np.ndarray:
        return _make_placeholder_frames(1, size)[0]

    def count_frames(self, info: MediaInfo, max_frames: int) -> int:
        return estimate_frame_count(info, max_frames)

    def read_frames(
        self, info: MediaInfo, start: float, max_frames: int, size: Size, crop: bool
    ) -> tuple[np.ndarray, bool]:
        available = _count_remaining(info, start, FPS, max_frames)
        return _make_placeholder_frames(min(available, max_frames), size), available > max_frames

    def read_frame_range(
        self, info: MediaInfo, indices: range, size: Size, num_padding_frames: int = 0, margins: Size = (0, 0)
    ) -> np.ndarray:
        return _make_placeholder_frames(len(indices) + num_padding_frames, size)

    def read_audio(self, info: MediaInfo, start: float, max_samples: int) -> tuple[np.ndarray, bool]:
        available = _count_remaining(info, start, SAMPLE_RATE, max_samples)
        has_more = available > max_samples + SAMPLE_RATE // 10  # an encoder's padding does not count
        return np.broadcast_to(np.float32(0), (2, min(available, max_samples))), has_more

    def read_latents(self, path: Path, checkpoint: Checkpoint) -> Latents:
        return Latents(*(np.broadcast_to(np.float32(0), shape) for shape in read_latents_shapes(path, checkpoint)))

    def tokenize_prompt(self, prompt: str, references: Sequence[ReferenceCondition], processor: Any) -> PromptInputs:
        return tokenize_prompt_from_shapes(prompt, references, processor)


DECODING_READER = InputReader()


def _make_placeholder_frames(num_frames: int, size: Size) -> np.ndarray:
    """Return white frames, so that a mask selects everything."""
    return np.broadcast_to(np.uint8(255), (num_frames, size[1], size[0], 3))


def _count_remaining(info: MediaInfo, start: float, rate: int, default: int) -> int:
    """Count the frames or samples after `start` seconds. Return `default` if the header states no duration."""
    return default if info.duration is None else max(0, round((info.duration - start) * rate))
