"""The video VAE: linear filters that encode each 16x16 cell, and a decoder that reconstructs each cell independently.

Both are trained jointly. A latent holds NUM_FEATURES values for the first of its four frames and as many for the last.
The other channels are zero and unused.
"""

import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor, nn

from h3_engine.geometry import PIXELS_PER_LATENT
from h3_engine.model.video_vae import PIXEL_MEAN, PIXEL_STD
from h3_miniature import scenes
from h3_miniature.optimization import autocast_bfloat16, fit_model
from h3_miniature.tensor_dataset import build_dataset, sample_batch

NUM_FEATURES = 6
ACTIVE_CHANNELS = 2 * NUM_FEATURES
# The filters are stored multiplied by this, which divides their learning rate. Otherwise they become edge detectors.
_FILTER_SCALE = 40
# With its square as epsilon, the encoder's only norm is the identity. CUDA rounds epsilon to float16, so it must fit.
_NORM_GAIN = 200.0
_CELLS_PER_SCENE, _BATCH_SIZE, _MAX_SCENES = 8, 256, 20_000
_FEATURE_RMS = 1.6  # over the training cells, which are mostly foreground; about 1 over complete frames
_MAX_LATENT_NOISE = 0.25  # the transformer's latents are never exact

CONFIG = {
    "block_out_channels": [2 * ACTIVE_CHANNELS] * 6,
    "layers_per_block": 0,
    "norm_num_groups": 1,
    "norm_eps": _NORM_GAIN**2,
    "decoder_num_layers": 3,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 64,
    "decoder_num_register_tokens": 1,
    "decoder_ffn_mult": 2,
    "latents_std": [1.0] * 24,  # replaced after training
}


def extract_features(frames: np.ndarray, filters: Tensor) -> Tensor:
    """Encode uint8 (frames, height, width, 3) as normalized (frames, NUM_FEATURES, height / 16, width / 16)."""
    return F.conv2d(torch.tensor(frames).movedim(3, 1) / 255, filters, stride=PIXELS_PER_LATENT)


