"""A task's shapes without its data. The cost model needs nothing else, and file headers determine all of it."""

from dataclasses import dataclass
from typing import Literal

from h3_engine.geometry import Window, count_video_tokens, get_latent_shape
from h3_engine.sampling.chunks import Chunk
from h3_engine.sampling.params import SamplingParams
from h3_engine.schema.resolution import Size
from h3_engine.schema.stream_config import StreamConfig

Mode = Literal["t2va", "fl2va", "ref2va"]  # text only, with keyframes, with references


def get_transformer_name(mode: Mode) -> str:
    """Return the checkpoint component that serves `mode`."""
    return "transformer_ref" if mode == "ref2va" else "transformer"


@dataclass(frozen=True)
class ConditionShape:
    """The size of one condition, and the work that it causes."""

    num_frames: int = 0  # 0, 1 or 17n + 5
    size: Size = (0, 0)
    num_audio_latents: int = 0  # per stereo channel
    is_context: bool = True  # whether it adds tokens to the sequence; otherwise it initializes the target's tokens
    needs_encoding: bool = True  # false if it is in latent space already
    follows_resolution: bool = True  # whether `size` is the task's

    @property
    def num_tokens(self) -> int:
        if not self.is_context:
            return 0
        return self.num_video_tokens + 2 * self.num_audio_latents

    @property
    def num_video_tokens(self) -> int:
        width, height = self.size
        return count_video_tokens(self.num_frames, height, width)

    @property
    def encodes_images(self) -> bool:
        return self.needs_encoding and self.num_frames > 0


@dataclass(frozen=True, kw_only=True)
class ClipWorkload:
    mode: Mode
    width: int
    height: int
    window: Window
    sampling: SamplingParams
    num_prompt_tokens: int  # vision tokens included
    num_vision_tokens: int = 0
    conditions: tuple[ConditionShape, ...] = ()
    inputs_cached: bool = False  # whether an earlier variation has encoded the prompt and the conditions
    decodes_video: bool = True  # false if every frame is copied from the source video
    extends_latents: bool = False  # saved latents fix the resolution, and are decoded before the window
    has_base_video: bool = False  # in an extension or an edit, `duration` alone does not set the window's length
    decoder: str = "vae"  # the component that decodes the video
    upscales: bool = False
    decodes_previews: bool = False  # whether the tiny decoder runs after each step
    base: "ClipWorkload | None" = None  # of the clip to upscale, if the task generates it

    @property
    def num_frames(self) -> int:
        return self.window.num_frames

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return get_latent_shape(self.num_frames, self.height, self.width)

    @property
    def transformer(self) -> str:
        return get_transformer_name(self.mode)

    @property
    def seq_len(self) -> int:
        """The length of the packed sequence, without padding."""
        num_target_tokens = count_video_tokens(self.num_frames, self.height, self.width)
        num_target_tokens += 2 * len(self.window.audio_range)
        return self.num_prompt_tokens + sum(shape.num_tokens for shape in self.conditions) + num_target_tokens


@dataclass(frozen=True, kw_only=True)
class StreamWorkload:
    width: int
    height: int
    num_frames: int  # the prefix included
    num_prefix_frames: int
    sampling: SamplingParams
    config: StreamConfig
    chunks: tuple[Chunk, ...]
    prompt_lengths: tuple[int, ...]  # tokens of the first prompt, then of each scheduled one
    decoder: str = "vae"

    @property
    def mode(self) -> Mode:
        return "t2va"

    @property
    def transformer(self) -> str:
        return get_transformer_name(self.mode)

    @property
    def chunk_lengths(self) -> list[int]:
        """The number of tokens in each chunk."""
        _, height, width = get_latent_shape(self.num_frames, self.height, self.width)
        return [chunk.count_tokens(height, width) for chunk in self.chunks]

    @property
    def seq_len(self) -> int:
        """The length of the longest chunk."""
        return max(self.chunk_lengths)


Workload = ClipWorkload | StreamWorkload
