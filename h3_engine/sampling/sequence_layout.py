"""The token order of a clip's sequence, and conversion between latents and tokens."""

import math
from typing import Any

import torch
from torch import Tensor

from h3_engine.geometry import PATCH
from h3_engine.model.transformer import AUDIO, CONDITION_AUDIO, CONDITION_VIDEO, VIDEO, SequenceLayout


def build_sequence_layout(
    packed: dict[str, Any],
    text_tags: Tensor,
    video_conditioning_mask: Tensor | None = None,
    audio_conditioning_mask: Tensor | None = None,
    padded: bool = False,
) -> SequenceLayout:
    """Reorder a sequence from `packing` for the blocks, which is safe because each token carries its position.

    Text, images and audio come first, so one count tells sparse attention which tokens stay dense. The masks have one
    entry per target token (for audio, of both channels) and are true where the token is a condition.
    """
    num_tokens = int(packed["cu_seqlens"][1])
    video_indices, audio_indices = packed["img_pos"], packed["audio_pos"]
    modalities = packed["token_tags"].clamp_min(0)
    modalities[packed["text_pos"]] = text_tags
    timestep_indices = torch.full_like(modalities, VIDEO)
    timestep_indices[video_indices[~packed["update_mask"]]] = CONDITION_VIDEO
    timestep_indices[audio_indices] = AUDIO
    if "audio_update_mask" in packed:
        timestep_indices[audio_indices[~packed["audio_update_mask"]]] = CONDITION_AUDIO
    if (mask := video_conditioning_mask) is not None:
        timestep_indices[video_indices[-len(mask) :][mask]] = CONDITION_VIDEO
    if (mask := audio_conditioning_mask) is not None:
        timestep_indices[audio_indices[-len(mask) :][mask]] = CONDITION_AUDIO

    sparse = torch.cat([span["start"] + torch.arange(math.prod(span["latent_grid"])) for span in packed["video_spans"]])
    dense = torch.ones(num_tokens, dtype=torch.bool).index_fill(0, sparse, False).nonzero()[:, 0]
    order = torch.cat([dense, sparse, torch.arange(num_tokens, len(modalities) if padded else num_tokens)])
    inverse_order = order.argsort()
    return SequenceLayout(
        positions=packed["img_position_ids"][order],
        modalities=modalities[order],
        timestep_indices=timestep_indices[order],
        text_indices=inverse_order[packed["text_pos"]],
        video_indices=inverse_order[video_indices],
        audio_indices=inverse_order[audio_indices],
        num_tokens=num_tokens,
        num_dense_tokens=len(dense),
    )


def patchify_video(latents: Tensor) -> Tensor:
    """Convert (1, channels, frames, height, width) to (tokens, channels * 4)."""
    patches = latents[0].unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
    return patches.permute(1, 2, 4, 0, 3, 5).flatten(3).flatten(0, 2)


def unpatchify_video(tokens: Tensor, num_frames: int, height: int, width: int) -> Tensor:
    patches = tokens.view(num_frames, height // PATCH, width // PATCH, -1, PATCH, PATCH)
    return patches.permute(3, 0, 1, 4, 2, 5).reshape(1, -1, num_frames, height, width)


def patchify_audio(latents: Tensor) -> Tensor:
    """Convert (2, channels, latents) to (tokens, channels): the left stereo channel, then the right."""
    return latents.transpose(1, 2).flatten(0, 1)


def unpatchify_audio(tokens: Tensor) -> Tensor:
    return tokens.unflatten(0, (2, -1)).transpose(1, 2).contiguous()