def train_vae(num_steps: int, device: torch.device, state_path: Path) -> tuple[AutoencoderKLMiniMaxH3, Tensor]:
    """Return the VAE, and its encoder as one filter bank for `extract_features`, which is 100 times faster."""
    vae = _init_vae().to(device)
    kernels = _init_downsample_kernels().to(device)
    dataset = build_dataset(_sample_cells, range(len(scenes.SUBJECTS) + min(2 * num_steps, _MAX_SCENES)), device)
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1, 1) for values in (PIXEL_MEAN, PIXEL_STD))

    def encode_cells(cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return unnormalized features (scenes, cells, 2, NUM_FEATURES) and the divisors that normalize them."""
        features = torch.einsum("sncthw,fchw->sntf", cells[:, :, :, ::3], _compose_kernels(kernels))
        return features, features.square().mean((0, 1, 2)).sqrt() / _FEATURE_RMS

    def compute_losses() -> dict[str, Tensor]:
        target = sample_batch(dataset, _BATCH_SIZE)["cells"] / 255
        single_frame = slice(len(target) // 8)  # like a chunk's first latent, whose first three frames are discarded
        latents = torch.div(*encode_cells(target)).flatten(2)
        latents[single_frame, :, :NUM_FEATURES] = 0
        noisy = latents + torch.randn_like(latents) * torch.rand_like(latents[..., :1]) * _MAX_LATENT_NOISE
        with autocast_bfloat16(device):  # a scene's cells lie along the time axis
            decoded = vae.decoder(F.pad(noisy, (0, 24 - ACTIVE_CHANNELS)).mT[..., None, None])
        decoded = decoded.float().unflatten(2, (-1, 4)).transpose(1, 2)
        with torch.no_grad():  # overshooting black or white is not an error, since the output is clamped
            rgb = torch.addcmul(mean, decoded, std)
            error = rgb.clamp(0, 1) - target
            error = torch.where(error == 0, error, rgb - target)
            error[single_frame, :, :, :3] = 0
        return {"pixels": 20 * F.mse_loss(decoded, decoded.detach() - error / std) * PIXEL_STD[0] ** 2}

    fit_model(nn.ModuleList([vae, kernels]), compute_losses, num_steps, 8e-3, state_path)
    with torch.no_grad():
        scales = encode_cells(dataset["cells"][:2048] / 255)[1]
        _set_encoder_weights(vae.cpu(), [kernel.cpu() / _FILTER_SCALE for kernel in kernels], scales.cpu())
        return vae, (_compose_kernels(kernels) / scales.view(-1, 1, 1, 1)).cpu()


def _init_vae() -> AutoencoderKLMiniMaxH3:
    vae = AutoencoderKLMiniMaxH3(**CONFIG).requires_grad_(False)
    vae.decoder.requires_grad_(True)
    for block in vae.decoder.transformer_blocks:  # no attention, so cells decode independently at any resolution
        block.scale1.requires_grad_(False)
        block.scale2.data.fill_(1)
        for parameter in block.attn.requires_grad_(False).parameters():
            parameter.zero_()
    vae.decoder.proj_out.weight.data.zero_()
    return vae


def _init_downsample_kernels() -> nn.ParameterList:
    """Initialize the encoder's four 2x2 convolutions to the mean color and the x, y and xy brightness moments."""
    x, y = torch.tensor([[-1.0, 1.0]]), torch.tensor([[-1.0], [1.0]])
    kernel = torch.diag(torch.tensor([1, 1, 1, 1 / 2, 1 / 2, 1 / 4]))[:, :, None, None].repeat(1, 1, 2, 2)
    kernel[3, :3], kernel[4, :3] = x / 2, y / 2
    kernel[5, :3], kernel[5, 3], kernel[5, 4] = x * y / 4, y / 4, x / 4
    return nn.ParameterList(kernel[:, :in_channels] * _FILTER_SCALE / 4 for in_channels in (3, *[NUM_FEATURES] * 3))


def _sample_cells(seed: int) -> dict[str, Tensor]:
    """Return uint8 (cells, 3, 4, 16, 16) from four frames of a random scene, preferring cells with foreground."""
    rng = random.Random(seed)
    frames = torch.tensor(scenes.render_frames(scenes.sample_scene(rng.choice(scenes.SUBJECTS), rng), np.arange(4)))
    cells = frames.unflatten(2, (-1, PIXELS_PER_LATENT)).unflatten(1, (-1, PIXELS_PER_LATENT))
    cells = cells.permute(1, 3, 5, 0, 2, 4).flatten(0, 1)
    sort_keys = torch.tensor([rng.random() for _ in cells]) - cells.flatten(1).any(1).float()
    return {"cells": cells[sort_keys.argsort()[:_CELLS_PER_SCENE]]}


def _compose_kernels(kernels: nn.ParameterList) -> Tensor:
    """Compose the four 2x2 convolutions into one of shape (NUM_FEATURES, 3, 16, 16)."""
    filters, *later_kernels = (kernel / _FILTER_SCALE for kernel in kernels)
    for kernel in later_kernels:
        filters = torch.einsum("oiab,ichw->ocahbw", kernel, filters).flatten(4).flatten(2, 3)
    return filters


def _set_encoder_weights(vae: AutoencoderKLMiniMaxH3, kernels: list[Tensor], scales: Tensor) -> None:
    """Write `kernels` into two channel groups of the encoder: one for a latent's first frame and one for its last."""
    encoder = vae.encoder
    offsets = (0, NUM_FEATURES)
    active = ACTIVE_CHANNELS
    for module in (encoder, vae.quant_conv, vae.post_quant_conv):
        for parameter in module.parameters():
            parameter.zero_()
    for offset in offsets:  # undo the pixel normalization, so that the causal padding before a chunk is black
        encoder.conv_in.weight[offset : offset + 3, :, 2, 1, 1] = torch.diag(torch.tensor(PIXEL_STD))
        encoder.conv_in.bias[offset : offset + 3] = torch.tensor(PIXEL_MEAN)
    for block, kernel in zip(encoder.down_blocks, kernels, strict=False):
        conv, (out_channels, in_channels) = block.downsamplers[0].conv, kernel.shape[:2]
        for offset, frame in zip(offsets, (3 - conv.stride[0], 2), strict=True):  # the earlier and the later frame
            conv.weight[offset : offset + out_channels, offset : offset + in_channels, frame, :2, :2] = kernel
    conv.weight[active:] = -conv.weight[:active]  # silu(x) - silu(-x) = x
    encoder.norm_out.weight.fill_(_NORM_GAIN)
    encoder.conv_out.weight[:active, :, 2, 1, 1] = torch.cat([torch.eye(active), -torch.eye(active)], dim=1)
    vae.quant_conv.weight[:active, :active, 0, 0, 0] = torch.eye(active)
    vae.quant_conv.bias[24:] = -20  # log variance
    vae.post_quant_conv.weight[:active, :active, 0, 0, 0] = torch.diag(1 / scales.repeat(2))
    vae.register_to_config(latents_std=scales.tolist() * 2 + [1.0] * (24 - active))
