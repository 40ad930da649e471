"""Random weights and inputs with which blocks are tuned, exported, verified and benchmarked.

Each `make_*_inputs` function ends in the parameters (length, variant, device) of `h3_aoti.Stack.inputs`.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from h3_engine.kernels.operands import LORA_RANK_ALIGNMENT
from h3_engine.kernels.reference.attention import KEY_BLOCK_SIZE, make_attention_metadata
from h3_engine.kernels.reference.kv_cache import CacheSlot, allocate_cache, make_cache_address
from h3_engine.model.adaln_fold import NUM_MODALITIES
from h3_engine.model.block import LORA_GAIN_COLUMNS, Block, pad_lora_rank
from h3_engine.model.linear import FusedLinear
from h3_engine.model.transformer import NUM_TIMESTEP_SLOTS
from h3_engine.model.window_layout import count_tokens, make_window_layout
from h3_engine.sampling.params import DEFAULT_KEEP_RATIO

# A rounding difference changes the order of regrouped tokens. In a shorter sequence of random tokens, that would change
# the output of sparse attention by more than the tolerance of a package's verification, so it keeps every block.
_MIN_SUMMARIZED_LENGTH = 24_000


class BlockSizes(NamedTuple):
    """What a transformer block's inputs depend on. Unlike the block, it is small enough to send to another process."""

    hidden_size: int
    num_heads: int
    head_dim: int
    num_rotary_pairs: int
    lora_a_size: int
    lora_b_size: int
    dtype: torch.dtype
    lora_a_dtype: torch.dtype
    cache_dtype: torch.dtype

    @classmethod
    def from_block(cls, block: Block, num_rotary_pairs: int) -> "BlockSizes":
        sizes = len(block.norm1), block.num_heads, block.head_dim, num_rotary_pairs
        lora_sizes = sum(block.lora_a_sizes), sum(block.lora_b_sizes)
        return cls(*sizes, *lora_sizes, block.dtype, block.lora_a_dtype, block.cache_dtype)


def copy_with_empty_weights[Module: nn.Module](block: Module, device: torch.device) -> Module:
    """Return an uncompiled copy. The block's own weights are not read, so they may be on any device."""
    memo = {id(old): nn.Parameter(torch.empty_like(old, device=device), False) for old in block.parameters()}
    clone = copy.deepcopy(block, memo)
    vars(clone).pop("forward", None)
    return clone


def copy_with_random_weights[Module: nn.Module](block: Module, device: torch.device) -> Module:
    clone, randn = copy_with_empty_weights(block, device), _make_seeded_randn(0, device)
    for norm_weight in clone.parameters(recurse=False):
        norm_weight.copy_(1 + 0.1 * randn(norm_weight.shape))
    for linear in clone.children():
        assert isinstance(linear, FusedLinear)
        tensors = linear.pack_weight(randn(linear.out_features, linear.in_features) * linear.in_features**-0.5)
        linear.load_state_dict(tensors | ({} if linear.bias is None else {"bias": 0.1 * randn(linear.out_features)}))
    return clone


