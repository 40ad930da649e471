"""The Hadamard rotation and the int8 quantization that every 8-bit operand goes through."""

import math
from functools import cache

import torch
from torch import Tensor

GROUP_SIZE = 256
WIDE_GROUP_SIZE = 4 * GROUP_SIZE
MIN_AMAX = 1e-30  # the floor on an absolute maximum, so that an all-zero operand has a nonzero scale


def make_hadamard(size: int, device: torch.device) -> Tensor:
    """Return a symmetric orthogonal matrix whose entries have equal magnitude. `size` is a power of two.

    It is a Kronecker power of the 4x4 matrix with -1 on its diagonal. Sylvester's matrix has a row of ones, which
    would concentrate an offset common to all channels in a single outlier.
    """
    row = torch.arange(size, device=device)[:, None]
    column = row.T
    sign_flips = torch.zeros(size, size, dtype=torch.long, device=device)
    stride = 1
    while stride * 4 <= size:
        sign_flips = sign_flips + ((row // stride) % 4 == (column // stride) % 4)
        stride *= 4
    if stride < size:  # an odd power of two takes one more Sylvester step
        sign_flips = sign_flips + (row // stride) * (column // stride)
    return (1 - 2 * (sign_flips % 2)) * size**-0.5


_get_cached_hadamard = cache(make_hadamard)


def get_group_size(num_channels: int) -> int:
    """Return the number of channels that are rotated together: 1,024 if that divides `num_channels`, else up to 256.

    An outlier sets the scale of its entire row. H3's largest are among the 14,336 inputs of the down-projection, where
    groups of 256 spread them too little.
    """
    return math.gcd(num_channels, GROUP_SIZE) if num_channels % WIDE_GROUP_SIZE else WIDE_GROUP_SIZE


def rotate_channels(x: Tensor) -> Tensor:
    """Rotate each group of channels to spread outliers over the group. Returns float32, and is its own inverse."""
    group_size = get_group_size(x.shape[-1])
    matrix_size = min(group_size, GROUP_SIZE)  # a wide group takes a second, 4x4 step
    # A cached matrix would become a constant of the exported graph, and a compiled package must have none.
    get_hadamard = make_hadamard if torch.compiler.is_compiling() else _get_cached_hadamard
    groups = x.float().unflatten(-1, (-1, matrix_size)) @ get_hadamard(matrix_size, x.device)
    if group_size == matrix_size:
        return groups.flatten(-2)
    groups = groups.unflatten(-2, (-1, 4))
    return (0.5 * groups.sum(-2, keepdim=True) - groups).flatten(-3)


def quantize_int8(x: Tensor, dims: int | tuple[int, ...] = -1) -> tuple[Tensor, Tensor]:
    """Return symmetric int8 values, and float32 scales that are shared along `dims`."""
    scale = x.abs().amax(dims, keepdim=True).clamp_min(MIN_AMAX) / 127
    return (x / scale).round().to(torch.int8), scale
