"""The operands that are fused into a matmul or into attention, and the PyTorch reference of each fused step."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LORA_RANK_ALIGNMENT = 64  # packed LoRA weights are zero-padded to a multiple of this rank
EMPTY_LORA_RANK = 16  # the padded rank of the placeholder that a block takes without a LoRA: its signature is fixed


class Norm(NamedTuple):
    """RMS norm of the input, followed by a gain and a shift that each token looks up in a modulation table."""

    eps: float
    gain: Tensor  # (modulations, in_features)
    shift: Tensor | None = None  # (modulations, in_features)
    modulation_index: Tensor | None = None  # int32 (tokens,); None if there is one modulation


class QKNorm(NamedTuple):
    """Per-head RMS norm of queries and keys."""

    q_gain: Tensor  # (head_dim,)
    k_gain: Tensor
    eps: float


class Residual(NamedTuple):
    """A gated residual connection: the output is `hidden + gate * matmul`, in the dtype of `hidden`."""

    hidden: Tensor  # (tokens, out_features)
    gate: Tensor | None = None  # (modulations, out_features)
    modulation_index: Tensor | None = None


class LoraColumns(NamedTuple):
    """One linear's columns in its block's packed LoRA weights. Kernels read them in place, without a copy."""

    a_offset: int
    b_offset: int
    num_splits: int  # a fused linear has one A matrix for each of its equal output splits, such as Q, K and V


class LoraGains(NamedTuple):
    """Per-token gains of each rank. `LoraOperand.b` holds two columns of them for each split."""

    offset: int  # the first split's first column
    gain_index: Tensor  # int32 (tokens,): 0 or 1, which selects the column


class LoraOperand(NamedTuple):
    """The low-rank term that is added to a matmul."""

    a: Tensor  # (padded rank, columns); for an int8 linear it is rotated int8, with its scales folded into `b`
    b: Tensor  # (padded rank, columns)
    rank: Tensor  # int32 (1,): the number of leading nonzero rows. At 0 the kernels skip the term.
    columns: LoraColumns
    gains: LoraGains | None = None


def _lookup_modulation(table: Tensor, modulation_index: Tensor | None) -> Tensor:
    return table if modulation_index is None else table.index_select(0, modulation_index)


def apply_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    x = F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps) * _lookup_modulation(norm.gain, norm.modulation_index)
    return x if norm.shift is None else x + _lookup_modulation(norm.shift, norm.modulation_index)


def compute_lora_term(x: Tensor, lora: LoraOperand, out_features: int) -> Tensor:
    x, (a_offset, b_offset, num_splits) = x.to(lora.b.dtype), lora.columns
    a_splits = lora.a.narrow(1, a_offset, num_splits * x.shape[1]).to(x.dtype).chunk(num_splits, dim=1)
    b_splits = lora.b.narrow(1, b_offset, out_features).chunk(num_splits, dim=1)
    terms = []
    for split_index, (a, b) in enumerate(zip(a_splits, b_splits, strict=True)):
        lora_down = F.linear(x, a)
        if lora.gains is not None:
            gain_table = lora.b.detach().narrow(1, lora.gains.offset + 2 * split_index, 2).T
            lora_down = lora_down * gain_table.index_select(0, lora.gains.gain_index)
        dtype = torch.float32 if b.is_cpu else b.dtype  # on most CPUs, this bfloat16 matmul is a scalar loop
        terms.append((lora_down.to(dtype) @ b.to(dtype)).to(b.dtype))
    return torch.cat(terms, dim=1)


def apply_epilogue(output: Tensor, swiglu: bool, residual: Residual | None) -> Tensor:
    """Apply the activation and the residual connection that follow a matmul."""
    if swiglu:
        value, gate = output.chunk(2, dim=-1)
        output = value * F.silu(gate)
    if residual is None:
        return output
    if residual.gate is not None:
        output = output * _lookup_modulation(residual.gate, residual.modulation_index)
    return (residual.hidden + output).to(residual.hidden.dtype)
