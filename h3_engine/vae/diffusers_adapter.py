"""Spatial tiling by diffusers' video VAE. This is the only module that calls its private methods."""

from typing import NamedTuple

import torch
from torch import Tensor

from h3_engine.model.video_vae import VideoAutoencoder


class _AxisTiling(NamedTuple):
    """The tiles along one axis, in pixels."""

    starts: list[int]
    sizes: list[int]
    overlaps: list[int]


def split_tiles(vae: VideoAutoencoder, clip: Tensor, pixels_per_element: int) -> Tensor:
    """Split (1, channels, frames, height, width) of pixels or latents into a row-major batch of 256 px tiles."""
    rows, columns = (
        [
            slice(start // pixels_per_element, (start + size) // pixels_per_element)
            for start, size in zip(axis.starts, axis.sizes, strict=True)
        ]
        for axis in _get_tiling(vae, clip.shape[-2] * pixels_per_element, clip.shape[-1] * pixels_per_element)
    )
    return torch.cat([clip[..., row, column] for row in rows for column in columns])


def stitch_tiles(vae: VideoAutoencoder, tiles: Tensor, height: int, width: int) -> Tensor:
    """Blend a batch of pixel or latent tiles into one clip that covers `height` x `width` pixels."""
    vertical, horizontal = _get_tiling(vae, height, width)
    pixels_per_element = vertical.sizes[0] // tiles.shape[-2]
    grid = [list(row.split(1)) for row in tiles.split(len(horizontal.starts))]
    overlaps = ([overlap // pixels_per_element for overlap in axis.overlaps] for axis in (vertical, horizontal))
    return vae.model._stitch_tiles(grid, *overlaps)


def _get_tiling(vae: VideoAutoencoder, height: int, width: int) -> tuple[_AxisTiling, _AxisTiling]:
    model = vae.model
    return (
        _AxisTiling(*model._split_tiles(height, model.tile_sample_min_height, model.tile_sample_min_overlap_height)),
        _AxisTiling(*model._split_tiles(width, model.tile_sample_min_width, model.tile_sample_min_overlap_width)),
    )
