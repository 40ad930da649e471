"""The latent upscaler: 3D convolutions around a trilinear resize. Its module names are those of the released file."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3_engine.geometry import UPSCALE_FACTOR

_NORM_GROUPS, _EMBEDDING_SIZE, _TEMPORAL_KERNEL = 32, 64, 5


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first_conv, second_conv = (nn.Conv3d(channels, channels, 3, padding=1) for _ in range(2))
        self.in_layers = nn.Sequential(nn.GroupNorm(_NORM_GROUPS, channels), nn.SiLU(), first_conv)
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(_EMBEDDING_SIZE, 2 * channels))
        self.out_norm = nn.GroupNorm(_NORM_GROUPS, channels)
        self.out_layers = nn.Sequential(nn.SiLU(), nn.Identity(), second_conv)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.emb_layers(embedding).view(2, -1, 1, 1, 1)
        return x + self.out_layers(torch.addcmul(shift, self.out_norm(self.in_layers(x)), 1 + scale))


class _TemporalBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(_NORM_GROUPS, channels)
        self.dwconv = nn.Conv3d(channels, channels, (_TEMPORAL_KERNEL, 1, 1), groups=channels)
        self.pwconv = nn.Conv3d(channels, channels, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        # As a 2D convolution over (time, cells), because the 3D depthwise kernels are several times slower.
        weight, padding = self.dwconv.weight.flatten(3), (_TEMPORAL_KERNEL // 2, 0)
        mixed = F.conv2d(F.silu(self.norm(x)).flatten(3), weight, self.dwconv.bias, padding=padding, groups=len(weight))
        return x + self.pwconv(mixed.unflatten(3, x.shape[3:]))


class LatentUpscaler(nn.Module):
    """`config` has `channels`, `num_blocks` (residual blocks on each side of the resize) and `latent_channels`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config, channels = config, config["channels"]
        self.conv_in = nn.Conv3d(config["latent_channels"], channels, 3, padding=1)
        self.embed = nn.Sequential(
            nn.Linear(1, _EMBEDDING_SIZE), nn.SiLU(), nn.Linear(_EMBEDDING_SIZE, _EMBEDDING_SIZE)
        )
        self.in_blocks, self.out_blocks = nn.ModuleList(), nn.ModuleList()
        for blocks in (self.in_blocks, self.out_blocks):
            for index in range(config["num_blocks"]):
                blocks.append(_ResidualBlock(channels))
                if index % 2 == 0:
                    blocks.append(_TemporalBlock(channels))
        self.norm_out = nn.GroupNorm(_NORM_GROUPS, channels)
        self.conv_out = nn.Conv3d(channels, config["latent_channels"], 3, padding=1)

    def forward(self, latents: Tensor) -> Tensor:
        """Double the height and width of (batch, 24, frames, height, width). The norms pool over each whole clip."""
        x = self.conv_in(latents.to(self.conv_in.weight.dtype))
        embedding = self.embed(x.new_full((1,), UPSCALE_FACTOR - 1))
        for block in self.in_blocks:
            x = block(x, embedding)
        x = F.interpolate(x, scale_factor=(1, UPSCALE_FACTOR, UPSCALE_FACTOR), mode="trilinear")
        for block in self.out_blocks:
            x = block(x, embedding)
        return self.conv_out(F.silu(self.norm_out(x))).float()
