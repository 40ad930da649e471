"""Kernels that turn the QKV projection into attention's operands: int8 tiles, their scales and the pools' summaries.

A tile is 128x128 bytes. K and V have `num_tiles` per head: one per block of tokens, then those of the summaries. V's
tiles are transposed, as int8 tensor cores require, and their scales are stored as base-2 logarithms. `metadata_ptr`
points to `make_attention_metadata`'s tensor. If `order_ptr` is None, K and V go to a KV cache, and it is a `CacheSlot`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.operands import QKNorm
from h3_engine.kernels.reference.attention import KERNEL_HEAD_DIM, STATISTICS_SAMPLE_SIZE
from h3_engine.kernels.triton.common import MIN_AMAX, load_hadamard_signs, round_to_int8

LOGIT_SCALE = tl.constexpr(1.4426950408889634 / 128**0.5)  # from a dot product to a base-2 logit
# Lower bounds on the absolute maximum behind a scale. V's limits the ratio of two tiles' scales, by which attention
# multiplies. That of Q and K, whose maximum is typically near 30, lets attention mask scores while they are integers.
MIN_V_AMAX = tl.constexpr(1e-6)
MIN_QK_AMAX = tl.constexpr(1.0)


@triton.jit
def _get_pair_channels(NUM_PAIRS: tl.constexpr) -> tuple:
    """Return a head's channel indices as two halves of 64, with each rotary pair in the same column.

    This permutes the channels of Q and K identically, so their dot product is unchanged.
    """
    column = tl.arange(0, 64)
    first = tl.where(column < NUM_PAIRS, column, column + NUM_PAIRS)
    second = tl.where(column < NUM_PAIRS, column + NUM_PAIRS, column + 64)
    return tl.max_contiguous(tl.multiple_of(first, 16), 16), tl.max_contiguous(tl.multiple_of(second, 16), 16)


@triton.jit
def load_head_factors(
    gain_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, row: tl.tensor, NUM_PAIRS: tl.constexpr
) -> tuple:
    """Load what all heads share: the norm's gain for each half, and the cos and sin of each row."""
    first_channel, second_channel = _get_pair_channels(NUM_PAIRS)
    column = tl.arange(0, 64)[None, :]
    cos = tl.load(cos_ptr + row[:, None] * NUM_PAIRS + column, mask=column < NUM_PAIRS, other=1.0)
    sin = tl.load(sin_ptr + row[:, None] * NUM_PAIRS + column, mask=column < NUM_PAIRS, other=0.0)
    return tl.load(gain_ptr + first_channel[None, :]), tl.load(gain_ptr + second_channel[None, :]), cos, sin


@triton.jit
def load_normed_head(
    head_ptr: tl.tensor,
    row: tl.tensor,
    factors: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> tuple:
    first_gain, second_gain, cos, sin = factors
    first_channel, second_channel = _get_pair_channels(NUM_PAIRS)
    row_ptr = head_ptr + row.to(tl.int64)[:, None] * (3 * NUM_HEADS * 128)
    first = tl.load(row_ptr + first_channel[None, :]).to(tl.float32)
    second = tl.load(row_ptr + second_channel[None, :]).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / 128 + EPS)[:, None]
    first, second = first * inverse_rms * first_gain, second * inverse_rms * second_gain
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _rotate_head(low: tl.tensor, high: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Map the sum and difference of a head's halves to its Hadamard rotation (rows, 128), scaled by sqrt(128)."""
    low, high = tl.dot(low.to(signs.dtype), signs), tl.dot(high.to(signs.dtype), signs)
    return tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], 128)


@triton.jit
def load_token_indices(
    order_ptr: tl.tensor, position: tl.tensor, num_tokens: tl.tensor, num_dense_tokens: tl.tensor
) -> tl.tensor:
    """Return the token at each `position` of a head's order, which is written only for the sparse tokens.

    This takes counts, not `metadata_ptr`: Inductor treats a call's pointers as written if its result addresses a store.
    """
    is_sparse = (position >= num_dense_tokens) & (position < num_tokens)
    return tl.where(is_sparse, tl.load(order_ptr + position, mask=is_sparse), position)


