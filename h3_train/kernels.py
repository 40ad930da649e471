"""Triton kernels for the elementwise steps of a block's forward and backward. Each reads its operands once.

They equal autograd on `apply_norm`, `apply_epilogue` and `split_heads`, whose float32 intermediates would take a third
of a step.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.operands import Norm, QKNorm

_SWIGLU_BLOCK_SIZE = 2048
_HEADS_PER_PROGRAM = 8


@triton.jit
def _norm_backward_kernel(
    x_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    index_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    x_gradient_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)
    offsets, table_offsets, in_bounds = row * WIDTH + column, tl.load(index_ptr + row) * WIDTH + column, column < WIDTH
    x = tl.load(x_ptr + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    gradient = tl.load(gradient_ptr + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    gain = tl.load(gain_ptr + table_offsets, mask=in_bounds, other=0.0).to(tl.float32)
    shift = tl.load(shift_ptr + table_offsets, mask=in_bounds, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    x *= inverse_rms
    tl.store(normed_ptr + offsets, x * gain + shift, mask=in_bounds)
    gradient *= gain
    tl.store(x_gradient_ptr + offsets, inverse_rms * (gradient - x * (tl.sum(gradient * x) / WIDTH)), mask=in_bounds)


def backpropagate_norm(x: Tensor, norm: Norm, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return `apply_norm(x, norm)` and the gradient of `x`, given `gradient` of that output."""
    (num_rows, width), normed, x_gradient = x.shape, torch.empty_like(x), torch.empty_like(x)
    tables = (norm.gain, norm.shift, norm.modulation_index)
    _norm_backward_kernel[(num_rows,)](
        x, gradient, *tables, normed, x_gradient, width, triton.next_power_of_2(width), norm.eps, num_warps=8
    )
    return normed, x_gradient


