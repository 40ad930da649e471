"""The video decoders' attention. `kernels.reference.window_attention` defines what these kernels compute."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.reference.window_attention import Segments

HEAD_DIM = 64
_KEY_TILE, _WINDOW_QUERY_TILE, _GROUP_QUERY_TILE = 64, 128, 16


@triton.jit
def _normalize_qk_kernel(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    qk_ptr: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
) -> None:
    """Normalize and rotate all query and key heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, 2 * NUM_HEADS)[:, None], tl.arange(0, HEAD_DIM)
    # NUM_PAIRS is a multiple of 8, so these indices come in aligned runs that can be loaded as vectors.
    pair = tl.max_contiguous(tl.multiple_of(channel % NUM_PAIRS, 8), 8)
    partner = tl.max_contiguous(tl.multiple_of(tl.where(channel < NUM_PAIRS, channel + NUM_PAIRS, pair), 8), 8)
    head_ptrs = qkv_ptr + token * (3 * NUM_HEADS * HEAD_DIM) + head * HEAD_DIM
    x = tl.load(head_ptrs + channel[None, :]).to(tl.float32)
    partner_x = tl.load(head_ptrs + partner[None, :]).to(tl.float32)
    is_rotated = channel < 2 * NUM_PAIRS
    cos = tl.where(is_rotated, tl.load(cos_ptr + token * NUM_PAIRS + pair), 1.0)
    sin = tl.where(is_rotated, tl.load(sin_ptr + token * NUM_PAIRS + pair), 0.0)
    rotated = x * cos[None, :] + partner_x * tl.where(channel < NUM_PAIRS, -sin, sin)[None, :]
    scale = tl.rsqrt(tl.sum(x * x, axis=1) / HEAD_DIM + EPS)[:, None] * tl.where(head < NUM_HEADS, QUERY_SCALE, 1.0)
    output_ptrs = qk_ptr + token * (2 * NUM_HEADS * HEAD_DIM) + head * HEAD_DIM + channel[None, :]
    tl.store(output_ptrs, (rotated * scale).to(qk_ptr.dtype.element_ty))


@triton.jit(do_not_specialize=["max_keys"])
def _attend_segments_kernel(
    qk_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    output_ptr: tl.tensor,
    max_keys: int,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attend with one tile of queries of one head. Tokens are gathered and scattered by index, without copies.

    Q and K have unit RMS, so scores lie within +-sqrt(HEAD_DIM) and the softmax needs no running maximum.
    """
    WIDTH: tl.constexpr = NUM_HEADS * HEAD_DIM
    segment, first_query = tl.program_id(2), tl.program_id(0) * BLOCK_M
    num_queries, num_keys = tl.load(counts_ptr + 2 * segment), tl.load(counts_ptr + 2 * segment + 1)
    if first_query < num_queries:
        segment_ptr = indices_ptr + segment * max_keys
        channel = (tl.program_id(1) * HEAD_DIM + tl.arange(0, HEAD_DIM))[None, :]
        query = first_query + tl.arange(0, BLOCK_M)
        query_token = tl.load(segment_ptr + query, mask=query < num_queries, other=0).to(tl.int64)[:, None]
        q = tl.load(qk_ptr + query_token * (2 * WIDTH) + channel)
        accumulator, weight_sum = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        for start in range(0, num_keys, BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            token = tl.load(segment_ptr + key, mask=key < num_keys, other=0).to(tl.int64)[:, None]
            k = tl.load(qk_ptr + WIDTH + token * (2 * WIDTH) + channel, mask=key[:, None] < num_keys, other=0.0)
            v = tl.load(qkv_ptr + 2 * WIDTH + token * (3 * WIDTH) + channel, mask=key[:, None] < num_keys, other=0.0)
            weights = tl.exp2(tl.dot(q, k.T))
            weight_sum += tl.sum(weights, axis=1)
            accumulator = tl.dot(weights.to(v.dtype), v, accumulator)
        weight_sum -= tl.cdiv(num_keys, BLOCK_N) * BLOCK_N - num_keys  # each zero key of the last tile has weight 1
        output = (accumulator / weight_sum[:, None]).to(output_ptr.dtype.element_ty)
        tl.store(output_ptr + query_token * WIDTH + channel, output, mask=query[:, None] < num_queries)


def has_kernel(qkv: Tensor, cos: Tensor) -> bool:
    num_heads, head_dim = qkv.shape[-2:]
    has_supported_shape = head_dim == HEAD_DIM and num_heads & (num_heads - 1) == 0 and cos.shape[1] % 8 == 0
    return has_supported_shape and qkv.dtype != torch.float32


def attend_tiles(qkv: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    """Treat each tile of `qkv` (tiles, tokens, 3, heads, HEAD_DIM) as a window."""
    num_tiles, num_tokens = qkv.shape[:2]
    indices = torch.arange(num_tiles * num_tokens, dtype=torch.int32, device=qkv.device).view(num_tiles, num_tokens)
    tiles = Segments(indices, indices.new_full((num_tiles, 2), num_tokens))
    return attend_windows(qkv.flatten(0, 1), cos.repeat(num_tiles, 1), sin.repeat(num_tiles, 1), eps, tiles, None)


def attend_windows(
    qkv: Tensor, cos: Tensor, sin: Tensor, eps: float, windows: Segments, groups: Segments | None
) -> Tensor:
    num_tokens, _, num_heads, _ = qkv.shape
    qk, output = qkv.new_empty(num_tokens, 2 * num_heads * HEAD_DIM), qkv.new_empty(num_tokens, num_heads * HEAD_DIM)
    _normalize_qk_kernel[(num_tokens,)](
        qkv,
        cos,
        sin,
        qk,
        NUM_HEADS=num_heads,
        HEAD_DIM=HEAD_DIM,
        NUM_PAIRS=cos.shape[1],
        EPS=eps,
        QUERY_SCALE=math.log2(math.e) / math.sqrt(HEAD_DIM),
        num_warps=4,
    )
    num_window_tiles = (windows.token_indices.shape[1] + _WINDOW_QUERY_TILE - 1) // _WINDOW_QUERY_TILE
    launches = [] if groups is None else [(groups, 1, _GROUP_QUERY_TILE, 2 * _KEY_TILE, 4)]
    launches.append((windows, num_window_tiles, _WINDOW_QUERY_TILE, _KEY_TILE, 8))
    for (indices, counts), num_tiles, query_tile, key_tile, num_warps in launches:
        _attend_segments_kernel[(num_tiles, num_heads, indices.shape[0])](
            qk,
            qkv,
            indices,
            counts,
            output,
            indices.shape[1],
            NUM_HEADS=num_heads,
            HEAD_DIM=HEAD_DIM,
            BLOCK_M=query_tile,
            BLOCK_N=key_tile,
            num_warps=num_warps,
            num_stages=5,  # the pipeline splits them between the indices and the tokens, so K and V are 2 tiles ahead
        )
    return output
