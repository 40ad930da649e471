"""diffusers' video VAE with fused decoder blocks. Its activations are float16 at every precision except fp32."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor, nn

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.kernels.linear_methods import LinearMethod, get_linear_method
from h3_engine.kernels.operands import Norm, Residual
from h3_engine.model.linear import FusedLinear, create_meta_parameter
from h3_engine.settings import Precision

PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class DecoderBlock(nn.Module):
    """As in diffusers, the residual stream, the norms and the layer scales are float32."""

    def __init__(
        self, config: Mapping[str, Any], method: LinearMethod, dtype: torch.dtype, backend: KernelBackend
    ) -> None:
        super().__init__()
        self.num_heads, self.head_dim = config["decoder_num_attention_heads"], config["decoder_attention_head_dim"]
        self.eps, self.backend = config["decoder_norm_eps"], backend
        hidden_size = self.num_heads * self.head_dim
        ffn_dim = hidden_size * config["decoder_ffn_mult"]
        self.norm1, self.norm2 = (create_meta_parameter(hidden_size, dtype=torch.float32) for _ in range(2))
        self.scale1, self.scale2 = (create_meta_parameter(hidden_size, dtype=torch.float32) for _ in range(2))
        self.qkv = FusedLinear(hidden_size, 3 * hidden_size, method, dtype, backend, bias=True)
        self.out = FusedLinear(hidden_size, hidden_size, method, dtype, backend, bias=True)
        self.fc1 = FusedLinear(hidden_size, 2 * ffn_dim, method, dtype, backend, bias=True, swiglu=True)
        self.fc2 = FusedLinear(ffn_dim, hidden_size, method, dtype, backend, bias=True)

    def forward(self, tiles: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`tiles` is (tiles, tokens, hidden_size). Each tile attends only to itself."""
        hidden = tiles.flatten(0, 1)
        qkv = self.qkv(hidden, Norm(self.eps, self.norm1[None]))
        qkv = qkv.view(tiles.shape[0], tiles.shape[1], 3, self.num_heads, self.head_dim)
        attended = self.backend.attend_tiles(qkv, cos, sin, self.eps)
        hidden = self.out(attended, residual=Residual(hidden, self.scale1[None]))
        inner = self.fc1(hidden, Norm(self.eps, self.norm2[None]))
        return self.fc2(inner, residual=Residual(hidden, self.scale2[None])).view(tiles.shape)


class _DecoderStackAdapter(nn.Module):
    """Runs all of `blocks` behind the signature of one diffusers decoder block."""

    def __init__(self, blocks: nn.ModuleList) -> None:
        super().__init__()
        self.iter_blocks = blocks.__iter__  # not a submodule, or the weights would be in the state dict twice

    def forward(self, tiles: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
        cos, sin = (x[0, :, 0].chunk(2, dim=1)[0].contiguous() for x in rotary)
        tiles = tiles.float()
        for block in self.iter_blocks():
            tiles = block(tiles, cos, sin)
        return tiles


class _PixelProjection(nn.Linear):
    """Multiplies in float32 on a CPU, where PyTorch's float16 matmul is over ten times slower."""

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.is_cpu:
            return F.linear(tokens.float(), self.weight.float(), self.bias.float()).to(tokens.dtype)
        return super().forward(tokens)


class VideoAutoencoder(nn.Module):
    def __init__(
        self, config: Mapping[str, Any], precision: Precision, backend: KernelBackend = REFERENCE_BACKEND
    ) -> None:
        super().__init__()
        with init_empty_weights():
            self.model = AutoencoderKLMiniMaxH3.from_config({**config, "decoder_num_layers": 0})
        self.config = {**self.model.config, "decoder_num_layers": config["decoder_num_layers"]}
        self.dtype = torch.float32 if precision == Precision.FP32 else torch.float16
        decoder = self.model.decoder
        decoder.proj_out = _PixelProjection(decoder.proj_out.in_features, decoder.proj_out.out_features, device="meta")
        for module in (self.model.encoder, self.model.post_quant_conv, decoder.proj_in, decoder.proj_out):
            module.to(self.dtype)
        method = get_linear_method(Precision.INT8 if precision.is_quantized else precision)
        self.blocks = nn.ModuleList(
            DecoderBlock(self.config, method, self.dtype, backend) for _ in range(config["decoder_num_layers"])
        )
        decoder.transformer_blocks = nn.ModuleList([_DecoderStackAdapter(self.blocks)])
