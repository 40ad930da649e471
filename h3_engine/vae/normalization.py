"""Per-channel normalization of latents and pixels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from h3_engine.model.video_vae import PIXEL_MEAN, PIXEL_STD


def to_channel_tensor(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `values` as float32, on the device of `like` and shaped to broadcast along its dimension 1."""
    return torch.tensor(values).to(like.device, non_blocking=True).view(-1, *[1] * (like.ndim - 2))


def normalize_latents(latents: Tensor, vae_config: Mapping[str, Any]) -> Tensor:
    mean, std = (to_channel_tensor(vae_config[key], latents) for key in ("latents_mean", "latents_std"))
    return (latents - mean) / std


def denormalize_latents(latents: Tensor, vae_config: Mapping[str, Any]) -> Tensor:
    mean, std = (to_channel_tensor(vae_config[key], latents) for key in ("latents_mean", "latents_std"))
    return latents * std + mean


def normalize_pixels(rgb: Tensor) -> Tensor:
    """Convert (1, 3, frames, height, width) in 0 to 1 to the VAE's ImageNet-normalized values."""
    return (rgb - to_channel_tensor(PIXEL_MEAN, rgb)) / to_channel_tensor(PIXEL_STD, rgb)


def denormalize_pixels(frames: Tensor) -> Tensor:
    """Convert ImageNet-normalized (1, 3, frames, height, width) to float32 RGB (3, frames, ...), not clamped."""
    return torch.addcmul(to_channel_tensor(PIXEL_MEAN, frames), frames, to_channel_tensor(PIXEL_STD, frames))[0]
