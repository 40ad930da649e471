"""Sequence parallelism (Ulysses): each rank runs the blocks on a shard of the tokens.

Only attention mixes tokens. Around it, an all-to-all exchanges a rank's tokens of all heads for all tokens of its
heads. Shards may differ in size, so nothing is padded and each head's attention equals the single-process result.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from h3_engine.distributed.env import get_rank, get_world_size
from h3_engine.distributed.group import translate_collective_errors
from h3_engine.model.block import Block
from h3_engine.model.forward_context import ForwardContext


def make_parallel_context() -> ForwardContext:
    """Return the context with which every rank, given the same inputs, gets the same transformer output."""
    return ForwardContext(attention_fn=_attend_across_ranks, sharding=_RankSharding())


def get_shard_sizes(total: int) -> list[int]:
    """Return each rank's part of `total`. The sizes differ by at most one."""
    quotient, remainder = divmod(total, get_world_size())
    return [quotient + (rank < remainder) for rank in range(get_world_size())]


class _RankSharding:
    def get_local_shard(self, tokens: Tensor) -> Tensor:
        return tokens.split(get_shard_sizes(len(tokens)))[get_rank()]

    def gather_shards(self, local: Tensor, output: Tensor) -> None:
        self.get_local_shard(output).copy_(local)
        with translate_collective_errors():
            for rank, shard in enumerate(output.split(get_shard_sizes(len(output)))):
                dist.broadcast(shard, rank)


def _attend_across_ranks(block: Block, qkv: Tensor, cos: Tensor, sin: Tensor, attention_metadata: Tensor) -> Tensor:
    """Compute attention. `qkv` and the result have this rank's tokens; `cos` and `sin` have all tokens."""
    channels_by_rank = [num_heads * block.head_dim for num_heads in get_shard_sizes(block.num_heads)]
    local_token_sizes = [len(qkv) * num_channels for num_channels in channels_by_rank]
    local_head_sizes = [num_tokens * channels_by_rank[get_rank()] for num_tokens in get_shard_sizes(len(cos))]

    send_buffer = qkv.new_empty(qkv.numel())
    send_sizes = [3 * size for size in local_token_sizes]
    head_groups = qkv.unflatten(1, (3, -1)).split(channels_by_rank, dim=2)
    for target, source in zip(send_buffer.split(send_sizes), head_groups, strict=True):
        target.view(source.shape).copy_(source)
    full_qkv = _all_to_all(send_buffer, send_sizes, [3 * size for size in local_head_sizes]).view(len(cos), -1)
    del send_buffer
    output = block.attend(full_qkv, cos, sin, attention_metadata).flatten()
    output = _all_to_all(output, local_head_sizes, local_token_sizes)
    return torch.cat([heads.view(len(qkv), -1) for heads in output.split(local_token_sizes)], dim=1)


def _all_to_all(values: Tensor, send_sizes: list[int], receive_sizes: list[int]) -> Tensor:
    received = values.new_empty(sum(receive_sizes))
    with translate_collective_errors():
        dist.all_to_all_single(received, values, receive_sizes, send_sizes)
    return received
