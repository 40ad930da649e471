"""A block's differentiable elementwise steps: `h3_train.kernels` where Triton runs, and autograd elsewhere."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from h3_engine.kernels.configs import get_gpu_arch
from h3_engine.kernels.operands import Norm, apply_epilogue, apply_norm
from h3_engine.model.block import Block


@cache
def _import_kernels(device: torch.device) -> Any:
    """Return None if `device` has no Triton kernels. Triton is not installed on every platform."""
    return get_gpu_arch(device) and import_module("h3_train.kernels")


def apply_swiglu(x: Tensor) -> Tensor:
    if kernels := _import_kernels(x.device):
        return kernels.SwiGLU.apply(x)
    return apply_epilogue(x, swiglu=True, residual=None)


def split_heads(block: Block, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Return `block.split_heads` in the dtype of `qkv`."""
    if kernels := _import_kernels(qkv.device):
        return kernels.SplitHeads.apply(qkv, block.qk_norm, cos, sin)
    return tuple(heads.to(qkv.dtype) for heads in block.split_heads(qkv, cos, sin))


def backpropagate_norm(x: Tensor, norm: Norm, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return `apply_norm(x, norm)` and the gradient of `x`, given `gradient` of that output."""
    if kernels := _import_kernels(x.device):
        return kernels.backpropagate_norm(x, norm, gradient)
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        normed = apply_norm(x, norm).to(x.dtype)
    return normed.detach(), torch.autograd.grad(normed, x, gradient)[0]
