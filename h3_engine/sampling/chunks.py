"""A stream's chunks: their latent ranges, their layouts, and what each attends to. Sizes count latents."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from h3_engine import geometry
from h3_engine.geometry import CHUNK_FRAMES, CHUNK_LATENTS, PATCH, SAMPLE_RATE
from h3_engine.model.transformer import AUDIO, VIDEO, SequenceLayout
from packing import AUDIO_TAG, TEXT_TAG, VIDEO_TAG, minimax_h3_packed_sequence_ref2va_blocks

# SAMPLE_RATE / _FRAME_DIVISOR = 5/3 is both the audio latents and the rotary time per frame.
_FRAME_DIVISOR = geometry.SAMPLES_PER_LATENT * geometry.FPS


@dataclass(frozen=True)
class Chunk:
    """Ranges of latents, counted from the start of the stream."""

    video: range
    audio: range  # of each stereo channel

    def count_tokens(self, height: int, width: int) -> int:
        return len(self.video) * (height // PATCH) * (width // PATCH) + 2 * len(self.audio)


def get_first_frame(video_latent: int) -> int:
    """Return the index of the first frame that the latent with index `video_latent` covers."""
    num_groups, offset = divmod(video_latent, CHUNK_LATENTS)
    return num_groups * CHUNK_FRAMES + sum(geometry.get_frames_per_latent(geometry.OVERLAP_FRAMES)[:offset])


def get_first_audio_latent(video_latent: int) -> int:
    """Return the index of the first audio latent that does not start before `video_latent`."""
    return -(-get_first_frame(video_latent) * SAMPLE_RATE // _FRAME_DIVISOR)


def split_into_chunks(num_frames: int, chunk_size: int, num_prefix_latents: int = 0) -> list[Chunk]:
    """Split 17n + 5 frames into chunks of `chunk_size` video latents. A prefix is one chunk, whatever its length."""
    num_latents = geometry.count_video_latents(num_frames)
    starts = sorted({0, *range(num_prefix_latents, num_latents, chunk_size)})
    boundaries = [(start, get_first_audio_latent(start)) for start in starts]
    boundaries.append((num_latents, geometry.count_audio_latents(num_frames)))
    return [Chunk(range(start[0], stop[0]), range(start[1], stop[1])) for start, stop in pairwise(boundaries)]


def get_context_chunks(chunk_index: int, window: int) -> list[int]:
    """Return the earlier chunks that a chunk attends to: chunk 0, the attention sink, and the last `window`.

    A chunk also attends to the text and to itself. The text attends only to itself.
    """
    return [0, *range(max(1, chunk_index - window), chunk_index)] if chunk_index else []


def build_text_layout(num_tokens: int, origin: int) -> SequenceLayout:
    """Lay out a prompt that ends at rotary time `origin`, so that replacing it moves no cached position."""
    positions = torch.zeros(num_tokens, 3, dtype=torch.float64)
    positions[:, 0] = torch.arange(origin - num_tokens, origin)
    return _build_layout(positions, num_tokens, 0)


def build_chunk_layout(chunk: Chunk, height: int, width: int, origin: int, position_gap: float = 0.0) -> SequenceLayout:
    """Lay out left audio, right audio and video at their positions in the whole clip, plus `position_gap` in time."""
    num_groups, offset = divmod(chunk.video.start, CHUNK_LATENTS)  # positions repeat in groups of five latents
    packed = minimax_h3_packed_sequence_ref2va_blocks(
        text_len=0,
        latent_t=offset + len(chunk.video),
        latent_h=height,
        latent_w=width,
        audio_t=len(chunk.audio),
        ref_blocks=[],
        media_time_origin=origin,
    )
    audio, video = (packed["img_position_ids"][packed[key]] for key in ("audio_pos", "img_pos"))
    video = video[offset * (height // PATCH) * (width // PATCH) :]
    video[:, 0] += num_groups * CHUNK_FRAMES * SAMPLE_RATE / _FRAME_DIVISOR + position_gap
    audio[:, 0] += chunk.audio.start + position_gap
    return _build_layout(torch.cat([audio, video]), 0, len(audio))


def _build_layout(positions: Tensor, num_text_tokens: int, num_audio_tokens: int) -> SequenceLayout:
    counts = torch.tensor([num_text_tokens, num_audio_tokens, len(positions) - num_text_tokens - num_audio_tokens])
    text_indices, audio_indices, video_indices = torch.arange(len(positions)).split(counts.tolist())
    return SequenceLayout(
        positions=positions,
        modalities=torch.tensor([TEXT_TAG, AUDIO_TAG, VIDEO_TAG]).repeat_interleave(counts),
        timestep_indices=torch.tensor([VIDEO, AUDIO, VIDEO]).repeat_interleave(counts),
        text_indices=text_indices,
        video_indices=video_indices,
        audio_indices=audio_indices,
        num_tokens=len(positions),
        num_dense_tokens=len(positions),
    )