def make_block_inputs(sizes: BlockSizes, seq_len: int, variant: int, device: torch.device) -> tuple[Any, ...]:
    """Return the arguments of `Block.forward` for a clip, at `variant + 1` timesteps.

    Variant 0 is sparse, 1 dense, 2 sparse with a LoRA, and 3 dense with a larger LoRA and padding tokens.
    """
    randn = _make_seeded_randn(seq_len + variant, device)
    dtype = sizes.dtype
    angles = 3 * randn(seq_len, sizes.num_rotary_pairs)
    keep_ratio = DEFAULT_KEEP_RATIO if seq_len >= _MIN_SUMMARIZED_LENGTH else 1.0
    num_tokens = seq_len - seq_len // 10 if variant == 3 else seq_len
    rank = (0, 0, 48, 3 * LORA_RANK_ALIGNMENT)[variant]
    padded_rank = pad_lora_rank(rank)
    rank_mask = (torch.arange(padded_rank, device=device) < rank)[:, None]
    lora_b_scales = torch.full((sizes.lora_b_size,), 0.001 * sizes.hidden_size**-0.5, dtype=dtype, device=device)
    lora_b_scales[-LORA_GAIN_COLUMNS:] = 1
    return (
        randn(seq_len, sizes.hidden_size, dtype=dtype),
        0.5 * randn(6, NUM_TIMESTEP_SLOTS * NUM_MODALITIES, sizes.hidden_size, dtype=dtype),
        torch.arange(seq_len, device=device, dtype=torch.int32) * (variant + 1) * NUM_MODALITIES // seq_len,
        angles.cos().to(dtype),
        angles.sin().to(dtype),
        (30 * randn(padded_rank, sizes.lora_a_size) * rank_mask).clamp(-127, 127).to(sizes.lora_a_dtype),
        randn(padded_rank, sizes.lora_b_size, dtype=dtype) * rank_mask * lora_b_scales,
        torch.tensor([rank], dtype=torch.int32, device=device),
        (),  # no KV cache
        make_attention_metadata(num_tokens, num_tokens if variant % 2 else seq_len // 90, keep_ratio, device),
    )


def make_stream_inputs(sizes: BlockSizes, seq_len: int, variant: int, device: torch.device) -> tuple[Any, ...]:
    """Return the arguments for a chunk that attends to a prompt and three other chunks.

    At variant 1 it attends only to itself, as a prompt does.
    """
    num_tiles = -(-seq_len // KEY_BLOCK_SIZE)
    randn = _make_seeded_randn(seq_len + variant, device)
    slots = [CacheSlot(77, 0, 0), *(CacheSlot(seq_len, 1 + index * num_tiles, 1 + index) for index in (0, 3, 1, 2))]
    addresses = make_cache_address(slots[-1:] if variant == 1 else slots, sizes.cache_dtype, device)
    cache = allocate_cache(1 + 4 * num_tiles, len(slots), sizes.num_heads, sizes.head_dim, sizes.cache_dtype, device)
    is_quantized = sizes.cache_dtype == torch.int8
    for tensor in cache[:2]:  # keys and values
        tensor.copy_((30 * randn(tensor.shape)).clamp(-127, 127) if is_quantized else randn(tensor.shape))
    if is_quantized:  # values like those that the kernels would have written
        scales, statistics = cache[2:]
        scales.copy_(torch.tensor([0.35, -4.8]))
        scales[:, slots[-1].first_tile :][:, :num_tiles] = 1  # verification measures against what a write changes
        statistics[:, :, :2] = 0
    return *make_block_inputs(sizes, seq_len, variant, device)[:-2], (*addresses, *cache)


def make_decoder_inputs(
    hidden_size: int, num_rotary_pairs: int, tile_tokens: int, num_tiles: int, variant: int, device: torch.device
) -> tuple[Tensor, ...]:
    randn = _make_seeded_randn(num_tiles + variant, device)
    num_tokens = 117 if variant == 1 else tile_tokens
    angles = 3 * randn(num_tokens, num_rotary_pairs)
    return randn(num_tiles, num_tokens, hidden_size), angles.cos(), angles.sin()


def make_window_block_inputs(
    hidden_size: int, head_dim: int, latent_size: tuple[int, int], num_latents: int, variant: int, device: torch.device
) -> tuple[Tensor, ...]:
    """Odd variants have shifted windows. Variant 1 has frames that are smaller than a window."""
    shape = (num_latents, 4, 6) if variant == 1 else (num_latents, *latent_size)
    hidden = _make_seeded_randn(num_latents + variant, device)(count_tokens(shape), hidden_size)
    return hidden, *make_window_layout(shape, variant % 2 == 1, head_dim, device)


def make_text_encoder_inputs(
    hidden_size: int, num_rotary_pairs: int, dtype: torch.dtype, seq_len: int, variant: int, device: torch.device
) -> tuple[Tensor, ...]:
    randn = _make_seeded_randn(seq_len + variant, device)
    angles = 3 * randn(seq_len, num_rotary_pairs)
    return randn(seq_len, hidden_size, dtype=dtype), angles.cos().to(dtype), angles.sin().to(dtype)


def _make_seeded_randn(seed: int, device: torch.device) -> Callable[..., Tensor]:
    return partial(torch.randn, generator=torch.Generator(device).manual_seed(seed), device=device)
