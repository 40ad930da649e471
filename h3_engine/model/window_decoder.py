"""Sol-H3-VAE's decoder and pi-H3's pixel head: the same shifted-window layers, on latents or on hidden states."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3_engine.geometry import CHUNK_LATENTS, PATCH, PIXELS_PER_LATENT
from h3_engine.kernels.backend import KernelBackend
from h3_engine.kernels.linear_methods import get_activation_dtype, get_linear_method
from h3_engine.kernels.operands import Norm, Residual
from h3_engine.kernels.reference.window_attention import NUM_GLOBAL_TOKENS, Segments
from h3_engine.model import window_layout
from h3_engine.model.adaln_table import interpolate_table
from h3_engine.model.linear import create_meta_parameter
from h3_engine.model.video_vae import DecoderBlock
from h3_engine.model.window_layout import LatentShape, WindowLayout
from h3_engine.settings import Precision

_FRAMES_PER_LATENT = 4  # except for the first latent of a group, which has one
_FRAME_FEATURES = 3 * PIXELS_PER_LATENT**2
_TIME_TABLE_SHAPE = 1025, 8  # the published AdaLN table


class VideoStates(NamedTuple):
    """The pixel head's input: the last step's hidden states of the generated video tokens, after the last block."""

    hidden: Tensor  # (tokens, hidden_size)
    timestep: Tensor  # (1,)


class WindowBlock(DecoderBlock):
    """The released decoder's block, with attention in windows. The arguments after `hidden` are a WindowLayout."""

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        window_indices: Tensor,
        window_counts: Tensor,
        group_indices: Tensor,
        group_counts: Tensor,
    ) -> Tensor:
        segments = Segments(window_indices, window_counts), Segments(group_indices, group_counts)
        qkv = self.qkv(hidden, Norm(self.eps, self.norm1[None])).unflatten(1, (3, self.num_heads, self.head_dim))
        attended = self.backend.attend_windows(qkv, cos, sin, self.eps, *segments)
        hidden = self.out(attended, residual=Residual(hidden, self.scale1[None]))
        del qkv, attended  # a quarter of the peak memory
        inner = self.fc1(hidden, Norm(self.eps, self.norm2[None]))
        return self.fc2(inner, residual=Residual(hidden, self.scale2[None]))


class WindowDecoder(nn.Module):
    """The layers and the output projection. `config` has the video VAE's keys, with its own `decoder_num_layers`.

    The blocks' activations are bfloat16, as in both references. The residual stream is float32.
    """

    def __init__(self, config: Mapping[str, Any], precision: Precision, backend: KernelBackend) -> None:
        super().__init__()
        self.config, self.head_dim = config, config["decoder_attention_head_dim"]
        self.hidden_size = config["decoder_num_attention_heads"] * self.head_dim
        self.dtype = get_activation_dtype(precision)
        self.pixel_dtype = torch.float32 if precision == Precision.FP32 else torch.float16  # bfloat16 has 8 bits
        method = get_linear_method(Precision.INT8 if precision.is_quantized else precision)
        self.register_tokens = create_meta_parameter(1, NUM_GLOBAL_TOKENS - 1, self.hidden_size, dtype=torch.float32)
        self.blocks = nn.ModuleList(
            WindowBlock(config, method, self.dtype, backend) for _ in range(config["decoder_num_layers"])
        )
        self.norm_out = nn.LayerNorm(self.hidden_size, config["decoder_norm_eps"], device="meta")
        self.proj_out = self._create_projection(_FRAMES_PER_LATENT)

    def _create_projection(self, num_frames: int) -> nn.Linear:
        return nn.Linear(self.hidden_size, num_frames * _FRAME_FEATURES, device="meta", dtype=self.pixel_dtype)

    def _project_first_frame(self, cells: Tensor) -> Tensor:
        """Return the one frame of a group's first latent, as (..., 3 * 16 * 16)."""
        return self.proj_out(cells).unflatten(-1, (3, _FRAMES_PER_LATENT, -1))[..., -1, :].flatten(-2)

    def _decode_cells(self, group_cells: Iterable[Tensor], shape: LatentShape) -> Iterator[Tensor]:
        """Map each group's embedded cells to its ImageNet-normalized frames (1, 3, frames, height, width)."""
        group_tokens = window_layout.count_group_tokens(shape)
        hidden = self.register_tokens.new_empty(window_layout.count_tokens(shape), self.hidden_size)
        global_tokens = F.pad(self.register_tokens[0], (0, 0, 0, 1))
        for start, cells in zip(range(0, len(hidden), group_tokens), group_cells, strict=True):
            hidden[start : start + NUM_GLOBAL_TOKENS] = global_tokens
            hidden[start + NUM_GLOBAL_TOKENS : start + group_tokens] = cells.flatten(0, -2)

        @cache
        def get_layout(slab_shape: LatentShape, is_shifted: bool) -> WindowLayout:
            return window_layout.make_window_layout(slab_shape, is_shifted, self.head_dim, global_tokens.device)

        for index, block in enumerate(self.blocks):
            is_shifted, outputs = index % 2 == 1, []
            for slab in window_layout.split_into_slabs(shape, is_shifted):
                inputs = hidden[slab.inputs.start * group_tokens : slab.inputs.stop * group_tokens]
                output = block(inputs, *get_layout(window_layout.get_slab_shape(shape, slab), is_shifted))
                start = (slab.outputs.start - slab.inputs.start) * group_tokens
                outputs.append(output[start : start + len(slab.outputs) * group_tokens])
            del hidden, inputs
            hidden = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        del outputs, output
        for group in hidden.split(group_tokens):
            yield self._project_group(group[NUM_GLOBAL_TOKENS:].unflatten(0, (-1, *shape[1:])))

    def _project_group(self, cells: Tensor) -> Tensor:
        cells = self.norm_out(cells).to(self.pixel_dtype)
        patches = [self._project_first_frame(cells[:1]), self.proj_out(cells[1:])]
        return torch.cat([_unpatchify_pixels(each) for each in patches], dim=1)[None]


