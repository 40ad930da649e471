"""8-bit block-sparse attention. `kernels.reference.attention` defines what it computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.configs import AttentionConfig
from h3_engine.kernels.operands import QKNorm
from h3_engine.kernels.reference.attention import KERNEL_HEAD_DIM, KEY_BLOCK_SIZE
from h3_engine.kernels.reference.regroup import POOL_SIZE
from h3_engine.kernels.triton.common import make_hadamard_signs
from h3_engine.kernels.triton.online_softmax import (
    QUERY_TILE_SIZE,
    accumulate_tile,
    compute_tile_scores,
    launch_attention,
    load_rows,
)
from h3_engine.kernels.triton.quantize_qkv import (
    AttentionOperands,
    load_token_indices,
    quantize_qkv,
    quantize_summaries_kernel,
)
from h3_engine.kernels.triton.regroup import compute_token_order
from h3_engine.kernels.triton.select_blocks import select_blocks_kernel


@triton.jit(do_not_specialize=["num_tokens", "num_blocks", "num_tiles"])
def _h3_attend_kernel(
    q_source: tl.tensor,
    k_source: tl.tensor,
    v_source: tl.tensor,
    q_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_blocks: int,
    num_tiles: int,
    NUM_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    USE_TMA: tl.constexpr,
    maxnreg: tl.constexpr,  # Triton's register limit, as an argument so that export preserves it
) -> None:
    # A descriptor takes int32 indices, and a compiled package may pass int64.
    num_tokens = tl.cast(num_tokens, tl.int32)
    num_blocks, num_tiles = tl.cast(num_blocks, tl.int32), tl.cast(num_tiles, tl.int32)
    # Dense queries take longest, so those of all heads are scheduled first. The remaining programs run
    # head by head, so that a head's keys stay in L2.
    programs_per_head = tl.cdiv(num_tokens, QUERY_TILE_SIZE)
    num_early = tl.cdiv(tl.load(metadata_ptr + 1), QUERY_TILE_SIZE)
    is_early = tl.program_id(0) < NUM_HEADS * num_early
    program_index = tl.where(is_early, tl.program_id(0), tl.program_id(0) - NUM_HEADS * num_early)
    group_size = tl.where(is_early, num_early, programs_per_head - num_early)
    head = program_index // group_size
    first_row = (program_index % group_size + tl.where(is_early, 0, num_early)) * QUERY_TILE_SIZE

    pool = head * 2 * num_blocks + first_row // QUERY_TILE_SIZE
    list_ptr = lists_ptr + pool * (num_tiles + 5) + 2
    num_unbiased = tl.load(list_ptr - 1)
    q = load_rows(q_source, head * num_blocks * 128 + first_row, QUERY_TILE_SIZE, USE_TMA)
    q_scale = tl.load(q_scales_ptr + head * num_blocks * 128 + first_row + tl.arange(0, QUERY_TILE_SIZE))

    row_max = tl.full((QUERY_TILE_SIZE,), -1e30, tl.float32)
    state = (tl.zeros((QUERY_TILE_SIZE, 128), tl.float32), tl.zeros((QUERY_TILE_SIZE,), tl.float32), row_max, row_max)
    # Tile indices are read one iteration early, so that the loads of K and V do not wait for them.
    tile, next_tile = tl.load(list_ptr), tl.load(list_ptr + 1)
    first_tile = head * num_tiles
    scores, k_scale, v_log_scale = compute_tile_scores(q, k_source, scales_ptr, first_tile + tile, TILE_ROWS, USE_TMA)
    for IS_BIASED in tl.static_range(2):
        start, stop = (num_unbiased, tl.load(list_ptr - 2)) if IS_BIASED else (0, num_unbiased)
        for entry in range(start, stop):
            logits, scale = scores, q_scale * k_scale
            if IS_BIASED:
                # Computing this offset outside the loop would spill registers.
                offset = 128 * (pool * (1 + num_tiles - num_blocks) + entry - num_unbiased)
                biases = tl.load(biases_ptr + offset + tl.arange(0, 128)).to(tl.float32)
                logits = scores.to(tl.float32) * scale[:, None] + biases[None, :]
                scale = tl.full((QUERY_TILE_SIZE,), 1.0, tl.float32)
            v_tile = first_tile + tile
            state = accumulate_tile(state, logits, scale, 0.0, v_source, v_tile, v_log_scale, TILE_ROWS, USE_TMA)
            # Sharing `v_tile` makes Triton treat the two matmuls as a chain, and give both the same layout.
            k_tile = v_tile + (next_tile - tile)
            scores, k_scale, v_log_scale = compute_tile_scores(q, k_source, scales_ptr, k_tile, TILE_ROWS, USE_TMA)
            tile, next_tile = tl.load(list_ptr + entry + 1), tl.load(list_ptr + entry + 2)

    accumulator, weight_sum, _, _ = state
    column = tl.arange(0, 128)
    mean_ptrs = statistics_ptr + head * 384 + 128 + column[None, :]
    out = accumulator * (1 / weight_sum)[:, None] * (1 / tl.load(mean_ptrs + 128)) + tl.load(mean_ptrs)
    position = first_row + tl.arange(0, QUERY_TILE_SIZE)
    num_valid_tokens, num_dense_tokens = tl.load(metadata_ptr), tl.load(metadata_ptr + 1)
    row = load_token_indices(order_ptr + head * num_blocks * 128, position, num_valid_tokens, num_dense_tokens)[:, None]
    out_ptrs = out_ptr + row.to(tl.int64) * (NUM_HEADS * 128) + head * 128 + column[None, :]
    tl.store(out_ptrs, tl.where(row < num_valid_tokens, out, 0.0), mask=row < num_tokens)


def attend(qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor, metadata: Tensor, config: AttentionConfig) -> Tensor:
    """Map `qkv` (tokens, 3 * heads * 128) to (tokens, heads * 128), including the per-head norm and RoPE."""
    num_tokens, head_dim = qkv.shape[0], KERNEL_HEAD_DIM
    num_heads = qkv.shape[1] // (3 * head_dim)
    # At least 2 for every length, because export specializes on a size of 1.
    num_blocks = num_tokens // KEY_BLOCK_SIZE + 2
    num_summary_tiles = num_blocks // POOL_SIZE + 1
    num_tiles = num_blocks + num_summary_tiles

    def allocate_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=qkv.device)

    # Slightly more than the tiles need: torch 2.11 cannot compile a descriptor whose size divides a dynamic length.
    num_rows = (num_heads + num_heads // POOL_SIZE + 1) * num_tokens + 5 * num_heads * KEY_BLOCK_SIZE
    q, k, v = (allocate_tensor(num_rows, head_dim, dtype=torch.int8) for _ in range(3))
    q_scales = allocate_tensor(num_heads * num_blocks * KEY_BLOCK_SIZE)
    scales = allocate_tensor(num_heads * num_tiles, 2)
    signs = make_hadamard_signs(qkv.device)
    q_pools, k_pools, v_pools = (
        allocate_tensor(num_heads, 2 * num_blocks, head_dim, dtype=signs.dtype) for _ in range(3)
    )
    summary_weights, summary_biases = torch.empty_like(q_scales), allocate_tensor(num_heads * 2 * num_blocks)
    lists = allocate_tensor(num_heads * 2 * num_blocks, num_tiles + 5, dtype=torch.int32)
    biases = allocate_tensor(num_heads * 2 * num_blocks * KEY_BLOCK_SIZE * (1 + num_summary_tiles), dtype=torch.float16)

    order, q_mean = compute_token_order(qkv, qk_norm, cos, sin, metadata, num_blocks, config.feature_stages)
    operands = AttentionOperands(q, k, v, q_scales, scales, num_blocks, num_tiles)
    regrouping = (order, q_mean, q_pools, k_pools, v_pools, summary_weights, summary_biases)
    statistics = quantize_qkv(qkv, qk_norm, cos, sin, signs, metadata, operands, num_blocks, regrouping)
    quantize_summaries_kernel[(num_heads, num_summary_tiles)](
        k_pools, v_pools, signs, k, v, scales, num_blocks, num_tiles, num_warps=8
    )
    scores = torch.bmm(q_pools, k_pools.transpose(1, 2))
    select_blocks_kernel[(2 * num_blocks, num_heads)](
        scores, summary_biases, metadata, lists, biases, num_blocks, num_tiles, maxnreg=128, num_warps=1
    )
    del scores
    inputs = (scales, statistics, metadata, lists, biases, order)
    return launch_attention(_h3_attend_kernel, qkv, operands, inputs, config)