@triton.jit
def _get_block_rows(offsets: tl.tensor, order_ptr: tl.tensor, metadata_ptr: tl.tensor, num_blocks: int) -> tl.tensor:
    """Return this program's rows, clamped to the last valid token so that padding never affects a scale."""
    num_tokens = tl.load(metadata_ptr)
    row = tl.minimum(tl.program_id(1) * 128 + offsets, tl.maximum(num_tokens - 1, 0))
    if order_ptr is not None:
        row = load_token_indices(
            order_ptr + tl.program_id(0) * num_blocks * 128, row, num_tokens, tl.load(metadata_ptr + 1)
        )
    return row


@triton.jit
def _get_value_order() -> tl.tensor:
    """Return the key index of each column of a V tile.

    A thread gets the scores of keys 2t, 2t + 1, 2t + 8, 2t + 9 from the first matmul, and must supply columns 4t to
    4t + 3 to the second. With V in this order, the weights never move between threads.
    """
    column = tl.arange(0, 128)
    return (column & 0x71) | ((column & 2) << 2) | ((column & 12) >> 1)


@triton.jit
def _store_tile(
    x: tl.tensor, tiles_ptr: tl.tensor, scales_ptr: tl.tensor, tile: tl.tensor, IS_VALUE: tl.constexpr
) -> None:
    amax = tl.maximum(tl.max(tl.abs(x)), MIN_V_AMAX if IS_VALUE else MIN_QK_AMAX)
    rounded = round_to_int8(x * (127 / amax))
    offsets = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    tl.store(tiles_ptr + tile.to(tl.int64) * (128 * 128) + offsets, rounded)
    tl.store(scales_ptr + 2 * tile + IS_VALUE, tl.log2(amax / 127) if IS_VALUE else amax / 127)


