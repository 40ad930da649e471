"""Attention over an int8 KV cache that is updated in place. `kernels.reference.kv_cache` has the unquantized form.

Each slot is quantized once, with its own means and scales. No slot depends on another, so the error does not grow as
positions or content drift over a long stream.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.configs import AttentionConfig
from h3_engine.kernels.operands import QKNorm
from h3_engine.kernels.reference.attention import KERNEL_HEAD_DIM, KEY_BLOCK_SIZE
from h3_engine.kernels.reference.kv_cache import MAX_VISIBLE_SLOTS
from h3_engine.kernels.triton.common import load_hadamard_signs, make_hadamard_signs
from h3_engine.kernels.triton.online_softmax import (
    QUERY_TILE_SIZE,
    accumulate_tile,
    compute_tile_scores,
    launch_attention,
    load_rows,
)
from h3_engine.kernels.triton.quantize_qkv import AttentionOperands, quantize_qkv

MASKED_SCORE = tl.constexpr(-(2**31) + 1)  # has zero weight, given the lower bound on the scales of Q and K
SLOT_TILE_SIZE = tl.constexpr(triton.next_power_of_2(MAX_VISIBLE_SLOTS))


@triton.jit
def _store_statistics_kernel(
    new_statistics_ptr: tl.tensor,
    signs_ptr: tl.tensor,
    write_address_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    NUM_HEADS: tl.constexpr,
) -> None:
    """Copy a head's statistics to the slot being written, with the mean of K rotated like the keys."""
    head, half = tl.program_id(0), tl.arange(0, 64)
    new_statistics_ptr = new_statistics_ptr + head * 384
    statistics_ptr = statistics_ptr + (tl.load(write_address_ptr + 2) * NUM_HEADS + head) * 384
    first = tl.load(new_statistics_ptr + half)
    second = tl.load(new_statistics_ptr + 64 + half)
    signs = load_hadamard_signs(signs_ptr)
    tl.store(statistics_ptr + half, tl.sum((first + second)[:, None] * signs, axis=0))
    tl.store(statistics_ptr + 64 + half, tl.sum((first - second)[:, None] * signs, axis=0))
    tl.store(statistics_ptr + 128 + tl.arange(0, 256), tl.load(new_statistics_ptr + 128 + tl.arange(0, 256)))


@triton.jit(do_not_specialize=["num_blocks"])
def _compute_logit_biases_kernel(
    q_ptr: tl.tensor,
    q_scales_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    read_address_ptr: tl.tensor,
    logit_biases_ptr: tl.tensor,
    num_blocks: int,
    NUM_HEADS: tl.constexpr,
) -> None:
    """Compute `q @ mean(K)` for each visible slot. Inside the attention kernel this would spill registers."""
    head, column, entry = tl.program_id(0), tl.arange(0, 128)[None, :], tl.arange(0, SLOT_TILE_SIZE)
    row = (head * num_blocks + tl.program_id(1)) * 128 + tl.arange(0, 128)
    is_visible = entry < tl.load(read_address_ptr)
    slot = tl.load(read_address_ptr + 3 * entry + 5, mask=is_visible, other=0)
    statistics = tl.load(statistics_ptr + (slot[:, None] * NUM_HEADS + head) * 384 + column)
    q = tl.load(q_ptr + row[:, None] * 128 + column).to(tl.float32)
    logit_biases = tl.dot(q, statistics.T) * tl.load(q_scales_ptr + row)[:, None]
    tl.store(
        logit_biases_ptr + entry[None, :] * NUM_HEADS * num_blocks * 128 + row[:, None],
        logit_biases,
        mask=is_visible[None, :],
    )


@triton.jit
def _load_channels(channels_ptr: tl.tensor, TILE_ROWS: tl.constexpr, VOLATILE: tl.constexpr) -> tl.tensor:
    """Load (1, 128) values, in halves on every architecture but Hopper.

    Otherwise the accumulator would take the layout of this load, and pass through shared memory at every tile.
    """
    IN_HALVES: tl.constexpr = TILE_ROWS == 64 or tl.target_info.cuda_capability_geq(10, 0)
    channels_ptrs = channels_ptr + tl.arange(0, 64 if IN_HALVES else 128)[None, :]
    values = tl.load(channels_ptrs, volatile=VOLATILE)
    if IN_HALVES:
        values = tl.join(values, tl.load(channels_ptrs + 64, volatile=VOLATILE)).permute(0, 2, 1).reshape(1, 128)
    return values


