"""`Block.forward` in less memory: the linears run on chunks of tokens, and attention on groups of heads."""

import math
from typing import Any

import torch
from torch import Tensor

from h3_engine.kernels.operands import Norm, Residual
from h3_engine.model.block import Block

CHUNK_TOKENS = 4096  # enough to occupy every SM
NUM_HEAD_GROUPS = 7  # of the released 56 heads


def run_chunked_block(
    block: Block,
    hidden: Tensor,
    modulation: Tensor,
    modulation_index: Tensor,
    cos: Tensor,
    sin: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    lora_rank: Tensor,
    kv_cache: tuple[Tensor, ...],
    attention_metadata: Tensor,
    chunk_tokens: int = CHUNK_TOKENS,
) -> Tensor:
    """Return what `block` does for a clip. Only the QKV projection and the output exist for all tokens at once."""
    assert not kv_cache
    shift1, scale1, gate1, shift2, scale2, gate2 = modulation.unbind()
    gain1, gain2 = block.norm1 * (1 + scale1), block.norm2 * (1 + scale2)
    chunks = [slice(start, start + chunk_tokens) for start in range(0, len(hidden), chunk_tokens)]
    group_heads = math.ceil(block.num_heads / NUM_HEAD_GROUPS)

    def get_operands(chunk: slice) -> tuple[Any, ...]:
        index = modulation_index[chunk]
        return index, *block.make_lora_operands(lora_a, lora_b, lora_rank, index)

    def project_qkv() -> list[Tensor]:
        groups = [
            hidden.new_empty(len(hidden), 3, len(heads), block.head_dim)
            for heads in torch.arange(block.num_heads).split(group_heads)
        ]
        for chunk in chunks:
            index, qkv_lora, *_ = get_operands(chunk)
            qkv = block.qkv(hidden[chunk], Norm(block.eps, gain1, shift1, index), lora=qkv_lora)
            parts = qkv.unflatten(1, (3, block.num_heads, block.head_dim)).split(group_heads, dim=2)
            for group, part in zip(groups, parts, strict=True):
                group[chunk] = part
        return groups

    pending, attended = project_qkv(), []
    while pending:  # each group is freed once it has been attended
        attended.append(block.attend(pending.pop(0).flatten(1), cos, sin, attention_metadata))

    output = torch.empty_like(hidden)
    for chunk in chunks:
        index, _, out_lora, fc1_lora, fc2_lora = get_operands(chunk)
        heads = torch.cat([group[chunk] for group in attended], dim=1)
        tokens = block.out(heads, residual=Residual(hidden[chunk], gate1, index), lora=out_lora)
        inner = block.fc1(tokens, Norm(block.eps, gain2, shift2, index), lora=fc1_lora)
        output[chunk] = block.fc2(inner, residual=Residual(tokens, gate2, index), lora=fc2_lora)
    return output