@triton.jit
def _swiglu_kernel(
    x_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    value_offsets, in_bounds = row * 2 * WIDTH + column, column < WIDTH
    value = tl.load(x_ptr + value_offsets, mask=in_bounds, other=0.0).to(tl.float32)
    gate = tl.load(x_ptr + value_offsets + WIDTH, mask=in_bounds, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if IS_BACKWARD:
        gradient = tl.load(gradient_ptr + row * WIDTH + column, mask=in_bounds, other=0.0).to(tl.float32) * sigmoid
        tl.store(out_ptr + value_offsets, gradient * gate, mask=in_bounds)
        tl.store(out_ptr + value_offsets + WIDTH, gradient * value * (1 + gate * (1 - sigmoid)), mask=in_bounds)
    else:
        tl.store(out_ptr + row * WIDTH + column, value * gate * sigmoid, mask=in_bounds)


def _launch_swiglu(x: Tensor, gradient: Tensor | None) -> Tensor:
    num_rows, width = len(x), x.shape[1] // 2
    out = x.new_empty(num_rows, width) if gradient is None else torch.empty_like(x)
    _swiglu_kernel[(num_rows, triton.cdiv(width, _SWIGLU_BLOCK_SIZE))](
        x, x if gradient is None else gradient, out, width, _SWIGLU_BLOCK_SIZE, gradient is not None
    )
    return out


class SwiGLU(torch.autograd.Function):
    """Maps (tokens, 2 * width), the value half and then the gate half, to (tokens, width)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _launch_swiglu(x, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _launch_swiglu(ctx.saved_tensors[0], gradient.contiguous())


@triton.jit
def _split_heads_kernel(
    qkv_ptr: tl.tensor,
    qkv_gradient_ptr: tl.tensor,
    q_ptr: tl.tensor,  # Q, K and V are the outputs of the forward, and their gradients are inputs of the backward
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_gain_ptr: tl.tensor,
    k_gain_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    EPS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = channel < HEAD_DIM
    in_bounds = (head < NUM_HEADS) & in_head
    # RoPE pairs each channel of the first half with one of the second. A masked load per half keeps both contiguous.
    is_first, is_second = channel < NUM_PAIRS, (channel >= NUM_PAIRS) & (channel < 2 * NUM_PAIRS)
    angle_offsets = row * NUM_PAIRS + channel
    cos = _load_partner(cos_ptr + angle_offsets, 0, NUM_PAIRS, is_first, is_second)
    cos = tl.where(channel < 2 * NUM_PAIRS, cos, 1.0)
    sin = _load_partner(sin_ptr + angle_offsets, 0, NUM_PAIRS, is_first, is_second) * tl.where(is_first, -1.0, 1.0)
    offsets = (row * NUM_HEADS + head) * HEAD_DIM + channel
    qkv_offsets = (row * 3 * NUM_HEADS + head) * HEAD_DIM + channel
    first_mask, second_mask = is_first & in_bounds, is_second & in_bounds

    for split_index in tl.static_range(2):
        split_ptrs = (q_ptr if split_index == 0 else k_ptr) + offsets
        gain_ptrs = (q_gain_ptr if split_index == 0 else k_gain_ptr) + channel
        x_offsets = qkv_offsets + split_index * NUM_HEADS * HEAD_DIM
        x = tl.load(qkv_ptr + x_offsets, mask=in_bounds, other=0.0).to(tl.float32)
        gain = tl.load(gain_ptrs, mask=in_head, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / HEAD_DIM + EPS)
        if IS_BACKWARD:
            gradient = tl.load(split_ptrs, mask=in_bounds, other=0.0).to(tl.float32)
            partner = _load_partner(split_ptrs, NUM_PAIRS, NUM_PAIRS, first_mask, second_mask)
            gradient = (gradient * cos - partner * sin) * gain
            x *= inverse_rms
            gradient = inverse_rms * (gradient - x * (tl.sum(gradient * x, axis=1)[:, None] / HEAD_DIM))
            tl.store(qkv_gradient_ptr + x_offsets, gradient, mask=in_bounds)
        else:
            partner = _load_partner(qkv_ptr + x_offsets, NUM_PAIRS, NUM_PAIRS, first_mask, second_mask)
            partner_gain = _load_partner(gain_ptrs, NUM_PAIRS, NUM_PAIRS, is_first, is_second)
            tl.store(split_ptrs, inverse_rms * (x * (gain * cos) + partner * (partner_gain * sin)), mask=in_bounds)

    v_offsets = qkv_offsets + 2 * NUM_HEADS * HEAD_DIM
    if IS_BACKWARD:
        tl.store(qkv_gradient_ptr + v_offsets, tl.load(v_ptr + offsets, mask=in_bounds), mask=in_bounds)
    else:
        tl.store(v_ptr + offsets, tl.load(qkv_ptr + v_offsets, mask=in_bounds), mask=in_bounds)


@triton.jit
def _load_partner(
    ptrs: tl.tensor, FORWARD: tl.constexpr, BACKWARD: tl.constexpr, first_mask: tl.tensor, second_mask: tl.tensor
) -> tl.tensor:
    """Load float32 from `ptrs + FORWARD` where `first_mask`, from `ptrs - BACKWARD` where `second_mask`, else 0."""
    first = tl.load(ptrs + FORWARD, mask=first_mask, other=0.0).to(tl.float32)
    return first + tl.load(ptrs - BACKWARD, mask=second_mask, other=0.0).to(tl.float32)


def _launch_split_heads(
    qkv: Tensor, qkv_gradient: Tensor | None, splits: list[Tensor], qk_norm: QKNorm, cos: Tensor, sin: Tensor
) -> None:
    num_rows, num_heads, head_dim = splits[0].shape
    _split_heads_kernel[(num_rows, triton.cdiv(num_heads, _HEADS_PER_PROGRAM))](
        qkv,
        qkv if qkv_gradient is None else qkv_gradient,
        *splits,
        qk_norm.q_gain,
        qk_norm.k_gain,
        cos,
        sin,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_PAIRS=cos.shape[1],
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        EPS=qk_norm.eps,
        IS_BACKWARD=qkv_gradient is not None,
    )


class SplitHeads(torch.autograd.Function):
    """`reference.sdpa.split_heads`, with contiguous outputs in the dtype of `qkv`."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        # Not attributes of `ctx`, which would keep an offloaded block's gains on the device.
        ctx.save_for_backward(qkv, qk_norm.q_gain, qk_norm.k_gain, cos, sin)
        ctx.eps, head_dim = qk_norm.eps, len(qk_norm.q_gain)
        splits = [qkv.new_empty(len(qkv), qkv.shape[1] // (3 * head_dim), head_dim) for _ in range(3)]
        _launch_split_heads(qkv, None, splits, qk_norm, cos, sin)
        return tuple(splits)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        qkv, q_gain, k_gain, cos, sin = ctx.saved_tensors
        qkv_gradient, splits = torch.empty_like(qkv), [gradient.contiguous() for gradient in gradients]
        _launch_split_heads(qkv, qkv_gradient, splits, QKNorm(q_gain, k_gain, ctx.eps), cos, sin)
        return qkv_gradient, None, None, None
