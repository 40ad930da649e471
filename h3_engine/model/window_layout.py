"""The token order, attention windows and rotary angles of Sol-H3-VAE's layers.

Latent frames form groups of five. Each group is stored as its global tokens, then its cells in (t, y, x) order, so any
run of groups is a contiguous slice with the layout of a shorter clip.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3_engine.geometry import CHUNK_LATENTS
from h3_engine.kernels.reference.window_attention import NUM_GLOBAL_TOKENS, Segments

LatentShape = tuple[int, int, int]  # (frames, height, width)

MAX_SLAB_TOKENS = 163_840  # 124 frames of 1344x768 take one call of a block
_WINDOW_SHAPE, _SHIFTED_OFFSETS = (CHUNK_LATENTS, 16, 16), (2, 8, 8)
_ROPE_THETA = 100.0


class WindowLayout(NamedTuple):
    """The arguments of a block after its hidden states."""

    cos: Tensor  # (tokens, rotary pairs); global tokens have the angle 0
    sin: Tensor
    window_indices: Tensor  # the fields of the windows' Segments
    window_counts: Tensor
    group_indices: Tensor  # the fields of the groups' Segments
    group_counts: Tensor


class Slab(NamedTuple):
    """The groups that one call of a block computes, and those that it reads for them."""

    outputs: range
    inputs: range


def count_groups(shape: LatentShape) -> int:
    return math.ceil(shape[0] / CHUNK_LATENTS)


def count_group_tokens(shape: LatentShape) -> int:
    """Count the tokens of a complete group."""
    return NUM_GLOBAL_TOKENS + CHUNK_LATENTS * shape[1] * shape[2]


def count_tokens(shape: LatentShape) -> int:
    return math.prod(shape) + NUM_GLOBAL_TOKENS * count_groups(shape)


def split_into_slabs(shape: LatentShape, is_shifted: bool) -> list[Slab]:
    """Split a layer into calls of bounded size. Shifted windows reach one group beyond a slab on each side."""
    num_groups, size = count_groups(shape), max(1, MAX_SLAB_TOKENS // count_group_tokens(shape))
    return [
        Slab(
            range(start, min(num_groups, start + size)),
            range(max(0, start - is_shifted), min(num_groups, start + size + is_shifted)),
        )
        for start in range(0, num_groups, size)
    ]


def get_slab_shape(shape: LatentShape, slab: Slab) -> LatentShape:
    """Return the shape of the slab's inputs."""
    num_frames = min(shape[0], slab.inputs.stop * CHUNK_LATENTS) - slab.inputs.start * CHUNK_LATENTS
    return num_frames, shape[1], shape[2]


def make_window_layout(shape: LatentShape, is_shifted: bool, head_dim: int, device: torch.device) -> WindowLayout:
    """Build the layout on `device`, without synchronizing with it."""
    offsets = _SHIFTED_OFFSETS if is_shifted else (0, 0, 0)
    frame_groups = torch.arange(shape[0], device=device) // CHUNK_LATENTS
    cell_indices = torch.arange(math.prod(shape), device=device).view(shape)
    cell_indices += (frame_groups[:, None, None] + 1) * NUM_GLOBAL_TOKENS
    cell_angles = _compute_angles(shape, offsets, head_dim, device)
    angles = cell_angles.new_zeros(count_tokens(shape), cell_angles.shape[1])
    angles.index_copy_(0, cell_indices.flatten(), cell_angles)
    windows = _make_window_segments(cell_indices, shape, offsets)
    return WindowLayout(angles.cos(), angles.sin(), *windows, *_make_group_segments(shape, device))


def _compute_angles(shape: LatentShape, offsets: LatentShape, head_dim: int, device: torch.device) -> Tensor:
    """Return (cells, 3/8 of head_dim), from each cell's position within its window, scaled to (-1, 1)."""
    num_frequencies = head_dim // 8
    frequencies = 2 * math.pi * _ROPE_THETA ** (-torch.arange(num_frequencies, device=device) / num_frequencies)
    positions = [
        2 * ((torch.arange(length, device=device) + offset) % size + 0.5) / size - 1
        for length, offset, size in zip(shape, offsets, _WINDOW_SHAPE, strict=True)
    ]
    return (torch.cartesian_prod(*positions)[:, :, None] * frequencies).flatten(1)


def _make_window_segments(cell_indices: Tensor, shape: LatentShape, offsets: LatentShape) -> Segments:
    """A window's keys are its cells, then the global tokens of the one or two groups that it overlaps."""
    padding, split_shape, device = list[int](), list[int](), cell_indices.device
    for length, offset, size in zip(shape, offsets, _WINDOW_SHAPE, strict=True):
        padding[:0] = offset, -(length + offset) % size
        split_shape += math.ceil((length + offset) / size), size
    cells = F.pad(cell_indices, padding, value=-1).view(split_shape).permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    first_frames = torch.arange(len(cells), device=device) * CHUNK_LATENTS - offsets[0]
    frame_bounds = torch.stack([first_frames, first_frames + CHUNK_LATENTS - 1], 1).clamp(0, shape[0] - 1)
    group_starts = frame_bounds // CHUNK_LATENTS * count_group_tokens(shape)
    global_indices = group_starts[:, :, None] + torch.arange(NUM_GLOBAL_TOKENS, device=device)
    global_indices[:, 1].masked_fill_(group_starts[:, :1] == group_starts[:, 1:], -1)
    keys = torch.cat([cells, global_indices.flatten(1)[:, None].expand(-1, cells.shape[1], -1)], 2).flatten(0, 1)

    counts = torch.stack([(cells >= 0).sum(2).flatten(), (keys >= 0).sum(1)], 1)
    max_keys = math.prod(map(min, shape, _WINDOW_SHAPE)) + 2 * NUM_GLOBAL_TOKENS
    valid_first = (keys < 0).int().argsort(dim=1, stable=True)[:, :max_keys]
    return Segments(keys.gather(1, valid_first).clamp_min(0).int(), counts.int())


def _make_group_segments(shape: LatentShape, device: torch.device) -> Segments:
    """A group's global tokens attend to all of its tokens."""
    num_tokens, group_tokens = count_tokens(shape), count_group_tokens(shape)
    indices = torch.arange(count_groups(shape) * group_tokens, dtype=torch.int32, device=device).view(-1, group_tokens)
    key_counts = (num_tokens - indices[:, 0]).clamp_max(group_tokens)
    counts = torch.stack([torch.full_like(key_counts, NUM_GLOBAL_TOKENS), key_counts], 1)
    return Segments(indices.clamp_max(num_tokens - 1), counts)