@triton.jit
def _store_pools(low: tl.tensor, high: tl.tensor, weights: tl.tensor, pools_ptr: tl.tensor) -> None:
    """Store the weighted sums of a block's two pools. A matmul computes them: a sum over rows would cross threads."""
    pool = tl.arange(0, 16)[:, None]
    weights = tl.where(pool == tl.arange(0, 128)[None, :] // 64, weights[None, :], 0.0).to(low.dtype)
    pool_ptrs = pools_ptr + pool * 128 + tl.arange(0, 64)[None, :]
    tl.store(pool_ptrs, tl.dot(weights, low), mask=pool < 2)
    tl.store(pool_ptrs + 64, tl.dot(weights, high), mask=pool < 2)


@triton.jit
def _compute_summary_weights(first: tl.tensor, second: tl.tensor, q_mean_ptr: tl.tensor) -> tuple:
    """Return the mean query's softmax (128,) within each of a block's two pools, and its base-2 entropy (2,)."""
    q_mean_ptrs = q_mean_ptr + tl.arange(0, 64)[None, :]
    logits = tl.sum(first * tl.load(q_mean_ptrs) + second * tl.load(q_mean_ptrs + 64), axis=1).reshape(2, 64)
    logits = (logits - tl.max(logits, axis=1)[:, None]) * LOGIT_SCALE
    weights = tl.exp2(logits)
    total = tl.sum(weights, axis=1)
    return (weights / total[:, None]).reshape(128), tl.log2(total) - tl.sum(weights * logits, axis=1) / total


@triton.jit
def compute_statistics_kernel(
    qkv_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    SAMPLE_SIZE: tl.constexpr,
) -> None:
    """Write (3, 128) per head: the mean of K, the mean of V, and the inverse relative std of V's channels."""
    head, num_tokens = tl.program_id(0), tl.load(metadata_ptr)
    row = tl.arange(0, SAMPLE_SIZE) * num_tokens // SAMPLE_SIZE
    k_ptr, statistics_ptr = qkv_ptr + (NUM_HEADS + head) * 128, statistics_ptr + head * 384
    first, second = load_normed_head(
        k_ptr, row, load_head_factors(gain_ptr, cos_ptr, sin_ptr, row, NUM_PAIRS), NUM_HEADS, NUM_PAIRS, EPS
    )
    tl.store(statistics_ptr + tl.arange(0, 64), tl.sum(first, axis=0) / SAMPLE_SIZE)
    tl.store(statistics_ptr + 64 + tl.arange(0, 64), tl.sum(second, axis=0) / SAMPLE_SIZE)
    channel = tl.arange(0, 128)
    v_ptrs = k_ptr + NUM_HEADS * 128 + row.to(tl.int64)[:, None] * (3 * NUM_HEADS * 128) + channel[None, :]
    v = tl.load(v_ptrs).to(tl.float32)
    v_mean = tl.sum(v, axis=0) / SAMPLE_SIZE
    variance = tl.sum((v - v_mean[None, :]) * (v - v_mean[None, :]), axis=0) / SAMPLE_SIZE
    tl.store(statistics_ptr + 128 + channel, v_mean)
    tl.store(statistics_ptr + 256 + channel, tl.rsqrt(variance / (tl.sum(variance) / 128 + MIN_AMAX) + 0.01))


@triton.jit(do_not_specialize=["num_blocks", "num_tiles"])
def quantize_qk_kernel(
    qkv_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    signs_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    q_mean_ptr: tl.tensor,
    pools_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    num_blocks: int,
    num_tiles: int,
    IS_KEY: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Quantize one block of queries, with a scale per row, or of mean-subtracted keys, with one scale.

    With an order, also store the mean of each pool of queries, or the summary, weights and bias of each pool of keys.
    """
    head, block = tl.program_id(0), tl.program_id(1)
    row = _get_block_rows(tl.arange(0, 128), order_ptr, metadata_ptr, num_blocks)
    signs = load_hadamard_signs(signs_ptr)
    factors = load_head_factors(gain_ptr, cos_ptr, sin_ptr, row, NUM_PAIRS)
    if order_ptr is None:
        block += IS_KEY * tl.load(metadata_ptr + 1)
    first, second = load_normed_head(
        qkv_ptr + (IS_KEY * NUM_HEADS + head) * 128, row, factors, NUM_HEADS, NUM_PAIRS, EPS
    )
    if IS_KEY:
        mean_ptrs = statistics_ptr + head * 384 + tl.arange(0, 64)[None, :]
        first, second = first - tl.load(mean_ptrs), second - tl.load(mean_ptrs + 64)
    low, high = (first + second).to(signs.dtype), (first - second).to(signs.dtype)
    if order_ptr is not None:
        head_block, weights = head * num_blocks + block, tl.full((128,), 1 / 64, tl.float32)
        if IS_KEY:
            weights, biases = _compute_summary_weights(first, second, q_mean_ptr + head * 128)
            tl.store(weights_ptr + head_block * 128 + tl.arange(0, 128), weights)
            tl.store(biases_ptr + head_block * 2 + tl.arange(0, 2), biases)
        _store_pools(low, high, weights, pools_ptr + head_block * 256)
    x, tile = _rotate_head(low, high, signs), head * num_tiles + block
    if IS_KEY:
        _store_tile(x, tiles_ptr, scales_ptr, tile, 0)
    else:
        amax = tl.maximum(tl.max(tl.abs(x), axis=1), MIN_QK_AMAX)
        offsets = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
        tl.store(tiles_ptr + tile.to(tl.int64) * (128 * 128) + offsets, round_to_int8(x * (127 / amax)[:, None]))
        # The rotations of Q and K together scale a score by 128.
        tl.store(scales_ptr + tile * 128 + tl.arange(0, 128), amax * (LOGIT_SCALE / 128 / 127))


@triton.jit(do_not_specialize=["num_blocks", "num_tiles"])
def quantize_v_kernel(
    qkv_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    pools_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    num_blocks: int,
    num_tiles: int,
    NUM_HEADS: tl.constexpr,
) -> None:
    head, block, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, 128)
    row = _get_block_rows(_get_value_order(), order_ptr, metadata_ptr, num_blocks)
    identity = tl.where(channel[:, None] == channel[None, :], 1.0, 0.0).to(qkv_ptr.dtype.element_ty)
    if order_ptr is None:
        block += tl.load(metadata_ptr + 1)
    v = tl.load(qkv_ptr + (2 * NUM_HEADS + head) * 128 + row.to(tl.int64)[:, None] * (3 * NUM_HEADS * 128) + channel)
    mean_ptrs = statistics_ptr + head * 384 + 128 + channel[:, None]
    # A matmul with the identity is the fastest transpose.
    v = (tl.dot(identity, v.T) - tl.load(mean_ptrs)) * tl.load(mean_ptrs + 128)
    if order_ptr is not None:
        weights = tl.load(weights_ptr + (head * num_blocks + block) * 128 + _get_value_order())
        offsets = (head * num_blocks + block) * 256 + tl.arange(0, 2)[None, :] * 128 + channel[:, None]
        tl.store(pools_ptr + offsets, tl.sum((v * weights[None, :]).reshape(128, 2, 64), axis=2))
    _store_tile(v, tiles_ptr, scales_ptr, head * num_tiles + block, 1)


@triton.jit(do_not_specialize=["num_blocks", "num_tiles"])
def quantize_summaries_kernel(
    key_pools_ptr: tl.tensor,
    value_pools_ptr: tl.tensor,
    signs_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    num_blocks: int,
    num_tiles: int,
) -> None:
    head, summary_tile = tl.program_id(0), tl.program_id(1)
    tile, first = head * num_tiles + num_blocks + summary_tile, head * 2 * num_blocks
    pool = tl.minimum(summary_tile * 128 + tl.arange(0, 128), 2 * num_blocks - 1)[:, None]
    low_ptrs = key_pools_ptr + (first + pool) * 128 + tl.arange(0, 64)[None, :]
    k = _rotate_head(tl.load(low_ptrs), tl.load(low_ptrs + 64), load_hadamard_signs(signs_ptr))
    _store_tile(k, keys_ptr, scales_ptr, tile, 0)
    pool = tl.minimum(summary_tile * 128 + _get_value_order(), 2 * num_blocks - 1)[:, None]
    v = tl.load(value_pools_ptr + (first + pool) * 128 + tl.arange(0, 128)[None, :])
    _store_tile(v.to(tl.float32).T, values_ptr, scales_ptr, tile, 1)


class AttentionOperands(NamedTuple):
    """The buffers that `quantize_qkv` writes. Q has `num_blocks` tiles per head, and K and V have `num_tiles`."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_scales: Tensor
    scales: Tensor  # of K and V
    num_blocks: int
    num_tiles: int


def quantize_qkv(
    qkv: Tensor,
    qk_norm: QKNorm,
    cos: Tensor,
    sin: Tensor,
    signs: Tensor,
    metadata: Tensor,
    operands: AttentionOperands,
    num_written_blocks: int,
    regrouping: tuple[Tensor | None, ...] = (None,) * 7,
) -> Tensor:
    """Fill `operands`, and return the statistics (heads, 3, 128). A program handles one block of one head."""
    q_gain, k_gain, eps = qk_norm
    q, k, v, q_scales, scales, num_blocks, num_tiles = operands
    order, q_mean, q_pools, k_pools, v_pools, summary_weights, summary_biases = regrouping
    num_heads, num_pairs = qkv.shape[1] // (3 * KERNEL_HEAD_DIM), cos.shape[1]
    statistics = scales.new_empty(num_heads, 3, KERNEL_HEAD_DIM)
    compute_statistics_kernel[(num_heads,)](
        qkv, k_gain, cos, sin, metadata, statistics, num_heads, num_pairs, eps, STATISTICS_SAMPLE_SIZE, num_warps=16
    )
    grid = (num_heads, num_written_blocks)
    for is_key, gain, outputs, stride in (
        (0, q_gain, (q, q_scales, order, None, q_pools, None, None), num_blocks),
        (1, k_gain, (k, scales, order, q_mean, k_pools, summary_weights, summary_biases), num_tiles),
    ):
        inputs = (qkv, gain, cos, sin, signs, metadata, statistics)
        quantize_qk_kernel[grid](*inputs, *outputs, num_blocks, stride, is_key, num_heads, num_pairs, eps, num_warps=8)
    v_outputs = (v, scales, order, v_pools, summary_weights)
    quantize_v_kernel[grid](qkv, metadata, statistics, *v_outputs, num_blocks, num_tiles, num_heads, num_warps=8)
    return statistics
