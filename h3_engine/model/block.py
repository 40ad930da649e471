"""The transformer block: the unit that is compiled once and then runs with the weights of all fifty."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.kernels.linear_methods import get_activation_dtype, get_linear_method
from h3_engine.kernels.operands import (
    EMPTY_LORA_RANK,
    LORA_RANK_ALIGNMENT,
    LoraColumns,
    LoraGains,
    LoraOperand,
    Norm,
    QKNorm,
    Residual,
)
from h3_engine.kernels.reference.sdpa import split_heads
from h3_engine.model.adaln_fold import NUM_MODALITIES
from h3_engine.model.linear import FusedLinear, create_meta_parameter
from h3_engine.settings import Precision

MAX_LORA_RANK = 1024  # the sum over all LoRAs on one linear
LORA_GAIN_COLUMNS = 64  # two for each of diffusers' linears, padded to keep the rows of `LoraWeights.b` aligned
_AUDIO_MODALITY = 2

# Each fused linear, and the linears of diffusers' block that it concatenates.
DIFFUSERS_LINEARS = {
    "qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "out": ("attn.to_out.0",),
    "fc1": ("ff.net.0.proj",),
    "fc2": ("ff.net.2",),
}

# A replacement for `Block.attend`, with the same arguments: (block, qkv, cos, sin, attention_metadata).
AttentionFn = Callable[["Block", Tensor, Tensor, Tensor, Tensor], Tensor]


class LoraWeights(NamedTuple):
    """The LoRA matrices of one block, concatenated by column in the order of `DIFFUSERS_LINEARS`."""

    a: Tensor  # (padded rank, sum of the linears' in_features)
    b: Tensor  # (padded rank, sum of their out_features + LORA_GAIN_COLUMNS)
    rank: Tensor  # int32 (1,)


def pad_lora_rank(rank: int) -> int:
    """Return the number of rows in the `LoraWeights` that hold `rank`."""
    return rank + -rank % LORA_RANK_ALIGNMENT if rank else EMPTY_LORA_RANK


class Block(nn.Module):
    def __init__(
        self, config: Mapping[str, Any], precision: Precision, backend: KernelBackend = REFERENCE_BACKEND
    ) -> None:
        super().__init__()
        hidden_size, ffn_dim = config["hidden_size"], config["ffn_dim"]
        self.num_heads, self.head_dim = config["num_attention_heads"], config["attention_head_dim"]
        self.eps, self.qk_eps = config["norm_eps"], config["qk_norm_eps"]
        self.precision, self.is_quantized, self.backend = precision, precision.is_quantized, backend
        self.dtype = dtype = get_activation_dtype(precision)

        inner_dim, method = self.num_heads * self.head_dim, get_linear_method(precision)
        self.norm1, self.norm2 = (create_meta_parameter(hidden_size, dtype=dtype) for _ in range(2))
        self.norm_q, self.norm_k = (create_meta_parameter(self.head_dim, dtype=dtype) for _ in range(2))
        self.qkv = FusedLinear(hidden_size, 3 * inner_dim, method, dtype, backend)
        self.out = FusedLinear(inner_dim, hidden_size, method, dtype, backend)
        self.fc1 = FusedLinear(hidden_size, 2 * ffn_dim, method, dtype, backend, swiglu=True)
        self.fc2 = FusedLinear(ffn_dim, hidden_size, method, dtype, backend)

        self.lora_a_dtype = method.get_lora_a_dtype(dtype)
        self.lora_a_sizes = [3 * hidden_size, inner_dim, hidden_size, ffn_dim]
        self.lora_b_sizes = [3 * inner_dim, hidden_size, 2 * ffn_dim, hidden_size, LORA_GAIN_COLUMNS]
        self.lora_columns = [
            LoraColumns(sum(self.lora_a_sizes[:index]), sum(self.lora_b_sizes[:index]), len(names))
            for index, names in enumerate(DIFFUSERS_LINEARS.values())
        ]

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.int8 if self.is_quantized and self.backend.supports_int8_cache(self.head_dim) else self.dtype

    @property
    def qk_norm(self) -> QKNorm:
        return QKNorm(self.norm_q, self.norm_k, self.qk_eps)

    def forward(
        self,
        hidden: Tensor,  # (tokens, hidden_size)
        modulation: Tensor,  # (6, modulations, hidden_size): shift, scale and gate for attention, then for the MLP
        modulation_index: Tensor,  # int32 (tokens,)
        cos: Tensor,  # (tokens, rotary pairs)
        sin: Tensor,
        lora_a: Tensor,  # the three fields of `LoraWeights`
        lora_b: Tensor,
        lora_rank: Tensor,
        kv_cache: tuple[Tensor, ...] = (),  # see `KernelBackend.attend_cached`
        attention_metadata: Tensor | None = None,  # required without `kv_cache`; see `make_attention_metadata`
        attention_fn: AttentionFn | None = None,  # a compiled package takes only tensors, so this runs uncompiled
    ) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.unbind()
        qkv_lora, out_lora, fc1_lora, fc2_lora = self.make_lora_operands(lora_a, lora_b, lora_rank, modulation_index)

        qkv = self.qkv(hidden, Norm(self.eps, self.norm1 * (1 + scale1), shift1, modulation_index), lora=qkv_lora)
        if attention_metadata is None:
            attended = self.backend.attend_cached(qkv, self.qk_norm, cos, sin, kv_cache)
        elif attention_fn is None:
            attended = self.attend(qkv, cos, sin, attention_metadata)
        else:
            attended = attention_fn(self, qkv, cos, sin, attention_metadata)
        del qkv  # the activations of a long sequence take gigabytes each
        hidden = self.out(attended, residual=Residual(hidden, gate1, modulation_index), lora=out_lora)
        del attended
        inner = self.fc1(hidden, Norm(self.eps, self.norm2 * (1 + scale2), shift2, modulation_index), lora=fc1_lora)
        return self.fc2(inner, residual=Residual(hidden, gate2, modulation_index), lora=fc2_lora)

    def make_lora_operands(self, a: Tensor, b: Tensor, rank: Tensor, modulation_index: Tensor) -> list[LoraOperand]:
        is_audio = (modulation_index % NUM_MODALITIES == _AUDIO_MODALITY).int()
        operands, gain_offset = [], sum(self.lora_b_sizes) - LORA_GAIN_COLUMNS
        for columns in self.lora_columns:
            gain_end = gain_offset + 2 * columns.num_splits
            linear_rank = rank * b[:, gain_offset:gain_end].any()  # 0 makes the kernels skip a linear without factors
            operands.append(LoraOperand(a, b, linear_rank, columns, LoraGains(gain_offset, is_audio)))
            gain_offset = gain_end
        return operands

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, attention_metadata: Tensor) -> Tensor:
        """Map `qkv` (tokens, 3 * heads * head_dim), for any subset of the heads, to (tokens, heads * head_dim)."""
        return self.backend.attend(qkv, self.qk_norm, cos, sin, attention_metadata, self.is_quantized)

    def split_heads(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return Q, K and V, each (tokens, heads, head_dim), with this block's norm and RoPE applied to Q and K."""
        return split_heads(qkv, self.qk_norm, cos, sin)

    def pack_lora(
        self,
        pairs: Mapping[str, tuple[Tensor, Tensor]],
        device: torch.device,
        gains: Mapping[str, Tensor] | None = None,
    ) -> LoraWeights:
        """Pack A (rank, in_features) and B (out_features, rank) matrices, keyed by diffusers' name of each linear.

        Empty `pairs` give the placeholder that a block takes without a LoRA. `gains` are (rank, 2): each rank's gain
        on video and text tokens, and on audio tokens. The default is 1, and 0 for a linear that `pairs` omits.
        """
        rank = max((a.shape[0] for a, _ in pairs.values()), default=0)
        padded_a, padded_b = [], []
        for fused_name, names in DIFFUSERS_LINEARS.items():
            layer: FusedLinear = getattr(self, fused_name)
            for name in names:
                if name in pairs:
                    a, b = layer.method.pack_lora(*(matrix.to(device) for matrix in pairs[name]))
                else:
                    a = torch.zeros(0, layer.in_features, device=device)
                    b = torch.zeros(layer.out_features // len(names), 0, device=device)
                padding = (0, 0, 0, pad_lora_rank(rank) - a.shape[0])
                padded_a.append(F.pad(a.to(self.lora_a_dtype), padding))
                padded_b.append(F.pad(b.T.to(self.dtype), padding))
        padded_gains = torch.ones(pad_lora_rank(rank), LORA_GAIN_COLUMNS, dtype=self.dtype, device=device)
        for index, name in enumerate(name for names in DIFFUSERS_LINEARS.values() for name in names):
            if name not in pairs:
                padded_gains[:, 2 * index : 2 * index + 2] = 0
            elif gains and name in gains:
                padded_gains[: len(gains[name]), 2 * index : 2 * index + 2] = gains[name]
        padded_b.append(padded_gains)
        rank_tensor = torch.full((1,), rank, dtype=torch.int32, device=device)
        return LoraWeights(torch.cat(padded_a, dim=1), torch.cat(padded_b, dim=1), rank_tensor)
