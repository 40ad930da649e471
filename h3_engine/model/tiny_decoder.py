"""taeh3's decoder: a small causal 2D convolutional network. Its layer indices are those of the released file."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3_engine.geometry import CHUNK_LATENTS
from h3_engine.settings import Precision

Memory = dict[int, Tensor]  # by layer index: the last frame that a memory block received

_STAGES = ((256, 1, 128), (128, 2, 64), (64, 2, 64))  # (channels, temporal upsampling factor, output channels)
_BLOCKS_PER_STAGE = 3
_PADDING_FRAMES = 3  # 5 latents decode to 20 frames, of which the first 3 are padding
_LATENT_LIMIT = 3


def _create_conv(in_channels: int, out_channels: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=bias, device="meta")


class _MemoryBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second, third = (_create_conv(factor * channels, channels) for factor in (2, 1, 1))
        self.conv = nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True), third)

    def forward(self, frames: Tensor, previous_frame: Tensor) -> Tensor:
        previous_frames = torch.cat([previous_frame, frames[:-1]]).contiguous(memory_format=torch.channels_last)
        return self.conv(torch.cat([frames, previous_frames], dim=1)).add_(frames).relu_()


class _Upsampler(nn.Module):
    """Doubles each side and multiplies the frames by `time_factor`."""

    def __init__(self, channels: int, time_factor: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels * time_factor, 1, bias=False, device="meta")

    def forward(self, frames: Tensor) -> Tensor:
        # The reference resizes first. A 1x1 convolution commutes with that, and here sees a quarter of the pixels.
        grown = self.conv(frames).unflatten(1, (-1, frames.shape[1]))
        return F.interpolate(grown.movedim(2, -1).flatten(0, 1).movedim(-1, 1), scale_factor=2)  # stays channels-last


class TinyDecoder(nn.Module):
    def __init__(self, latent_channels: int, precision: Precision) -> None:
        super().__init__()
        self.dtype = torch.float32 if precision == Precision.FP32 else torch.float16
        layers = [nn.Identity(), _create_conv(latent_channels, _STAGES[0][0]), nn.ReLU(inplace=True)]
        for channels, time_factor, out_channels in _STAGES:
            layers += [_MemoryBlock(channels) for _ in range(_BLOCKS_PER_STAGE)]
            layers += [nn.Identity(), _Upsampler(channels, time_factor), _create_conv(channels, out_channels, False)]
        layers += [nn.ReLU(inplace=True), _create_conv(_STAGES[-1][2], 12), nn.PixelShuffle(2)]
        self.decoder = nn.Sequential(*layers).to(self.dtype)

    def decode_chunk(self, latents: Tensor, memory: Memory) -> Tensor:
        """Decode a clip's next normalized latents (1, 24, up to 5, height, width) to float32 RGB (3, frames, ...).

        `memory` is empty at the start of the clip, and is updated in place.
        """
        assert latents.shape[2] <= CHUNK_LATENTS
        frames = (_LATENT_LIMIT * torch.tanh(latents[0] / _LATENT_LIMIT)).transpose(0, 1)
        frames = frames.to(self.dtype).contiguous(memory_format=torch.channels_last)
        for index, layer in enumerate(self.decoder):
            if isinstance(layer, _MemoryBlock):
                previous_frame = memory[index] if index in memory else torch.zeros_like(frames[:1])
                memory[index] = frames[-1:].clone()
                frames = layer(frames, previous_frame)
            else:
                frames = layer(frames)
        return frames[_PADDING_FRAMES:].transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
