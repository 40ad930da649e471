"""The latents that pass between pipeline stages, and the types through which conditions fill them."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from h3_engine.model.window_decoder import VideoStates
from h3_engine.schema.events import Latents


class ConditionLatents(NamedTuple):
    """The clean latents of one condition. A modality that the condition lacks is None."""

    video: Tensor | None = None  # (1, 24, frames, height, width)
    audio: Tensor | None = None  # (2, 32, latents)


class ConditionEncoder(Protocol):
    """The argument of `Condition.encode`. Its methods return CPU tensors."""

    @property
    def previous_latents(self) -> Latents | None:
        """The latents of the preceding window, if the task continues one."""

    def encode_video(self, frames: np.ndarray) -> Tensor:
        """Encode uint8 RGB (frames, height, width, 3): 1, 17n or 17n + 5 frames."""

    def encode_audio(self, waveform: np.ndarray) -> Tensor:
        """Encode float32 (2, samples)."""


@dataclass
class LatentState:
    """One window's latents, on the device. Conditions fill it in; `denoise` returns one with the result."""

    # The target latents. Before `denoise` they are the clean latents to start from, or None for pure noise.
    video: Tensor | None = None  # (1, 24, frames, height, width)
    audio: Tensor | None = None  # (2, 32, latents)
    # True where the target keeps its clean value. None keeps nothing.
    video_conditioning_mask: Tensor | None = None  # bool (video tokens,), on the CPU
    audio_conditioning_mask: Tensor | None = None  # bool (latents,), on the CPU
    strength: float = 1.0  # the sigma at which the other video tokens start
    # Clean latents that precede the target in the packed sequence, in that order: keyframes, references, overlap.
    context_video: list[Tensor] = field(default_factory=list)
    context_audio: list[Tensor] = field(default_factory=list)
    # Overwrites the start of the result: the overlap is generated again only to lead into the rest of the window.
    overlap: ConditionLatents = field(default_factory=ConditionLatents)
    # Only in the result of `denoise`.
    video_states: VideoStates | None = None  # for a pixel head
    used_chunked_blocks: bool = False  # see `TaskFinished`

    @property
    def audio_token_mask(self) -> Tensor | None:
        """`audio_conditioning_mask` by token: the left channel's latents, then the right channel's."""
        return None if self.audio_conditioning_mask is None else self.audio_conditioning_mask.repeat(2)
