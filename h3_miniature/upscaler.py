"""The latent upscaler: trained to map a scene's latents to those of the same scene at twice the size."""

import math
import random
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3
from safetensors.torch import save_file
from torch import Tensor

from h3_engine.geometry import PIXELS_PER_LATENT, UPSCALE_FACTOR, get_frames_per_latent
from h3_engine.model.addons import SMALL_UPSCALER
from h3_engine.model.upscaler import LatentUpscaler
from h3_engine.utils.atomic_files import write_atomically
from h3_engine.vae.normalization import normalize_latents, normalize_pixels
from h3_engine.weights.addons import get_addon_file_name
from h3_miniature import scenes
from h3_miniature.optimization import fit_model
from h3_miniature.tensor_dataset import build_dataset, sample_batch
from h3_miniature.video_vae import ACTIVE_CHANNELS, NUM_FEATURES, extract_features

_NUM_STEPS, _NUM_SCENES, _BATCH_SIZE, _LEARNING_RATE = 3500, 720, 2, 6e-3
_NUM_FRAMES = 56  # long enough that some latents are beyond the reach of both ends' zero padding
_LATENT_NOISE = 0.05  # the transformer's latents are never exact


def train_upscaler(directory: Path, device: torch.device, scale: float = 1.0) -> None:
    """Train on the VAE in the checkpoint `directory`, and write the upscaler there."""
    vae = AutoencoderKLMiniMaxH3.from_pretrained(directory / "vae", torch_dtype=torch.float32)
    seeds = range(math.ceil(_NUM_SCENES * min(scale, 1)))
    dataset = build_dataset(partial(_encode_pair, _read_filters(vae)), seeds, device)
    torch.manual_seed(0)
    model = LatentUpscaler({**vae.config, **SMALL_UPSCALER}).to(device)

    def compute_losses() -> dict[str, Tensor]:
        batch = sample_batch(dataset, _BATCH_SIZE)
        noisy = batch["small"] + _LATENT_NOISE * torch.randn_like(batch["small"])
        noisy[:, ACTIVE_CHANNELS:] = 0
        return {"latents": F.mse_loss(model(noisy), batch["large"])}

    fit_model(model, compute_losses, math.ceil(_NUM_STEPS * scale), _LEARNING_RATE, directory / "training/upscaler.pt")
    with torch.no_grad():
        # The engine normalizes latents a second time around the upscaler. Their mean is 0, so these factors undo that.
        std = torch.tensor(vae.config.latents_std, device=device)
        model.conv_in.weight.mul_(std.view(-1, 1, 1, 1))[:, ACTIVE_CHANNELS:] = 0
        model.conv_out.weight.div_(std.view(-1, 1, 1, 1, 1))
        model.conv_out.bias.div_(std)  # type: ignore[union-attr]
    with write_atomically(directory / get_addon_file_name("upscaler")) as temp_path:
        save_file({name: tensor.to("cpu", torch.float16) for name, tensor in model.state_dict().items()}, temp_path)


def _read_filters(vae: AutoencoderKLMiniMaxH3) -> Tensor:
    """Return the encoder as a filter bank for `extract_features`. It is linear, so that is its Jacobian."""

    def encode_cell(cell: Tensor) -> Tensor:
        latents = vae.quant_conv(vae.encoder(normalize_pixels(cell[None, :, None])))[:, : vae.config.latent_channels]
        return normalize_latents(latents, vae.config)[0, NUM_FEATURES:ACTIVE_CHANNELS, 0, 0, 0]

    side = 2 * PIXELS_PER_LATENT  # the encoder's reflection padding needs two cells
    return torch.autograd.functional.jacobian(encode_cell, torch.zeros(3, side, side))[..., : side // 2, : side // 2]


def _encode_pair(filters: Tensor, seed: int) -> dict[str, Tensor]:
    """Return a scene's latents at both sizes. A latent holds the features of its first and its last frame."""
    scene = scenes.sample_scene(scenes.SUBJECTS[seed % len(scenes.SUBJECTS)], random.Random(seed))
    frame_counts = np.array(get_frames_per_latent(_NUM_FRAMES))
    last_frames = frame_counts.cumsum() - 1
    frames = torch.tensor(scenes.render_frames(scene, np.concatenate([last_frames - 3, last_frames])))
    enlarged = F.interpolate(frames.movedim(3, 1), scale_factor=UPSCALE_FACTOR, mode="bilinear").movedim(1, 3)

    def encode_frames(frames: Tensor) -> Tensor:
        first, last = extract_features(frames.numpy(), filters).transpose(0, 1).chunk(2, dim=1)
        first = first * torch.tensor(frame_counts > 1).view(-1, 1, 1)
        return F.pad(torch.cat([first, last]), (0, 0, 0, 0, 0, 0, 0, 24 - ACTIVE_CHANNELS))

    return {"small": encode_frames(frames), "large": encode_frames(enlarged)}
