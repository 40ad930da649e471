"""The audio VAE. One latent channel encodes the envelope of any tone, and the decoder synthesizes the scenes' tone."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3Audio
from torch import Tensor

from h3_engine.geometry import SAMPLE_RATE, SAMPLES_PER_LATENT
from h3_miniature import scenes
from h3_miniature.optimization import fit_model
from h3_miniature.tensor_dataset import sample_batch

ACTIVE_CHANNELS = 1  # of 32; the others are zero
_BATCH_SIZE, _NUM_SAMPLES = 16, 12 * SAMPLES_PER_LATENT
_ENVELOPE_RMS = 0.15  # approximate
_LATENT_NOISE = 0.05  # standard deviation, relative to _ENVELOPE_RMS

CONFIG = {
    "encoder_dim": 2,
    "latent_dim": 32,
    "num_attention_heads": 1,
    "decoder_dim": 2,
    "decoder_rates": [SAMPLES_PER_LATENT],
    "decoder_kernel_sizes": [2 * SAMPLES_PER_LATENT],
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[1]],
    "latents_mean": [0.0] * 32,
    "latents_std": [_ENVELOPE_RMS] * ACTIVE_CHANNELS + [1.0] * (32 - ACTIVE_CHANNELS),
}


def train_vae(num_steps: int, device: torch.device, state_path: Path) -> AutoencoderKLMiniMaxH3Audio:
    vae = _init_vae().to(device)
    seconds = np.arange(_NUM_SAMPLES) / SAMPLE_RATE
    envelopes = [
        scenes.get_envelope(scenes.Scene(scenes.SUBJECTS[0], 0, phase), seconds) for phase in range(scenes.NUM_PHASES)
    ]
    dataset = {"envelope": torch.tensor(np.stack(envelopes)).float().to(device)}
    angles = torch.tensor(2 * math.pi * scenes.TONE_HZ * seconds).float().to(device)

    def compute_losses() -> dict[str, Tensor]:
        gain, pitch, phase = torch.rand(3, _BATCH_SIZE, 1, device=device)
        envelope = sample_batch(dataset, _BATCH_SIZE)["envelope"] * (0.5 + gain)
        waveform = envelope * torch.sin(angles * 2 ** (pitch - 0.5) + 2 * math.pi * phase)
        latents = vae.encode(waveform[:, None]).latent_dist.mode()[:, :ACTIVE_CHANNELS]
        noisy = latents + _LATENT_NOISE * _ENVELOPE_RMS * torch.randn_like(latents)
        # TONE_HZ gives an integer number of cycles per latent, so every latent decodes to the same carrier.
        decoded = vae.decode(F.pad(noisy, (0, 0, 0, 32 - ACTIVE_CHANNELS))).sample[:, 0]
        return {
            "waveform": F.mse_loss(decoded, envelope * angles.sin()) / _ENVELOPE_RMS**2,
            "envelope": F.mse_loss(latents, F.avg_pool1d(envelope[:, None], SAMPLES_PER_LATENT)) / _ENVELOPE_RMS**2,
        }

    fit_model(vae, compute_losses, num_steps, 4e-3, state_path)
    with torch.no_grad():  # silence must encode to exactly zero, or it decodes to a hum
        vae.mean_proj.bias -= vae.encode(angles.new_zeros(1, 1, SAMPLES_PER_LATENT)).latent_dist.mode().flatten()
    return vae


@torch.no_grad()
def _init_vae() -> AutoencoderKLMiniMaxH3Audio:
    vae = AutoencoderKLMiniMaxH3Audio(**CONFIG)
    # Without attention a latent depends only on nearby samples, and without biases zero padding equals silence.
    convolutions = (vae.encoder.block[:-1], vae.dec_in_proj, vae.decoder)
    biases = [bias for module in convolutions for name, bias in module.named_parameters() if name.endswith("bias")]
    for parameter in (*vae.pre_block.attn.parameters(), *vae.logs_proj.parameters(), *biases):
        parameter.requires_grad_(False).zero_()
    for parameter in (vae.mean_proj.weight, vae.mean_proj.bias, vae.dec_in_proj.weight[:, ACTIVE_CHANNELS:]):
        parameter.zero_()
    vae.logs_proj.bias.fill_(-10)
    return vae
