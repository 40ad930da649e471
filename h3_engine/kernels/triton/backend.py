"""The Triton backend. Shapes that have no kernel run on the reference implementation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from h3_engine.kernels.backend import KernelBackend
from h3_engine.kernels.configs import KernelConfig
from h3_engine.kernels.operands import LoraOperand, Norm, QKNorm, Residual
from h3_engine.kernels.reference.attention import KERNEL_HEAD_DIM
from h3_engine.kernels.reference.hadamard import GROUP_SIZE
from h3_engine.kernels.reference.window_attention import Segments
from h3_engine.kernels.triton import attention, cached_attention, linear, weight_only, window_attention


@dataclass(frozen=True, kw_only=True)
class TritonBackend(KernelBackend):
    config: KernelConfig

    def supports_int8_cache(self, head_dim: int) -> bool:
        return head_dim == KERNEL_HEAD_DIM

    def apply_int8_linear(
        self,
        x: Tensor,
        norm: Norm | None,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        residual: Residual | None,
        lora: LoraOperand | None,
        dtype: torch.dtype,
    ) -> Tensor:
        operands = (weight, weight_scale, bias, residual, lora, dtype)
        if weight.shape[2] % GROUP_SIZE or weight_scale.shape[0] % GROUP_SIZE:
            return super().apply_int8_linear(x, norm, *operands)
        values, scale = linear.quantize_rows(x, norm)
        return linear.int8_gemm(values, scale, *operands, self.config.gemm)

    def apply_weight_only_gemm(self, x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
        if weight.shape[2] % weight_only.FEATURE_BLOCK_SIZE or weight_scale.shape[0] % weight_only.FEATURE_BLOCK_SIZE:
            return super().apply_weight_only_gemm(x, weight, weight_scale)
        return weight_only.weight_only_gemm(x, weight, weight_scale)

    def attend(
        self, qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor, metadata: Tensor, is_quantized: bool
    ) -> Tensor:
        if not is_quantized or qk_norm.q_gain.shape[0] != KERNEL_HEAD_DIM:
            return super().attend(qkv, qk_norm, cos, sin, metadata, is_quantized)
        return attention.attend(qkv, qk_norm, cos, sin, metadata, self.config.attention)

    def attend_cached(
        self, qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor, cache: tuple[Tensor, ...]
    ) -> Tensor:
        _, _, keys, *_ = cache
        if keys.dtype != torch.int8:
            return super().attend_cached(qkv, qk_norm, cos, sin, cache)
        return cached_attention.attend_cached(qkv, qk_norm, cos, sin, cache, self.config.attention)

    def attend_tiles(self, qkv: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        if not window_attention.has_kernel(qkv, cos):
            return super().attend_tiles(qkv, cos, sin, eps)
        return window_attention.attend_tiles(qkv, cos, sin, eps)

    def attend_windows(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, eps: float, windows: Segments, groups: Segments
    ) -> Tensor:
        if not window_attention.has_kernel(qkv, cos):
            return super().attend_windows(qkv, cos, sin, eps, windows, groups)
        return window_attention.attend_windows(qkv, cos, sin, eps, windows, groups)
