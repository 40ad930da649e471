"""Decodes latents to audio, and to frames chunk by chunk."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from diffusers import AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from h3_engine.geometry import (
    CHUNK_FRAMES,
    CHUNK_LATENTS,
    OVERLAP_LATENTS,
    PIXELS_PER_LATENT,
    TAIL_FRAMES,
    TAIL_LATENTS,
)
from h3_engine.model.video_vae import VideoAutoencoder
from h3_engine.model.window_decoder import VideoStates
from h3_engine.vae.diffusers_adapter import split_tiles, stitch_tiles
from h3_engine.vae.normalization import denormalize_latents, denormalize_pixels

TILE_BATCH_SIZE = 32
_PADDING_FRAMES = 3  # 5 latents decode to 20 frames, of which the first 3 are padding


# (a segment's 7 latents, whether it is the last) -> its 17 frames, or finally 22
SegmentDecoder = Callable[[Tensor, bool], Tensor]


class DecodedChunk(NamedTuple):
    """22 frames in the decoder's own value range and dtype."""

    frames: Tensor  # (1, 3, 17, height, width)
    tail: Tensor  # (1, 3, 5, height, width); it overlaps the start of the next chunk


class VideoDecoder(Protocol):
    """The released decoder or one of `addon_decoders`. Yields unclamped float32 RGB (3, frames, height, width)."""

    def iter_frames(self, latents: Tensor, states: VideoStates | None = None) -> Iterator[Tensor]:
        """Decode normalized `latents` (1, 24, 5n + 2, height, width) in batches. Only a pixel head reads `states`."""


class StreamableDecoder(VideoDecoder, Protocol):
    def make_segment_decoder(self) -> SegmentDecoder:
        """Return a function for one stream, which holds the state between its segments."""


@dataclass(frozen=True)
class FullDecoder:
    """The released video VAE's decoder, with a chunk's spatial tiles batched."""

    vae: VideoAutoencoder

    def iter_frames(self, latents: Tensor, states: VideoStates | None = None) -> Iterator[Tensor]:
        """Yield n batches of 17 frames, the last with 5 more."""
        latent_chunks = split_latent_chunks(latents)
        return blend_chunks(map(self.decode_chunk, latent_chunks), len(latent_chunks))

    def make_segment_decoder(self) -> SegmentDecoder:
        blender = TemporalBlender()
        return lambda latents, is_last: blender.add_chunk(self.decode_chunk(latents), is_last)

    def decode_chunk(self, latents: Tensor) -> DecodedChunk:
        """Decode (1, 24, 7, height, width), independently of the other chunks."""
        vae = self.vae
        latents = vae.model.post_quant_conv(denormalize_latents(latents, vae.config).to(vae.dtype))
        batches = split_tiles(vae, latents, PIXELS_PER_LATENT).split(TILE_BATCH_SIZE)
        tiles = torch.cat([vae.model.decoder(batch) for batch in batches])
        clip = stitch_tiles(vae, tiles, *(side * PIXELS_PER_LATENT for side in latents.shape[-2:]))
        return DecodedChunk(clip[:, :, _PADDING_FRAMES : _PADDING_FRAMES + CHUNK_FRAMES], clip[:, :, -TAIL_FRAMES:])


class TemporalBlender:
    """Joins consecutive chunks by cross-fading each one's tail into the next, as diffusers does."""

    def __init__(self) -> None:
        self._tail: Tensor | None = None

    def add_chunk(self, chunk: DecodedChunk, is_last: bool) -> Tensor:
        """Return the RGB frames that are now final: 17, or 22 for the last chunk."""
        head, body = chunk.frames.tensor_split([TAIL_FRAMES], dim=2)
        if self._tail is not None:
            head = cross_fade(self._tail, head)
        self._tail = chunk.tail
        return denormalize_pixels(torch.cat([head, body, chunk.tail] if is_last else [head, body], dim=2))


def cross_fade(tail: Tensor, head: Tensor) -> Tensor:
    """Fade from `tail` to `head`, two decodings (..., 5, height, width) of the same frames."""
    weights = torch.arange(TAIL_FRAMES, device=head.device, dtype=head.dtype).view(-1, 1, 1) / TAIL_FRAMES
    return tail * (1 - weights) + head * weights


def split_latent_chunks(latents: Tensor) -> list[Tensor]:
    """Split (1, 24, 5n + 2, height, width) into n overlapping views of 7 latents."""
    starts = range(0, latents.shape[2] - TAIL_LATENTS, CHUNK_LATENTS)
    return [latents[:, :, start : start + OVERLAP_LATENTS] for start in starts]


def blend_chunks(chunks: Iterable[DecodedChunk], num_chunks: int) -> Iterator[Tensor]:
    blender = TemporalBlender()
    for index, chunk in enumerate(chunks):
        yield blender.add_chunk(chunk, is_last=index == num_chunks - 1)


def decode_audio(audio_vae: AutoencoderKLMiniMaxH3Audio, latents: Tensor) -> Tensor:
    """Decode (2, 32, latents) to (2, samples)."""
    return audio_vae.decode(denormalize_latents(latents, audio_vae.config)).sample[:, 0]
