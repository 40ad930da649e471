"""A frozen int8 linear with a trainable LoRA.

The forward is inference's fused int8 kernel. The backward treats rounding as the identity, and multiplies by the
dequantized weight, so it needs no second copy of the weights and does not quantize gradients.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from h3_engine.kernels.linear_methods import Int8LinearMethod, LinearLayer
from h3_engine.kernels.operands import EMPTY_LORA_RANK, LoraColumns, LoraOperand, Norm, Residual
from h3_engine.kernels.reference.hadamard import get_group_size, rotate_channels
from h3_engine.kernels.reference.linear import quantize_rows
from h3_train.fused_ops import apply_swiglu, backpropagate_norm


class DifferentiableInt8Method(Int8LinearMethod):
    """LoRA factors are packed unquantized, and are quantized at each call. Their per-token gains must all be 1."""

    def get_lora_a_dtype(self, activation_dtype: torch.dtype) -> torch.dtype:
        return activation_dtype

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a, b

    def apply(
        self, layer: LinearLayer, x: Tensor, norm: Norm | None, residual: Residual | None, lora: LoraOperand | None
    ) -> Tensor:
        if lora is None or len(lora.b) == EMPTY_LORA_RANK:  # the base model, which is only ever a teacher
            assert not x.requires_grad
            return super().apply(layer, x, norm, residual, None)
        a_offset, b_offset, num_splits = lora.columns
        a = lora.a.narrow(1, a_offset, num_splits * layer.in_features).unflatten(1, (num_splits, -1))
        b = lora.b.narrow(1, b_offset, layer.out_features).unflatten(1, (num_splits, -1))
        if not torch.is_grad_enabled():
            return super().apply(layer, x, norm, residual, _quantize_lora(a, b, lora.rank))
        output = _Int8Linear.apply(x, a, b, lora.rank, layer, norm, *(residual or (None, None, None)))
        return apply_swiglu(output) if layer.swiglu else output


def _quantize_lora(a: Tensor, b: Tensor, rank: Tensor) -> LoraOperand:
    """`a` is (padded rank, splits, in_features), and `b` is (padded rank, splits, out_features / splits)."""
    values, scale = quantize_rows(a.flatten(0, 1))
    scaled_b = (b * scale.view(len(a), -1, 1)).to(b.dtype)
    return LoraOperand(values.view(len(a), -1), scaled_b.flatten(1), rank, LoraColumns(0, 0, a.shape[1]))


@cache
def _get_rotation(in_features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the matrix that `rotate_channels` applies to each group of `in_features` channels."""
    return rotate_channels(torch.eye(get_group_size(in_features), device=device)).to(dtype)


def dequantize_weight(layer: LinearLayer) -> Tensor:
    """Return `unpack_weight` in the activation dtype, on the tensor cores and without float32 intermediates."""
    rotation = _get_rotation(layer.in_features, layer.dtype, layer.weight.device)
    rotated = layer.weight.flatten(0, 1) * layer.scale.to(layer.dtype)[:, None]
    return (rotated.view(-1, len(rotation)) @ rotation).view_as(rotated)


class _Int8Linear(torch.autograd.Function):
    """The norm, the matmul, the LoRA term and the residual. SwiGLU is separate, since its backward needs its input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        rank: Tensor,
        layer: LinearLayer,
        norm: Norm | None,
        hidden: Tensor | None,
        gate: Tensor | None,
        modulation_index: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, a, b, gate, modulation_index)
        ctx.layer, ctx.norm = layer, norm
        residual = None if hidden is None else Residual(hidden, gate, modulation_index)
        weight, lora = layer.weight.flatten(0, 1)[None], _quantize_lora(a, b, rank)
        return layer.backend.apply_int8_linear(x, norm, weight, layer.scale, layer.bias, residual, lora, layer.dtype)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        # This starts the block's recomputation, which is what puts an offloaded `ctx.layer` on the device.
        x, a, b, gate, modulation_index = ctx.saved_tensors
        gradient = output_gradient if gate is None else output_gradient * gate.index_select(0, modulation_index)
        rank, num_splits, _ = a.shape
        stacked_a, split_gradients = a.transpose(0, 1).flatten(0, 1), gradient.chunk(num_splits, dim=1)
        down_gradient = torch.cat([split @ b[:, index].T for index, split in enumerate(split_gradients)], dim=1)
        x_gradient = (gradient @ dequantize_weight(ctx.layer)).addmm_(down_gradient, stacked_a)
        if ctx.norm is not None:
            x, x_gradient = backpropagate_norm(x, ctx.norm, x_gradient)
        downs = (x @ stacked_a.T).chunk(num_splits, dim=1)
        a_gradient = (down_gradient.T @ x).view(num_splits, rank, -1).transpose(0, 1)
        b_gradient = torch.stack([down.T @ split for down, split in zip(downs, split_gradients, strict=True)], dim=1)
        hidden_gradient = output_gradient if ctx.needs_input_grad[6] else None
        return x_gradient, a_gradient, b_gradient, None, None, None, hidden_gradient, None, None