class LightDecoder(WindowDecoder):
    def __init__(self, config: Mapping[str, Any], precision: Precision, backend: KernelBackend) -> None:
        super().__init__(config, precision, backend)
        num_channels = config["latent_channels"]
        self.post_quant_conv = nn.Conv3d(num_channels, num_channels, 1, device="meta")
        self.x_embedder = nn.Linear(num_channels, self.hidden_size, device="meta")

    def decode(self, latents: Tensor) -> Iterator[Tensor]:
        """Decode denormalized `latents` (1, 24, frames, height, width), a group of frames at a time."""
        conv = self.post_quant_conv
        cells = F.linear(latents[0].movedim(0, -1), conv.weight.flatten(1), conv.bias)
        num_frames, height, width, _ = cells.shape
        return self._decode_cells(map(self.x_embedder, cells.split(CHUNK_LATENTS)), (num_frames, height, width))


class PixelHead(WindowDecoder):
    """`config` also has `transformer_hidden_size`."""

    def __init__(self, config: Mapping[str, Any], precision: Precision, backend: KernelBackend) -> None:
        super().__init__(config, precision, backend)
        input_size = config["transformer_hidden_size"]
        self.time_table = create_meta_parameter(*_TIME_TABLE_SHAPE, dtype=torch.float32)
        self.modulation = nn.Linear(_TIME_TABLE_SHAPE[1], 2 * input_size, device="meta")
        self.feature_expand = nn.Linear(input_size, PATCH**2 * self.hidden_size, device="meta", dtype=self.dtype)
        self.first_frame_proj_out = self._create_projection(1)

    def _project_first_frame(self, cells: Tensor) -> Tensor:
        return self.first_frame_proj_out(cells)

    def decode(self, states: VideoStates, shape: LatentShape) -> Iterator[Tensor]:
        """Decode a clip whose latents have `shape`, a group of frames at a time."""
        scale, shift = self.modulation(F.silu(interpolate_table(self.time_table, states.timestep))).chunk(2, dim=1)

        def embed_group(tokens: Tensor) -> Tensor:
            normed = F.layer_norm(tokens.float(), tokens.shape[-1:], eps=self.norm_out.eps)
            expanded = self.feature_expand(torch.addcmul(shift, normed, 1 + scale).to(self.dtype))
            return expanded.unflatten(-1, (PATCH, PATCH, -1)).transpose(2, 3)

        tokens = states.hidden.unflatten(0, (shape[0], shape[1] // PATCH, shape[2] // PATCH))
        return self._decode_cells(map(embed_group, tokens.split(CHUNK_LATENTS)), shape)


def _unpatchify_pixels(patches: Tensor) -> Tensor:
    """Convert (latents, height, width, 3 * n * 16 * 16) to (3, latents * n, height * 16, width * 16)."""
    sizes = 3, patches.shape[-1] // _FRAME_FEATURES, PIXELS_PER_LATENT, PIXELS_PER_LATENT
    return patches.unflatten(-1, sizes).permute(3, 0, 4, 1, 5, 2, 6).flatten(5).flatten(3, 4).flatten(1, 2)
