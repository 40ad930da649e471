"""Per-head RMS norm, RoPE and unquantized attention, shared by the transformer, text encoder and video decoder."""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from h3_engine.kernels import aten
from h3_engine.kernels.operands import QKNorm


def apply_norm_and_rope(x: Tensor, gain: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    """Normalize each head of `x` (..., tokens, heads, head_dim) and rotate it. Returns float32.

    `cos` and `sin` are (tokens, num_pairs). Channel i is paired with channel num_pairs + i; later ones are not rotated.
    """
    x = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
    if gain is not None:
        x = x * gain
    num_pairs = cos.shape[-1]
    first, second, unrotated = x[..., :num_pairs], x[..., num_pairs : 2 * num_pairs], x[..., 2 * num_pairs :]
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=-1)


def split_heads(qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split a QKV projection into Q, K and V, each (tokens, heads, head_dim), with norm and RoPE on Q and K."""
    q_gain, k_gain, eps = qk_norm
    q, k, v = qkv.unflatten(1, (3, -1, q_gain.shape[0])).unbind(1)
    return apply_norm_and_rope(q, q_gain, cos, sin, eps), apply_norm_and_rope(k, k_gain, cos, sin, eps), v


def compute_sdpa(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, prefer_cudnn: bool = False, key_mask: Tensor | None = None
) -> Tensor:
    """Map (batch, tokens, heads, head_dim) inputs to (batch * tokens, heads * head_dim), in the dtype of `v`.

    `key_mask` is bool (tokens,), True for the keys to attend to. cuDNN is the fastest backend on Hopper, but compiles a
    kernel for each new shape, so set `prefer_cudnn` only for long sequences.
    """
    q, k, v = (x.to(v.dtype).transpose(1, 2) for x in (q, k, v))
    if not v.is_cuda or v.dtype == torch.float32 or v.shape[-1] % 64 or key_mask is not None:
        mask = None if key_mask is None else key_mask[None, None, None]
        output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    elif prefer_cudnn:
        output = aten.run_cudnn_attention(q, k, v, causal)
    else:
        output = aten.run_flash_attention(q, k, v, causal)
    return output.transpose(1, 2).flatten(2).flatten(0, 1)


def disable_cudnn_attention() -> AbstractContextManager[object]:
    """Keep diffusers' and transformers' layers off cuDNN: their sequences are short and vary in length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
