"""The two storage formats of a stream's KV cache, and the reference attention over the unquantized one.

A cache is divided into slots. A forward pass writes its keys and values to one slot and attends to a list of visible
slots, which ends with that one. The addresses are tensors, so one compiled block or CUDA graph serves an entire stream.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from h3_engine.kernels.reference.attention import KEY_BLOCK_SIZE
from h3_engine.kernels.reference.sdpa import compute_sdpa

MAX_VISIBLE_SLOTS = 20


class CacheSlot(NamedTuple):
    """The Triton kernels read these fields by offset, so their order is fixed."""

    num_tokens: int
    first_tile: int  # a tile holds KEY_BLOCK_SIZE tokens
    slot_index: int


def allocate_cache(
    num_tiles: int, num_slots: int, num_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    """Allocate one block's keys and values. At int8, their tile scales and slot statistics follow."""
    capacity = num_tiles * KEY_BLOCK_SIZE
    if dtype != torch.int8:
        return tuple(torch.zeros(capacity, num_heads, head_dim, dtype=dtype, device=device) for _ in range(2))
    keys, values = (torch.zeros(num_heads * capacity, head_dim, dtype=dtype, device=device) for _ in range(2))
    scales = torch.ones(num_heads, num_tiles, 2, device=device)
    return keys, values, scales, torch.ones(num_slots, num_heads, 3, head_dim, device=device)


def make_cache_address(slots: Sequence[CacheSlot], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the int32 write address and read address of a pass that reads `slots` and writes the last of them.

    At int8 the write address is a `CacheSlot`, and the read address is the slot count followed by `MAX_VISIBLE_SLOTS`
    of them. Otherwise both are token indices.
    """
    if dtype == torch.int8:
        write = torch.tensor(slots[-1])
        read = torch.tensor([(len(slots), 0, 0), *slots, *[(0, 0, 0)] * (MAX_VISIBLE_SLOTS - len(slots))])
    else:
        indices = [slot.first_tile * KEY_BLOCK_SIZE + torch.arange(slot.num_tokens) for slot in slots]
        write, read = indices[-1], torch.cat(indices)
    return write.to(device, torch.int32, non_blocking=True), read.to(device, torch.int32, non_blocking=True)


def attend_cached(
    q: Tensor, k: Tensor, v: Tensor, write_address: Tensor, read_address: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Map (tokens, heads, head_dim) inputs to (tokens, heads * head_dim). With autograd on, the cache is read-only."""

    def update_and_gather(cached: Tensor, current: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return torch.cat([cached[read_address[: -len(current)]], current.to(cached.dtype)])[None]
        cached[write_address] = current.to(cached.dtype)
        return cached[read_address][None]

    return compute_sdpa(q[None], update_and_gather(keys, k), update_and_gather(values, v))
