"""The Hadamard-rotated int8 linear. `kernels.reference.linear` defines what these kernels compute."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.configs import GemmConfig
from h3_engine.kernels.operands import LORA_RANK_ALIGNMENT, LoraOperand, Norm, Residual
from h3_engine.kernels.reference.hadamard import GROUP_SIZE
from h3_engine.kernels.triton.common import (
    MIN_AMAX,
    load_hadamard_signs,
    make_hadamard_signs,
    make_tile_source,
    round_to_int8,
)


@triton.jit(do_not_specialize=["num_rows"])
def _quantize_rows_kernel(
    x_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    index_ptr: tl.tensor,
    signs_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    num_rows: int,
    IN_FEATURES: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    ROWS_PER_PROGRAM: tl.constexpr,
    EPS: tl.constexpr,
    HAS_NORM: tl.constexpr,
    HAS_SHIFT: tl.constexpr,
    HAS_INDEX: tl.constexpr,
) -> None:
    """Normalize, rotate and quantize consecutive rows in one pass, prefetching the next row."""
    # H256 is H4 across the quarters of a group, in registers, and H64 within each quarter, on the tensor cores.
    group = tl.arange(0, NUM_GROUPS)
    if IN_FEATURES % 1024 == 0:  # one more H4, across four groups: those whose matmul outputs are in the same threads
        group = (group % (NUM_GROUPS // 2) // 4 * 2 + group % 2) * 4 + group // (NUM_GROUPS // 2) * 2 + group // 2 % 2
    channel = group[:, None, None] * 256 + tl.arange(0, 4)[:, None] * 64 + tl.arange(0, 64)
    in_bounds, signs = channel < IN_FEATURES, load_hadamard_signs(signs_ptr)
    first = tl.program_id(0).to(tl.int64) * ROWS_PER_PROGRAM
    end = tl.minimum(first + ROWS_PER_PROGRAM, num_rows)
    next_x = tl.load(x_ptr + first * IN_FEATURES + channel, mask=in_bounds, other=0.0)
    for row in tl.range(first, end, num_stages=1):
        x = next_x.to(tl.float32)
        next_x = tl.load(x_ptr + (row + 1) * IN_FEATURES + channel, mask=in_bounds & (row + 1 < end), other=0.0)
        if HAS_NORM:
            table_offset = tl.load(index_ptr + row) * IN_FEATURES if HAS_INDEX else 0
            x *= tl.rsqrt(tl.sum(x * x) / IN_FEATURES + EPS)
            x *= tl.load(gain_ptr + table_offset + channel, mask=in_bounds, other=0.0)
            if HAS_SHIFT:
                x += tl.load(shift_ptr + table_offset + channel, mask=in_bounds, other=0.0)
        x = (0.5 * tl.sum(x, axis=1)[:, None] - x).to(signs.dtype).reshape(4 * NUM_GROUPS, 64)
        rotated = tl.dot(x, signs)  # scaled by 8
        if IN_FEATURES % 1024 == 0:
            wide = rotated.reshape(2, NUM_GROUPS // 8, 2, 8, 64)
            wide = 0.5 * tl.sum(tl.sum(wide, axis=0, keep_dims=True), axis=2, keep_dims=True) - wide
            rotated = wide.reshape(4 * NUM_GROUPS, 64)
        amax = tl.maximum(tl.max(tl.abs(rotated)), MIN_AMAX, propagate_nan=tl.PropagateNan.ALL)
        values = round_to_int8(rotated * (127 / amax)).reshape(NUM_GROUPS, 4, 64)
        tl.store(values_ptr + row * IN_FEATURES + channel, values, mask=in_bounds)
        tl.store(scale_ptr + row, amax / (127 * 8))


def quantize_rows(x: Tensor, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    num_rows, in_features = x.shape
    values = torch.empty(num_rows, in_features, dtype=torch.int8, device=x.device)
    scale = torch.empty(num_rows, dtype=torch.float32, device=x.device)
    eps, gain, shift, index = (0.0, None, None, None) if norm is None else norm
    num_groups, rows_per_program = 8, 8
    while num_groups * GROUP_SIZE < in_features:
        num_groups *= 2
    _quantize_rows_kernel[((num_rows + rows_per_program - 1) // rows_per_program,)](
        x,
        _fill_missing_operand(gain, x),
        _fill_missing_operand(shift, x),
        _fill_missing_operand(index, x),
        make_hadamard_signs(x.device),
        values,
        scale,
        num_rows,
        IN_FEATURES=in_features,
        NUM_GROUPS=num_groups,
        ROWS_PER_PROGRAM=rows_per_program,
        EPS=eps,
        HAS_NORM=norm is not None,
        HAS_SHIFT=shift is not None,
        HAS_INDEX=index is not None,
        num_warps=num_groups // 8,
    )
    return values, scale


@triton.jit
def _load_rows(
    source: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    num_rows: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tl.tensor:
    """Load a tile from a `make_tile_source`. Rows from `num_rows` on have unspecified values."""
    if USE_TMA:
        tile = source.load([first_row, first_column])
    else:
        row = tl.minimum(tl.arange(0, BLOCK_ROWS), (num_rows - 1 - first_row).to(tl.int32))
        offsets = row[:, None] * ROW_STRIDE + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(source + first_row.to(tl.int64) * ROW_STRIDE + first_column + offsets)
    return tile


@triton.jit(do_not_specialize=["num_rows", "num_rank_tiles"])
def _lora_down_kernel(
    x_source: tl.tensor,
    a_source: tl.tensor,
    rank_ptr: tl.tensor,
    b_ptr: tl.tensor,
    gain_index_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: int,
    num_rank_tiles: int,
    HAS_GAINS: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    B_STRIDE: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    A_OFFSET: tl.constexpr,
    A_STRIDE: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    RANK_TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> None:
    """Compute `x @ a.T` as (num_rows, NUM_SPLITS, num_rank_tiles * RANK_TILE), without the scales of `x`."""
    split_index = tl.program_id(0) % NUM_SPLITS
    first_rank = tl.program_id(0) // NUM_SPLITS * RANK_TILE
    first_row = tl.program_id(1) * RANK_TILE
    if first_rank < tl.load(rank_ptr):
        accumulator = tl.zeros((RANK_TILE, RANK_TILE), tl.int32)
        first, rank_end = A_OFFSET + split_index * IN_FEATURES, first_rank + RANK_TILE
        # Two tiles per iteration, because AOTInductor cannot create a descriptor that is over 128 bytes wide.
        for start in range(0, IN_FEATURES, 2 * BLOCK_K):
            x = _load_rows(x_source, first_row, start, num_rows, IN_FEATURES, RANK_TILE, BLOCK_K, USE_TMA)
            a = _load_rows(a_source, first_rank, first + start, rank_end, A_STRIDE, RANK_TILE, BLOCK_K, USE_TMA)
            middle = start + BLOCK_K
            next_x = _load_rows(x_source, first_row, middle, num_rows, IN_FEATURES, RANK_TILE, BLOCK_K, USE_TMA)
            next_a = _load_rows(a_source, first_rank, first + middle, rank_end, A_STRIDE, RANK_TILE, BLOCK_K, USE_TMA)
            accumulator = tl.dot(x, a.T, accumulator, out_dtype=tl.int32)
            accumulator = tl.dot(next_x, next_a.T, accumulator, out_dtype=tl.int32)
        row = first_row.to(tl.int64) + tl.arange(0, RANK_TILE)[:, None]
        row_ptrs = out_ptr + (row * NUM_SPLITS + split_index) * num_rank_tiles * RANK_TILE + first_rank
        out_ptrs = row_ptrs + tl.arange(0, RANK_TILE)[None, :]
        lora_down = accumulator.to(tl.float32)
        if HAS_GAINS:
            gain_index = tl.load(gain_index_ptr + row, mask=row < num_rows, other=0)
            rank = first_rank + tl.arange(0, RANK_TILE)[None, :]
            gain_ptrs = b_ptr + rank * B_STRIDE + GAIN_OFFSET + 2 * split_index
            lora_down *= tl.where(gain_index == 0, tl.load(gain_ptrs), tl.load(gain_ptrs + 1)).to(tl.float32)
        tl.store(out_ptrs, lora_down, mask=row < num_rows)


def project_lora_down(x: Tensor, lora: LoraOperand, config: GemmConfig) -> Tensor:
    """Apply the LoRA's A matrices. The output tiles are small, so that a stream's chunk occupies every SM too."""
    num_rows, in_features = x.shape
    a_offset, _, num_splits = lora.columns
    num_rank_tiles = _count_rank_tiles(lora)
    lora_down = torch.empty(
        num_rows, num_splits * num_rank_tiles * LORA_RANK_ALIGNMENT, dtype=lora.b.dtype, device=x.device
    )
    operands = [
        make_tile_source(matrix, [LORA_RANK_ALIGNMENT, config.block_k], config.use_tma) for matrix in (x, lora.a)
    ]
    # The grid is empty at EMPTY_LORA_RANK.
    grid = (
        num_splits * (lora.b.shape[0] // LORA_RANK_ALIGNMENT),
        (num_rows + LORA_RANK_ALIGNMENT - 1) // LORA_RANK_ALIGNMENT,
    )
    gain_offset, gain_index = lora.gains or (0, lora.rank)  # the rank is a placeholder
    gain_layout = (lora.gains is not None, gain_offset, lora.b.shape[1])
    tile_layout = (LORA_RANK_ALIGNMENT, config.block_k, config.use_tma)
    sizes = (*gain_layout, in_features, a_offset, lora.a.shape[1], num_splits, *tile_layout)
    _lora_down_kernel[grid](
        *operands,
        lora.rank,
        lora.b,
        gain_index,
        lora_down,
        num_rows,
        num_rank_tiles,
        *sizes,
        num_stages=config.num_stages,
    )
    return lora_down


def _count_rank_tiles(lora: LoraOperand) -> int:
    return (lora.b.shape[0] + LORA_RANK_ALIGNMENT - 1) // LORA_RANK_ALIGNMENT


@triton.jit(do_not_specialize=["num_rows", "num_rank_tiles"])
def _h3_gemm_kernel(
    x_source: tl.tensor,
    weight_source: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    index_ptr: tl.tensor,
    lora_down_ptr: tl.tensor,
    b_ptr: tl.tensor,
    rank_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: int,
    num_rank_tiles: int,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,  # after SwiGLU
    NUM_HALVES: tl.constexpr,  # 2 for SwiGLU: a tile then holds values and their gates
    HAS_BIAS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    HAS_GATE: tl.constexpr,
    HAS_INDEX: tl.constexpr,
    LORA_SPLITS: tl.constexpr,
    LORA_STAGES: tl.constexpr,
    B_OFFSET: tl.constexpr,
    B_STRIDE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> None:
    OUT_BLOCK_N: tl.constexpr = BLOCK_N // NUM_HALVES
    # Tiles are ordered column-major within bands of 2,048 rows, so concurrent ones share operands in the L2 cache.
    BAND_TILES: tl.constexpr = 2048 // BLOCK_M
    band = tl.program_id(0) // (BAND_TILES * (OUT_FEATURES // OUT_BLOCK_N))
    index_in_band = tl.program_id(0) % (BAND_TILES * (OUT_FEATURES // OUT_BLOCK_N))
    band_height = tl.minimum(tl.cdiv(tl.cast(num_rows, tl.int32), BLOCK_M) - band * BAND_TILES, BAND_TILES)
    first_row = (band * BAND_TILES + index_in_band % band_height) * BLOCK_M
    first_column = index_in_band // band_height * OUT_BLOCK_N

    column = first_column + tl.arange(0, BLOCK_N) % OUT_BLOCK_N + tl.arange(0, BLOCK_N) // OUT_BLOCK_N * OUT_FEATURES
    column = tl.max_contiguous(tl.multiple_of(column, OUT_BLOCK_N), OUT_BLOCK_N)

    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, IN_FEATURES, BLOCK_K):  # `wgmma_schedule` overlaps these steps
        if USE_TMA:
            weight = weight_source.load([0, first_column, start]).reshape(BLOCK_N, BLOCK_K)
        else:
            weight = tl.load(weight_source + start + (column[:, None] * IN_FEATURES + tl.arange(0, BLOCK_K)[None, :]))
        x = _load_rows(x_source, first_row, start, num_rows, IN_FEATURES, BLOCK_M, BLOCK_K, USE_TMA)
        accumulator = tl.dot(x, weight.T, accumulator, out_dtype=tl.int32)

    # Offsets within a tile fit 32 bits; `tile_offset` overflows them from about 75,000 rows.
    last_row = (num_rows - 1 - first_row).to(tl.int32)
    row = tl.minimum(tl.arange(0, BLOCK_M), last_row)
    tile_offset = first_row.to(tl.int64) * OUT_FEATURES + first_column
    out = accumulator.to(tl.float32) * tl.load(weight_scale_ptr + column)[None, :]
    if LORA_SPLITS and tl.load(rank_ptr) > 0:  # an empty loop would still run its prologue
        split_index = first_column // (OUT_FEATURES // LORA_SPLITS)
        lora_down_ptrs = (
            lora_down_ptr + ((first_row + row[:, None]) * LORA_SPLITS + split_index) * num_rank_tiles * RANK_TILE
        )
        for first_rank in tl.range(0, tl.load(rank_ptr), RANK_TILE, num_stages=LORA_STAGES):
            rank = first_rank + tl.arange(0, RANK_TILE)
            b = tl.load(b_ptr + B_OFFSET + rank[:, None] * B_STRIDE + column[None, :])
            out = tl.dot(tl.load(lora_down_ptrs + rank[None, :]), b, out)
    out *= tl.load(x_scale_ptr + first_row + row)[:, None]
    if HAS_BIAS:
        out += tl.load(bias_ptr + column)[None, :]
    if NUM_HALVES == 2:
        value, gate = out.reshape(BLOCK_M, 2, OUT_BLOCK_N).permute(0, 2, 1).split()
        sqrt_sigmoid = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * gate))  # avoids a division
        out = (value * sqrt_sigmoid) * (gate * sqrt_sigmoid)

    out, in_bounds = out.to(out_ptr.dtype.element_ty), tl.arange(0, BLOCK_M)[:, None] <= last_row
    # A whole tile of the float32 residual would not fit in the registers beside the output.
    NUM_PARTS: tl.constexpr = 2 if HAS_RESIDUAL else 1
    parts = out.reshape(BLOCK_M, 2, OUT_BLOCK_N // 2).permute(0, 2, 1).split() if NUM_PARTS == 2 else (out,)
    for index in tl.static_range(NUM_PARTS):
        part, part_column = parts[index], tl.arange(0, OUT_BLOCK_N // NUM_PARTS) + index * (OUT_BLOCK_N // NUM_PARTS)
        offsets = tl.arange(0, BLOCK_M)[:, None] * OUT_FEATURES + part_column[None, :]
        if HAS_RESIDUAL:
            part = part.to(tl.float32)
            if HAS_GATE:
                table_offset = tl.load(index_ptr + first_row + row)[:, None] * OUT_FEATURES if HAS_INDEX else 0
                part *= tl.load(gate_ptr + first_column + (table_offset + part_column[None, :]))
            part += tl.load(residual_ptr + tile_offset + offsets, mask=in_bounds)
        tl.store(out_ptr + tile_offset + offsets, part, mask=in_bounds)


def int8_gemm(
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    residual: Residual | None,
    lora: LoraOperand | None,
    dtype: torch.dtype,
    config: GemmConfig,
) -> Tensor:
    num_rows, in_features = x.shape
    num_halves, out_features, _ = weight.shape
    hidden, gate, index = (None, None, None) if residual is None else residual
    out = torch.empty(num_rows, out_features, dtype=dtype if hidden is None else hidden.dtype, device=x.device)

    lora_down = b = rank = x_scale  # placeholders
    num_rank_tiles = b_stride = b_offset = num_splits = 0
    if lora is not None:
        lora_down, b, rank = project_lora_down(x, lora, config), lora.b, lora.rank
        num_rank_tiles, b_stride, (_, b_offset, num_splits) = _count_rank_tiles(lora), b.shape[1], lora.columns

    out_block_n = config.block_n // num_halves
    _h3_gemm_kernel[((num_rows + config.block_m - 1) // config.block_m * (out_features // out_block_n),)](
        make_tile_source(x, [config.block_m, config.block_k], config.use_tma),
        make_tile_source(weight, [num_halves, out_block_n, config.block_k], config.use_tma),
        x_scale,
        weight_scale,
        _fill_missing_operand(bias, x_scale),
        _fill_missing_operand(hidden, x_scale),
        _fill_missing_operand(gate, x_scale),
        _fill_missing_operand(index, x_scale),
        lora_down,
        b,
        rank,
        out,
        num_rows,
        num_rank_tiles,
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        NUM_HALVES=num_halves,
        HAS_BIAS=bias is not None,
        HAS_RESIDUAL=hidden is not None,
        HAS_GATE=gate is not None,
        HAS_INDEX=index is not None,
        LORA_SPLITS=num_splits,
        LORA_STAGES=config.num_stages - 1,
        B_OFFSET=b_offset,
        B_STRIDE=b_stride,
        RANK_TILE=LORA_RANK_ALIGNMENT,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        USE_TMA=config.use_tma,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    return out


def _fill_missing_operand(operand: Tensor | None, placeholder: Tensor) -> Tensor:
    """An exported kernel needs a tensor for every pointer argument, including those that it never reads."""
    return placeholder if operand is None else operand
