"""The kernel backend: which implementation of the int8 linear and of attention a model runs on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from h3_engine.kernels.configs import get_gpu_arch
from h3_engine.kernels.operands import LoraOperand, Norm, QKNorm, Residual
from h3_engine.kernels.reference import attention, kv_cache, linear, window_attention
from h3_engine.kernels.reference.sdpa import apply_norm_and_rope, compute_sdpa, split_heads
from h3_engine.kernels.reference.window_attention import Segments
from h3_engine.settings import Precision


@dataclass(frozen=True)
class KernelBackend:
    """The PyTorch reference backend. A subclass overrides the operators and shapes that it has kernels for.

    `torch.export` traces these methods, and blocks are pickled with their backend, so a backend holds no tensors.
    """

    masks_padding: bool = False  # sequences are padded to a static length; the mask slows unquantized attention
    is_gpu_fallback: bool = False  # a GPU without Triton kernels, where emulated 8-bit attention is slower than SDPA

    def quantizes_attention(self, precision: Precision) -> bool:
        """Return whether transformer attention is 8-bit, and may be sparse, at `precision`."""
        return precision.is_quantized and not self.is_gpu_fallback

    def supports_int8_cache(self, head_dim: int) -> bool:
        return False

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
        """Normalize and quantize the rows of `x`, then apply `linear.int8_gemm`."""
        return linear.int8_gemm(*linear.quantize_rows(x, norm), weight, weight_scale, bias, residual, lora, dtype)

    def apply_weight_only_gemm(self, x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
        return linear.weight_only_gemm(x, weight, weight_scale)

    def attend(
        self, qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor, metadata: Tensor, is_quantized: bool
    ) -> Tensor:
        """Map the QKV projection (tokens, 3 * heads * head_dim) to the attention output (tokens, heads * head_dim).

        `metadata` comes from `make_attention_metadata`. `is_quantized` is that of the block's precision.
        """
        q, k, v = split_heads(qkv, qk_norm, cos, sin)
        if is_quantized and not self.is_gpu_fallback:
            return attention.attend(q, k, v, metadata)
        key_mask = torch.arange(qkv.shape[0], device=qkv.device) < metadata[0] if self.masks_padding else None
        return compute_sdpa(q[None], k[None], v[None], prefer_cudnn=True, key_mask=key_mask)

    def attend_cached(
        self, qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor, cache: tuple[Tensor, ...]
    ) -> Tensor:
        """Like `attend`, over a KV cache: the tensors of `make_cache_address`, then those of `allocate_cache`."""
        return kv_cache.attend_cached(*split_heads(qkv, qk_norm, cos, sin), *cache)

    def attend_tiles(self, qkv: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        """The full decoder's attention, within each tile of `qkv` (tiles, tokens, 3, heads, head_dim)."""
        q, k, v = qkv.unbind(2)
        q, k = (apply_norm_and_rope(x, None, cos, sin, eps) for x in (q, k))
        return compute_sdpa(q, k, v)

    def attend_windows(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, eps: float, windows: Segments, groups: Segments
    ) -> Tensor:
        """The attention of the light decoder and the pixel head. See `window_attention.attend_windows`."""
        return window_attention.attend_windows(qkv, cos, sin, eps, windows, groups)


REFERENCE_BACKEND = KernelBackend()


def select_backend(device: str | torch.device, masks_padding: bool = False) -> KernelBackend:
    """Return the fastest backend for `device`, with its architecture's default launch configuration."""
    if (arch := get_gpu_arch(device)) is None:
        return KernelBackend(masks_padding, is_gpu_fallback=torch.device(device).type == "cuda")
    from h3_engine.kernels.triton.backend import TritonBackend  # Triton is not installed on every platform

    return TritonBackend(masks_padding, config=arch.default_config)
