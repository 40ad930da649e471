"""What the 8-bit attention of clips and of streams share: the launch, and the loop over one tile of keys."""

import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.configs import AttentionConfig
from h3_engine.kernels.reference.attention import KERNEL_HEAD_DIM, KEY_BLOCK_SIZE
from h3_engine.kernels.reference.regroup import POOL_SIZE
from h3_engine.kernels.triton.common import INTERPRETED, make_tile_source, round_to_int8
from h3_engine.kernels.triton.quantize_qkv import AttentionOperands

QUERY_TILE_SIZE = tl.constexpr(POOL_SIZE)  # queries per program
LOG2_127 = tl.constexpr(6.98868)
MAX_LOGIT_RANGE = tl.constexpr(30.0)  # in base 2; a tile this far below a query's maximum is negligible


@triton.jit
def load_rows(source: tl.tensor, first_row: tl.tensor, NUM_ROWS: tl.constexpr, USE_TMA: tl.constexpr) -> tl.tensor:
    """Load consecutive rows of 128 bytes from a `make_tile_source`."""
    if USE_TMA:
        rows = source.load([first_row, 0])
    else:
        offsets = tl.arange(0, NUM_ROWS)[:, None] * 128 + tl.arange(0, 128)[None, :]
        rows = tl.load(source + tl.cast(first_row, tl.int64) * 128 + offsets)
    return rows


@triton.jit
def _multiply_by_tile(
    x: tl.tensor, source: tl.tensor, tile: tl.tensor, TILE_ROWS: tl.constexpr, USE_TMA: tl.constexpr
) -> tl.tensor:
    """Return `x @ tile.T` in int32, with one matmul for each `TILE_ROWS` (128 or 64) of the tile."""
    product = tl.dot(x, load_rows(source, tile * 128, TILE_ROWS, USE_TMA).T, out_dtype=tl.int32)
    if TILE_ROWS == 64:
        second = tl.dot(x, load_rows(source, tile * 128 + 64, TILE_ROWS, USE_TMA).T, out_dtype=tl.int32)
        product = tl.join(product, second).permute(0, 2, 1).reshape(QUERY_TILE_SIZE, 128)
    return product


@triton.jit
def _round_weights(weights: tl.tensor, TILE_ROWS: tl.constexpr) -> tl.tensor:
    """Round to int8, in the column order of a V tile. `round_to_int8` is faster only as part of an FMA."""
    weights = weights.reshape(QUERY_TILE_SIZE, 8, 2, 4, 2).permute(0, 1, 3, 2, 4)
    if INTERPRETED:
        rounded = round_to_int8(weights).reshape(QUERY_TILE_SIZE, 128)
    else:
        # Two machine instructions round and pack the four weights of an operand register. Unpacking compiles to none.
        even, odd = weights.split()
        packed = tl.inline_asm_elementwise(
            "{.reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 c, $2; cvt.rni.s32.f32 b, $3; "
            "cvt.rni.s32.f32 d, $4; cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c;}",
            "=r,f,f,f,f",
            even.split() + odd.split(),
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
        unpacked = tl.join(tl.join(packed, packed >> 16), tl.join(packed >> 8, packed >> 24))
        rounded = unpacked.to(tl.int8).reshape(QUERY_TILE_SIZE, 128)
        if TILE_ROWS == 64:  # an impure copy hides the joins, for which Triton would choose a slow `mma.sync` layout
            rounded = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [rounded], tl.int8, is_pure=False, pack=4)
    return rounded


@triton.jit
def compute_tile_scores(
    q: tl.tensor,
    k_source: tl.tensor,
    scales_ptr: tl.tensor,
    tile: tl.tensor,
    TILE_ROWS: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tuple:
    """Return the int32 dot products of `q` with a tile's keys, and the tile's K scale and V log scale.

    Triton issues a loop's loads at the end of the previous iteration, unless `wgmma_schedule` moves them. So each
    iteration ends with the next tile's scores and starts with their softmax, which hides the latency of K and V.
    """
    k_scale, v_log_scale = tl.load(scales_ptr + 2 * tile), tl.load(scales_ptr + 2 * tile + 1)
    return _multiply_by_tile(q, k_source, tile, TILE_ROWS, USE_TMA), k_scale, v_log_scale


@triton.jit
def accumulate_tile(
    state: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    logit_bias: tl.tensor,
    v_source: tl.tensor,
    tile: tl.tensor,
    v_log_scale: tl.tensor,
    TILE_ROWS: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tuple:
    """Run one step of the online softmax, with base-2 logits `scores * scale + logit_bias`.

    Each tile's weights are scaled to span 0 to 127, since relative to the running maximum most would round to zero. The
    accumulator is rescaled to the tile's units, which takes one operation per element; the reverse would take two.
    """
    accumulator, weight_sum, row_max, log_scale = state  # both sums are in units of 2 ** log_scale
    tile_max = tl.max(scores, axis=1).to(tl.float32) * scale + logit_bias
    row_max = tl.maximum(row_max, tile_max)
    full_scale_logit = tl.maximum(tile_max, row_max - MAX_LOGIT_RANGE)  # the logit whose weight is 127
    weights = tl.exp2(scores.to(tl.float32) * scale[:, None] - (full_scale_logit - logit_bias - LOG2_127)[:, None])
    new_log_scale = full_scale_logit + v_log_scale
    rescale = tl.exp2(log_scale - new_log_scale)
    # Summing the rounded weights would save 2% of the time, and up to double the error on real activations.
    weight_sum = weight_sum * rescale + tl.sum(weights, axis=1) * tl.exp2(-v_log_scale)
    rounded = _round_weights(weights, TILE_ROWS)
    accumulator *= rescale[:, None]
    accumulator += _multiply_by_tile(rounded, v_source, tile, TILE_ROWS, USE_TMA).to(tl.float32)
    return accumulator, weight_sum, row_max, new_log_scale


def launch_attention(
    kernel: triton.JITFunction,
    qkv: Tensor,
    operands: AttentionOperands,
    inputs: tuple[Tensor, ...],
    config: AttentionConfig,
) -> Tensor:
    """Run `kernel` once per head and pool of queries. It takes `inputs` between the Q scales and the output."""
    num_tokens, num_heads = qkv.shape[0], qkv.shape[1] // (3 * KERNEL_HEAD_DIM)
    out = qkv.new_empty(num_tokens, num_heads * KERNEL_HEAD_DIM)
    kernel[(num_heads * ((num_tokens + POOL_SIZE - 1) // POOL_SIZE),)](
        make_tile_source(operands.q, [POOL_SIZE, KERNEL_HEAD_DIM], config.use_tma),
        make_tile_source(operands.k, [config.tile_rows, KERNEL_HEAD_DIM], config.use_tma),
        make_tile_source(operands.v, [config.tile_rows, KEY_BLOCK_SIZE], config.use_tma),
        operands.q_scales,
        *inputs,
        out,
        num_tokens,
        operands.num_blocks,
        operands.num_tiles,
        NUM_HEADS=num_heads,
        TILE_ROWS=config.tile_rows,
        USE_TMA=config.use_tma,
        maxnreg=config.max_registers,
        num_stages=config.num_stages,
    )
    return out
