"""Runs the add-on decoders and the upscaler on the sampler's normalized latents.

Each decoder is a `VideoDecoder` that yields n batches of 17 frames, and then one of 5.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from h3_engine.geometry import CHUNK_LATENTS
from h3_engine.model.tiny_decoder import Memory, TinyDecoder
from h3_engine.model.upscaler import LatentUpscaler
from h3_engine.model.video_vae import VideoAutoencoder
from h3_engine.model.window_decoder import LightDecoder, PixelHead, VideoStates
from h3_engine.vae.decoder import FullDecoder, SegmentDecoder, VideoDecoder
from h3_engine.vae.normalization import denormalize_latents, denormalize_pixels, normalize_latents


@dataclass(frozen=True)
class LightVideoDecoder:
    module: LightDecoder

    def iter_frames(self, latents: Tensor, states: VideoStates | None = None) -> Iterator[Tensor]:
        return map(denormalize_pixels, self.module.decode(denormalize_latents(latents, self.module.config)))


@dataclass(frozen=True)
class PixelHeadDecoder:
    module: PixelHead

    def iter_frames(self, latents: Tensor, states: VideoStates | None = None) -> Iterator[Tensor]:
        assert states is not None
        _, _, num_latents, height, width = latents.shape
        return map(denormalize_pixels, self.module.decode(states, (num_latents, height, width)))


@dataclass(frozen=True)
class TinyVideoDecoder:
    module: TinyDecoder

    def iter_frames(self, latents: Tensor, states: VideoStates | None = None) -> Iterator[Tensor]:
        memory: Memory = {}
        return (self.module.decode_chunk(chunk, memory) for chunk in latents.split(CHUNK_LATENTS, dim=2))

    def make_segment_decoder(self) -> SegmentDecoder:
        memory: Memory = {}

        def decode_segment(latents: Tensor, is_last: bool) -> Tensor:
            frames = self.module.decode_chunk(latents[:, :, :CHUNK_LATENTS], memory)
            if not is_last:  # the other 2 latents start the next segment
                return frames
            return torch.cat([frames, self.module.decode_chunk(latents[:, :, CHUNK_LATENTS:], memory)], 1)

        return decode_segment


_DECODER_TYPES: dict[type, Callable[..., VideoDecoder]] = {
    VideoAutoencoder: FullDecoder,
    LightDecoder: LightVideoDecoder,
    PixelHead: PixelHeadDecoder,
    TinyDecoder: TinyVideoDecoder,
}


def make_video_decoder(component: nn.Module) -> VideoDecoder:
    """Wrap the video VAE or an add-on decoder."""
    return _DECODER_TYPES[type(component)](component)


def upscale_latents(upscaler: LatentUpscaler, latents: Tensor) -> Tensor:
    """Double each side. The upscaler was trained on latents that are normalized a second time."""
    return denormalize_latents(upscaler(normalize_latents(latents, upscaler.config)), upscaler.config)
