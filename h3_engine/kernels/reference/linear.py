"""The reference implementation of the Hadamard-rotated int8 linear."""

import math

import torch
from torch import Tensor

from h3_engine.kernels.operands import LoraOperand, Norm, Residual, apply_epilogue, apply_norm, compute_lora_term
from h3_engine.kernels.reference.hadamard import quantize_int8, rotate_channels


def quantize_rows(x: Tensor, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """Normalize, rotate and quantize activations or a weight to int8 (rows, in_features) and float32 scales (rows,)."""
    values, scale = quantize_int8(rotate_channels(apply_norm(x, norm)))
    return values, scale.flatten()


def weight_only_gemm(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """Multiply rotated floating-point `x` by the int8 `weight` of `int8_gemm`. The result has the dtype of `x`."""
    compute_dtype = x.dtype if x.is_cuda else torch.float32
    return ((x.to(compute_dtype) @ weight.flatten(0, 1).to(compute_dtype).T) * weight_scale).to(x.dtype)


def int8_gemm(
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    residual: Residual | None,
    lora: LoraOperand | None,
    dtype: torch.dtype,
) -> Tensor:
    """Multiply the output of `quantize_rows` by `weight`, add the LoRA term and the bias, and apply the epilogue.

    `weight` is int8 (1, out_features, in_features), or (2, out_features / 2, in_features) for SwiGLU's value and gate.
    """
    # int8 values are exact in bfloat16, which a GPU multiplies much faster than float32.
    compute_dtype = torch.bfloat16 if x.is_cuda and dtype != torch.float32 else torch.float32
    output = (x.to(compute_dtype) @ weight.flatten(0, 1).to(compute_dtype).T) * weight_scale
    if lora is not None and x.is_cpu and not torch.compiler.is_compiling():  # where reading the rank costs nothing
        num_rows = math.ceil(int(lora.rank) / 16) * 16  # a multiple of 16 keeps the order of summation
        lora = lora._replace(a=lora.a[:num_rows], b=lora.b[:num_rows]) if num_rows else None
    if lora is not None:
        output = output + compute_lora_term(x, lora, output.shape[1])
    output = output * x_scale[:, None]
    if bias is not None:
        output = output + bias
    output = apply_epilogue(output, weight.shape[0] == 2, residual)
    return output.to(dtype) if residual is None else output
