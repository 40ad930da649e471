"""A stream's KV cache, allocated once: a slot for the prompt, one for the attention sink, and a pool for chunks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from h3_engine.kernels.backend import KernelBackend
from h3_engine.kernels.linear_methods import get_activation_dtype
from h3_engine.kernels.reference.attention import KEY_BLOCK_SIZE
from h3_engine.kernels.reference.kv_cache import CacheSlot, allocate_cache, make_cache_address
from h3_engine.model.transformer import Transformer
from h3_engine.sampling.chunks import Chunk
from h3_engine.settings import Precision

TEXT_ENTRY, SINK_ENTRY = -1, 0  # a chunk's entry index is its chunk index
_NUM_FIXED_SLOTS = 2  # for those two entries


def get_slot_tiles(
    chunks: Sequence[Chunk], latent_size: tuple[int, int], max_text_tokens: int, num_cached_chunks: int
) -> list[int]:
    """Return each slot's size in tiles. The pool holds `num_cached_chunks` chunks and the one being generated."""
    sink_tokens, *chunk_tokens = (chunk.count_tokens(*latent_size) for chunk in chunks)
    slot_tokens = [max_text_tokens, sink_tokens, *[max(chunk_tokens, default=0)] * (num_cached_chunks + 1)]
    return [-(-num_tokens // KEY_BLOCK_SIZE) for num_tokens in slot_tokens]


def count_cache_tokens(slot_tiles: Sequence[int]) -> int:
    return sum(slot_tiles) * KEY_BLOCK_SIZE


def get_cache_bytes(
    slot_tiles: Sequence[int], config: Mapping[str, Any], precision: Precision, backend: KernelBackend
) -> int:
    values_per_token = 2 * config["num_layers"] * config["num_attention_heads"] * config["attention_head_dim"]
    item_size = 1 if backend.quantizes_attention(precision) else get_activation_dtype(precision).itemsize
    return count_cache_tokens(slot_tiles) * values_per_token * item_size


class KVCache:
    """The keys and values of all blocks, and which entry each slot holds."""

    def __init__(self, transformer: Transformer, slot_tiles: Sequence[int], device: torch.device) -> None:
        block = transformer.get_block(0)
        self.dtype, self.device = block.cache_dtype, device
        self.tensors = [
            allocate_cache(sum(slot_tiles), len(slot_tiles), block.num_heads, block.head_dim, self.dtype, device)
            for _ in transformer.blocks
        ]
        self.eviction_count = 0  # replacing the prompt counts as an eviction
        self._slot_tiles = slot_tiles
        self._first_tiles = [0, *accumulate(slot_tiles)]
        self._entries: dict[int, CacheSlot] = {}
        self._free_slots = list(range(_NUM_FIXED_SLOTS, len(slot_tiles)))
        self._num_cached_chunks = len(self._free_slots) - 1

    @property
    def chunk_indices(self) -> list[int]:
        """The cached chunks, in order, starting with the attention sink."""
        return sorted(self._entries.keys() - {TEXT_ENTRY})

    def get_slot(self, entry_index: int, num_tokens: int) -> CacheSlot:
        """Return the slot that an entry's forward passes write. Other entries see it only after `commit_entry`."""
        slot_index = entry_index - TEXT_ENTRY if entry_index <= SINK_ENTRY else self._free_slots[0]
        if num_tokens > (capacity := self._slot_tiles[slot_index] * KEY_BLOCK_SIZE):
            raise ValueError(f"num_tokens is {num_tokens}, but slot {slot_index} holds {capacity}.")
        return CacheSlot(num_tokens, self._first_tiles[slot_index], slot_index)

    def make_address(self, context_entries: Sequence[int], slot: CacheSlot) -> tuple[Tensor, Tensor]:
        """Return (write address, read address) of a pass that writes `slot` and also reads `context_entries`."""
        return make_cache_address([*(self._entries[index] for index in context_entries), slot], self.dtype, self.device)

    def commit_entry(self, entry_index: int, slot: CacheSlot) -> None:
        """Record the entry, and evict the oldest chunk if the next one would have no free slot."""
        self.eviction_count += entry_index in self._entries
        self._entries[entry_index] = slot
        if entry_index > SINK_ENTRY:
            self._free_slots.remove(slot.slot_index)
            self.evict_chunks(self._num_cached_chunks)

    def evict_chunks(self, num_chunks: int) -> None:
        """Evict all chunks but the attention sink and the newest `num_chunks`."""
        evictable = self.chunk_indices[1:]
        for entry_index in evictable[: max(0, len(evictable) - num_chunks)]:
            self._free_slots.append(self._entries.pop(entry_index).slot_index)
            self.eviction_count += 1
