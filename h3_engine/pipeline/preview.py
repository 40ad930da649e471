"""Low-resolution previews of a clip during denoising: by the tiny decoder, or else by a linear map to RGB."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from h3_engine.geometry import OVERLAP_LATENTS, PIXELS_PER_LATENT
from h3_engine.model.tiny_decoder import TinyDecoder
from h3_engine.model.window_layout import LatentShape
from h3_engine.sampling.sequence_layout import unpatchify_video
from h3_engine.vae.addon_decoders import make_video_decoder
from h3_engine.vae.decoder import VideoDecoder

PreviewRenderer = Callable[[Tensor, LatentShape], np.ndarray]  # takes a clip's video tokens

PREVIEW_FRAMES = 8
DECODED_PREVIEW_FRAMES, DECODED_PREVIEW_SIDE = 32, 256  # at most
MAX_DECODED_LATENT_SIDE = 32  # larger latents are resized first, which costs detail but bounds the time
_PATCHES_PER_SIDE, _LATENTS_PER_PATCH = 14, 2  # 448 px, which the decoder takes as one batch of a few tiles


def fit_latent_rgb_factors(decoder: VideoDecoder, num_channels: int, device: torch.device) -> np.ndarray:
    """Fit (channels + 1, 3), bias last, by least squares from static patches of random latents to their colors.

    The request needs the decoder's kernels anyway. A separate generator leaves the request's noise unchanged.
    """
    shape = num_channels, _PATCHES_PER_SIDE, _PATCHES_PER_SIDE
    patches = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    image = patches.repeat_interleave(_LATENTS_PER_PATCH, 1).repeat_interleave(_LATENTS_PER_PATCH, 2).to(device)
    (frames,) = decoder.iter_frames(image[None, :, None].expand(-1, -1, OVERLAP_LATENTS, -1, -1))
    colors = F.avg_pool2d(frames.mean(dim=1).nan_to_num(), _LATENTS_PER_PATCH * PIXELS_PER_LATENT).cpu()
    inputs = np.column_stack([patches.flatten(1).T.numpy(), np.ones(_PATCHES_PER_SIDE**2)])
    return np.linalg.lstsq(inputs, colors.flatten(1).T.numpy())[0].astype(np.float32)


def render_preview(tokens: Tensor, latent_shape: LatentShape, factors: Tensor) -> np.ndarray:
    """Convert a clip's video tokens to evenly spaced frames, uint8 RGB (frames, height / 16, width / 16, 3)."""
    num_latents, height, width = latent_shape
    indices = _get_evenly_spaced_indices(num_latents, PREVIEW_FRAMES)
    selected = tokens.unflatten(0, (num_latents, -1))[indices].flatten(0, 1)
    rgb = unpatchify_video(selected, len(indices), height, width)[0].movedim(0, -1) @ factors[:-1] + factors[-1]
    return _to_uint8_array(rgb)


def render_decoded_preview(tokens: Tensor, latent_shape: LatentShape, decoder: TinyDecoder) -> np.ndarray:
    """Like `render_preview`, with the tiny decoder."""
    latents = F.interpolate(unpatchify_video(tokens, *latent_shape), get_preview_shape(latent_shape), mode="trilinear")
    rgb = torch.cat(list(make_video_decoder(decoder).iter_frames(latents)), dim=1)
    _, num_frames, height, width = rgb.shape
    rgb = rgb[:, _get_evenly_spaced_indices(num_frames, DECODED_PREVIEW_FRAMES)]
    return _to_uint8_array(F.adaptive_avg_pool2d(rgb, _limit_size(height, width, DECODED_PREVIEW_SIDE)).movedim(0, -1))


def get_preview_shape(latent_shape: LatentShape) -> LatentShape:
    """Return the shape of the latents that `render_decoded_preview` decodes."""
    num_latents, height, width = latent_shape
    return num_latents, *_limit_size(height, width, MAX_DECODED_LATENT_SIDE)


def _limit_size(height: int, width: int, max_side: int) -> tuple[int, int]:
    scale = min(1, max_side / max(height, width))
    return round(height * scale), round(width * scale)


def _get_evenly_spaced_indices(length: int, max_count: int) -> list[int]:
    count = min(max_count, length)
    return [index * (length - 1) // (count - 1) for index in range(count)]


def _to_uint8_array(rgb: Tensor) -> np.ndarray:
    return (rgb.clamp(0, 1) * 255 + 0.5).byte().contiguous().cpu().numpy()
