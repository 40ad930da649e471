"""Converts RGB to the mp4's pixel format, on the device that holds the frames."""

import torch
from torch import Tensor

_RED, _GREEN, _BLUE = 0.2126, 0.7152, 0.0722  # BT.709 luma coefficients


def rgb_to_yuv420(rgb: Tensor) -> Tensor:
    """Convert float (3, frames, H, W) in [0, 1] to uint8 (frames, H * 3 / 2, W): planar I420, BT.709, limited range.

    Chroma is sited as H.264 assumes it: on the even columns, and halfway between two rows.
    """
    _, num_frames, height, width = rgb.shape
    rgb = rgb.float().clamp(0, 1)  # half precision cannot hold 8 bits through the sums
    yuv = torch.empty(num_frames, height * width * 3 // 2, dtype=torch.uint8, device=rgb.device)
    y, u, v = yuv.split([height * width, height * width // 4, height * width // 4], dim=1)
    y.copy_(_compute_luma(rgb).mul_(219).add_(16.5).flatten(1))  # the cast rounds down

    # The transform is linear, so subsample first and do the rest on a quarter of the pixels.
    row_sums = rgb[:, :, 0::2] + rgb[:, :, 1::2]
    even, odd = row_sums[..., 0::2], row_sums[..., 1::2]
    subsampled = torch.add(odd, even, alpha=2)  # taps 1, 2, 1 across and 1, 1 down: eight times the mean
    subsampled[..., 1:] += odd[..., :-1]
    subsampled[..., 0] += even[..., 0]
    luma = _compute_luma(subsampled)
    u.copy_((subsampled[2] - luma).mul_(112 / 8 / (1 - _BLUE)).add_(128.5).flatten(1))
    v.copy_((subsampled[0] - luma).mul_(112 / 8 / (1 - _RED)).add_(128.5).flatten(1))
    return yuv.view(num_frames, height * 3 // 2, width)


def _compute_luma(rgb: Tensor) -> Tensor:
    return (rgb[0] * _RED).add_(rgb[1], alpha=_GREEN).add_(rgb[2], alpha=_BLUE)
