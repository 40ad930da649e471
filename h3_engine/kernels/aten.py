"""The adapter for PyTorch's private operators. No other module of the model calls one.

Attention backends are selected by operator because `torch.export` does not record an `sdpa_kernel` context.
"""

import torch
from torch import Tensor


def run_cudnn_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    needs_logsumexp = q.requires_grad or k.requires_grad or v.requires_grad  # the backward pass reads it
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, needs_logsumexp, 0.0, causal)[0]


def run_flash_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)[0]


@torch.library.custom_op("h3::fp4_matmul", mutates_args=())
def fp4_matmul(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute `x @ weight.T` from uint8 tensors of two fp4 values per byte, with scales in the blocked layout.

    This is a custom operator because AOTInductor's C++ interface in torch 2.11 has no fp4 dtype.
    """
    x, weight = x.view(torch.float4_e2m1fn_x2), weight.view(torch.float4_e2m1fn_x2)
    return torch._scaled_mm(x, weight.T, x_scale, weight_scale, out_dtype=dtype)


@fp4_matmul.register_fake
def _(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)