@triton.jit(do_not_specialize=["num_tokens", "num_blocks", "num_tiles"])
def _h3_attend_cached_kernel(
    q_source: tl.tensor,
    k_source: tl.tensor,
    v_source: tl.tensor,
    q_scales_ptr: tl.tensor,
    logit_biases_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    read_address_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_blocks: int,
    num_tiles: int,
    NUM_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    USE_TMA: tl.constexpr,
    maxnreg: tl.constexpr,  # see `attention._h3_attend_kernel`
) -> None:
    num_tokens = tl.cast(num_tokens, tl.int32)
    num_blocks, num_tiles = tl.cast(num_blocks, tl.int32), tl.cast(num_tiles, tl.int32)
    programs_per_head = tl.cdiv(num_tokens, QUERY_TILE_SIZE)
    head, first_row = tl.program_id(0) // programs_per_head, tl.program_id(0) % programs_per_head * QUERY_TILE_SIZE
    q = load_rows(q_source, head * num_blocks * 128 + first_row, QUERY_TILE_SIZE, USE_TMA)
    q_scale = tl.load(q_scales_ptr + head * num_blocks * 128 + first_row + tl.arange(0, QUERY_TILE_SIZE))
    column = tl.arange(0, 128)[None, :]

    row_max = tl.full((QUERY_TILE_SIZE,), -1e30, tl.float32)
    accumulator = tl.zeros((QUERY_TILE_SIZE, 128), tl.float32)
    weight_sum = tl.zeros((QUERY_TILE_SIZE,), tl.float32)
    log_scale = row_max
    for entry in range(tl.load(read_address_ptr)):
        slot_ptr = read_address_ptr + 3 * (entry + 1)
        slot_tokens, first = tl.load(slot_ptr), head * num_tiles + tl.load(slot_ptr + 1)
        slot_statistics_ptr = statistics_ptr + (tl.load(slot_ptr + 2) * NUM_HEADS + head) * 384
        logit_bias = tl.load(
            logit_biases_ptr + (entry * NUM_HEADS + head) * num_blocks * 128 + first_row + tl.arange(0, QUERY_TILE_SIZE)
        )
        # Convert the accumulator to this slot's normalization of V.
        accumulator -= weight_sum[:, None] * _load_channels(slot_statistics_ptr + 128, TILE_ROWS, False)
        state = (
            accumulator * _load_channels(slot_statistics_ptr + 256, TILE_ROWS, False),
            weight_sum,
            row_max,
            log_scale,
        )

        last = first + (slot_tokens - 1) // 128
        scores, k_scale, v_log_scale = compute_tile_scores(q, k_source, scales_ptr, first, TILE_ROWS, USE_TMA)
        for tile in range(first, last):
            state = accumulate_tile(
                state, scores, q_scale * k_scale, logit_bias, v_source, tile, v_log_scale, TILE_ROWS, USE_TMA
            )
            scores, k_scale, v_log_scale = compute_tile_scores(q, k_source, scales_ptr, tile + 1, TILE_ROWS, USE_TMA)
        scores = tl.where(column <= (slot_tokens - 1) % 128, scores, MASKED_SCORE)
        accumulator, weight_sum, row_max, log_scale = accumulate_tile(
            state, scores, q_scale * k_scale, logit_bias, v_source, last, v_log_scale, TILE_ROWS, USE_TMA
        )

        # Reload the statistics, so that they occupy no registers during the loop.
        accumulator *= 1 / _load_channels(slot_statistics_ptr + 256, TILE_ROWS, True)
        accumulator += weight_sum[:, None] * _load_channels(slot_statistics_ptr + 128, TILE_ROWS, True)

    row = (first_row + tl.arange(0, QUERY_TILE_SIZE))[:, None]
    out_ptrs = out_ptr + row.to(tl.int64) * (NUM_HEADS * 128) + head * 128 + column
    tl.store(out_ptrs, accumulator * (1 / weight_sum)[:, None], mask=row < num_tokens)


def attend_cached(
    qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor, cache: tuple[Tensor, ...], config: AttentionConfig
) -> Tensor:
    """Like `attention.attend`. `cache` is the tensors of `make_cache_address`, then those of `allocate_cache`."""
    write_address, read_address, keys, values, scales, statistics = cache
    num_tokens, head_dim, (num_heads, num_tiles, _) = qkv.shape[0], KERNEL_HEAD_DIM, scales.shape
    num_blocks = num_tokens // KEY_BLOCK_SIZE + 2  # `attention.attend` explains this size and that of `q`
    q = qkv.new_empty(num_heads * num_tokens + 2 * num_heads * KEY_BLOCK_SIZE, head_dim, dtype=torch.int8)
    q_scales = scales.new_empty(num_heads * num_blocks * KEY_BLOCK_SIZE)
    signs = make_hadamard_signs(qkv.device)
    operands = AttentionOperands(q, keys, values, q_scales, scales, num_blocks, num_tiles)
    num_written_blocks = (num_tokens + KEY_BLOCK_SIZE - 1) // KEY_BLOCK_SIZE
    new_statistics = quantize_qkv(qkv, qk_norm, cos, sin, signs, write_address, operands, num_written_blocks)
    _store_statistics_kernel[(num_heads,)](new_statistics, signs, write_address, statistics, num_heads)

    logit_biases = scales.new_empty(MAX_VISIBLE_SLOTS * num_heads * num_blocks * KEY_BLOCK_SIZE)
    _compute_logit_biases_kernel[(num_heads, num_written_blocks)](
        q, q_scales, statistics, read_address, logit_biases, num_blocks, num_heads
    )
    inputs = (logit_biases, scales, statistics, read_address)
    return launch_attention(_h3_attend_cached_kernel, qkv, operands, inputs, config)
