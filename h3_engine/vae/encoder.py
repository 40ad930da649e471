"""Encodes images, videos and audio to normalized latents."""

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3Audio
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from h3_engine.geometry import CHUNK_FRAMES
from h3_engine.model.video_vae import VideoAutoencoder
from h3_engine.vae.diffusers_adapter import split_tiles, stitch_tiles
from h3_engine.vae.normalization import normalize_latents, normalize_pixels

_POSTERIOR_SEED = 42  # as released: conditions do not vary with the request's seed
_MAX_BATCH_FRAMES = 36  # tiles x frames. At twice that, a clip at 1344x768 takes three times as long on an H100.


def encode_video(vae: VideoAutoencoder, frames: np.ndarray, device: torch.device) -> Tensor:
    """Encode uint8 (1, 17n or 17n + 5, height, width, 3) to float32 (1, 24, latents, height / 16, width / 16).

    The encoder is causal within each chunk of 17 frames, so the last 5 frames need none of the padding that diffusers
    encodes and then drops.
    """
    moments = []
    for start in range(0, len(frames), CHUNK_FRAMES):
        pixels = torch.tensor(frames[start : start + CHUNK_FRAMES], device=device).permute(3, 0, 1, 2)[None]
        pixels = normalize_pixels(pixels / 255)
        tiles = split_tiles(vae, pixels.to(vae.dtype), pixels_per_element=1)
        batches = tiles.split(max(1, _MAX_BATCH_FRAMES // tiles.shape[2]))
        encoded = torch.cat([vae.model.encoder(batch) for batch in batches]).float()
        quant_conv = vae.model.quant_conv
        encoded = F.linear(encoded.movedim(1, -1), quant_conv.weight.flatten(1), quant_conv.bias).movedim(-1, 1)
        moments.append(stitch_tiles(vae, encoded, *frames.shape[1:3]))
    posterior = DiagonalGaussianDistribution(torch.cat(moments, dim=2))
    latents = posterior.sample(torch.Generator().manual_seed(_POSTERIOR_SEED)).half().float()
    return normalize_latents(latents, vae.config)


def encode_audio(audio_vae: AutoencoderKLMiniMaxH3Audio, waveform: np.ndarray, device: torch.device) -> Tensor:
    """Encode float32 (2, samples) to (2, 32, latents)."""
    latents = audio_vae.encode(torch.tensor(waveform, device=device)[:, None]).latent_dist.mode()
    return normalize_latents(latents, audio_vae.config)
