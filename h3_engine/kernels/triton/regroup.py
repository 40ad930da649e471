"""Kernels that order each head's sparse tokens by key similarity. `kernels.reference.regroup` defines the method.

No kernel uses an atomic or mixes heads, so a head's order is reproducible and the same on any number of ranks.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from h3_engine.kernels.operands import QKNorm
from h3_engine.kernels.reference import regroup as reference
from h3_engine.kernels.reference.attention import KERNEL_HEAD_DIM, KEY_BLOCK_SIZE, MAX_KEY_BLOCKS
from h3_engine.kernels.triton.quantize_qkv import load_head_factors, load_normed_head

NUM_FEATURES = tl.constexpr(reference.NUM_FEATURES)
MOMENT_SAMPLE_SIZE = tl.constexpr(reference.MOMENT_SAMPLE_SIZE)
SAMPLE_MULTIPLIER = tl.constexpr(reference.SAMPLE_MULTIPLIER)
NUM_SUBSPACE_ITERATIONS = tl.constexpr(reference.NUM_SUBSPACE_ITERATIONS)
NUM_SQUARINGS = tl.constexpr(reference.NUM_SQUARINGS)
MIN_RELATIVE_PIVOT = tl.constexpr(reference.MIN_RELATIVE_PIVOT)
MIN_DIVISOR = tl.constexpr(reference.MIN_DIVISOR)
# A node is cut by a histogram of its projections, not by sorting them. Tokens in one bin keep their order.
NUM_BINS = tl.constexpr(64)
BINS_PER_STD = tl.constexpr(12.0)
MAX_NODE_SAMPLE_SIZE = tl.constexpr(256)  # tokens that estimate a node's covariance
HEADS_PER_PROGRAM = 14
# The largest node size of each launch configuration, its tokens per loop iteration, and its warps.
SPLIT_CONFIGS = [(512, 128, 1), (4096, 512, 4), (MAX_KEY_BLOCKS * KEY_BLOCK_SIZE, 2048, 16)]


@triton.jit
def _compute_moments_kernel(
    qkv_ptr: tl.tensor,
    q_gain_ptr: tl.tensor,
    k_gain_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    q_mean_ptr: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Write the mean and the covariance of a head's sampled queries, or the second moment of its sampled keys."""
    head, is_key, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, 128)
    num_tokens = tl.maximum(tl.load(metadata_ptr), 1)
    first_token = tl.minimum(tl.load(metadata_ptr + 1), num_tokens - 1)
    gain_ptr = k_gain_ptr if is_key == 1 else q_gain_ptr
    moment, total = tl.zeros((128, 128), tl.float32), tl.zeros((128,), tl.float32)
    for start in tl.range(0, MOMENT_SAMPLE_SIZE, 128, num_stages=1):
        fraction = (start + tl.arange(0, 128)) * SAMPLE_MULTIPLIER & 0xFFFF
        row = first_token + (fraction.to(tl.int64) * (num_tokens - first_token) >> 16).to(tl.int32)
        factors = load_head_factors(gain_ptr, cos_ptr, sin_ptr, row, NUM_PAIRS)
        first, second = load_normed_head(
            qkv_ptr + (is_key * NUM_HEADS + head) * 128, row, factors, NUM_HEADS, NUM_PAIRS, EPS
        )
        x = tl.join(first, second).permute(0, 2, 1).reshape(128, 128).to(qkv_ptr.dtype.element_ty)
        moment, total = tl.dot(x.T, x, moment), total + tl.sum(x.to(tl.float32), axis=0)
    mean = tl.where(is_key == 1, 0.0, total / MOMENT_SAMPLE_SIZE)
    tl.store(q_mean_ptr + head * 128 + channel, mean, mask=is_key == 0)
    moment_ptrs = moments_ptr + ((head * 2 + is_key) * 128 + channel[:, None]) * 128 + channel[None, :]
    tl.store(moment_ptrs, moment / MOMENT_SAMPLE_SIZE - mean[:, None] * mean[None, :])


@triton.jit
def _apply_moment(moment_ptr: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Multiply a (128, 128) moment by `x` (128, NUM_FEATURES). All of it at once would exceed the shared memory."""
    quarters, product = x.reshape(4, 32, NUM_FEATURES), tl.zeros((128, NUM_FEATURES), tl.float32)
    for index in tl.range(4, num_stages=1):
        quarter = tl.sum(tl.where(tl.arange(0, 4)[:, None, None] == index, quarters, 0.0), axis=0)
        moment = tl.load(moment_ptr + tl.arange(0, 128)[:, None] * 128 + index * 32 + tl.arange(0, 32)[None, :])
        product = tl.dot(moment, quarter, product, input_precision="ieee")
    return product


@triton.jit
def _invert_cholesky_factor(gram: tl.tensor) -> tl.tensor:
    row_index, column_index = tl.arange(0, NUM_FEATURES)[:, None], tl.arange(0, NUM_FEATURES)[None, :]
    transform = tl.where(row_index == column_index, 1.0, 0.0)
    min_pivots = MIN_RELATIVE_PIVOT * tl.abs(tl.sum(gram * transform, axis=0, keep_dims=True)) + MIN_DIVISOR
    for index in range(NUM_FEATURES):
        row = tl.sum(tl.where((row_index == index) & (column_index >= index), gram, 0.0), axis=0, keep_dims=True)
        scale = tl.sum(tl.where((column_index == index) & (row > min_pivots), tl.rsqrt(tl.abs(row) + MIN_DIVISOR), 0.0))
        row *= scale
        gram -= tl.sum(tl.where(column_index == index, gram, 0.0), axis=1, keep_dims=True) * scale * row
        column = tl.sum(tl.where(column_index == index, transform, 0.0), axis=1, keep_dims=True) * scale
        transform = tl.where(column_index == index, column, transform - column * row)
    return transform


@triton.jit
def _compute_basis_kernel(moments_ptr: tl.tensor, metadata_ptr: tl.tensor, basis_ptr: tl.tensor) -> None:
    if tl.load(metadata_ptr + 1) < tl.load(metadata_ptr):
        head, channel, feature = tl.program_id(0), tl.arange(0, 128), tl.arange(0, NUM_FEATURES)[None, :]
        q_covariance_ptr = moments_ptr + head * (2 * 128 * 128)
        k_moment_ptr = q_covariance_ptr + 128 * 128
        energy = tl.load(q_covariance_ptr + channel * 129) * tl.load(k_moment_ptr + channel * 129)
        # The channel index in the low bits breaks ties.
        sort_key = energy.to(tl.int32, bitcast=True) & -128 | 127 - channel
        rank = tl.sum((sort_key[None, :] > sort_key[:, None]).to(tl.int32), axis=1)
        dual = tl.where(rank[:, None] == feature, 1.0, 0.0)
        basis = dual
        for _ in range(NUM_SUBSPACE_ITERATIONS):
            basis = _apply_moment(q_covariance_ptr, dual)
            transform = _invert_cholesky_factor(tl.dot(dual.T, basis, input_precision="ieee"))
            basis = tl.dot(basis, transform, input_precision="ieee")
            dual = _apply_moment(k_moment_ptr, basis)
            dual /= tl.maximum(tl.max(tl.abs(dual), axis=0, keep_dims=True), MIN_DIVISOR)
        tl.store(basis_ptr + (head * 128 + channel[:, None]) * NUM_FEATURES + feature, basis)


@triton.jit(do_not_specialize=["num_blocks"])
def _compute_features_kernel(
    qkv_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    basis_ptr: tl.tensor,
    features_ptr: tl.tensor,
    num_blocks: int,
    NUM_HEADS: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Project one block of keys on each head's basis, and store the results as unit vectors."""
    num_tokens, position = tl.load(metadata_ptr), tl.program_id(1) * 128 + tl.arange(0, 128)
    if tl.maximum(tl.program_id(1) * 128, tl.load(metadata_ptr + 1)) < num_tokens:
        row, feature = tl.minimum(position, num_tokens - 1), tl.arange(0, NUM_FEATURES)[None, :]
        factors = load_head_factors(gain_ptr, cos_ptr, sin_ptr, row, NUM_PAIRS)
        for step in tl.range(HEADS_PER_PROGRAM, num_stages=NUM_STAGES):
            head = tl.program_id(0) * HEADS_PER_PROGRAM + step
            first, second = load_normed_head(
                qkv_ptr + (NUM_HEADS + head) * 128, row, factors, NUM_HEADS, NUM_PAIRS, EPS
            )
            basis_ptrs = basis_ptr + (head * 128 + tl.arange(0, 64)[:, None]) * NUM_FEATURES + feature
            x = tl.dot(first.to(basis_ptr.dtype.element_ty), tl.load(basis_ptrs))
            x = tl.dot(second.to(basis_ptr.dtype.element_ty), tl.load(basis_ptrs + 64 * NUM_FEATURES), x)
            x *= tl.rsqrt(tl.sum(x * x, axis=1) + MIN_DIVISOR)[:, None]
            offsets = (head * num_blocks * 128 + position[:, None]) * NUM_FEATURES + feature
            tl.store(features_ptr + offsets, x)


@triton.jit
def _load_node_tokens(order_ptr: tl.tensor, position: tl.tensor, end: tl.tensor, is_root: tl.tensor) -> tl.tensor:
    """Return the tokens at `position`. The root's are in sequence order, and no launch has written them."""
    token = tl.load(order_ptr + position, mask=(position < end) & ~is_root, other=0)
    return tl.where(is_root, position, token)


@triton.jit
def _load_features(features_ptr: tl.tensor, token: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    offsets = token[:, None] * NUM_FEATURES + tl.arange(0, NUM_FEATURES)[None, :]
    return tl.load(features_ptr + offsets, mask=is_valid[:, None], other=0.0)


@triton.jit
def _find_principal_direction(features: tl.tensor, num_samples: tl.tensor) -> tuple:
    """Return a vector and an offset that map features to bins. Rows of `features` past `num_samples` are zero."""
    index = tl.arange(0, NUM_FEATURES)
    is_diagonal = index[:, None] == index[None, :]
    mean = tl.sum(features.to(tl.float32), axis=0) / num_samples
    covariance = tl.dot(features.T, features) / num_samples - mean[:, None] * mean[None, :]
    power = covariance
    for _ in range(NUM_SQUARINGS):
        normalized = (power / tl.maximum(tl.max(tl.abs(power)), MIN_DIVISOR)).to(tl.float16)
        power = tl.dot(normalized, normalized)
    largest = tl.argmax(tl.sum(tl.where(is_diagonal, power, 0.0), axis=0), axis=0)
    direction = tl.sum(tl.where(index[:, None] == largest, power, 0.0), axis=0)
    variance = tl.sum(covariance * direction[:, None] * direction[None, :])
    direction *= BINS_PER_STD * tl.rsqrt(tl.maximum(variance, 1e-9))
    return direction, NUM_BINS / 2 - tl.sum(mean * direction)


@triton.jit(do_not_specialize=["num_blocks", "node_size"])
def _split_nodes_kernel(
    features_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bins_ptr: tl.tensor,
    new_order_ptr: tl.tensor,
    num_blocks: int,
    node_size: int,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Reorder the sparse tokens of one aligned run of `node_size` positions so that each half holds similar keys."""
    node_size, head_offset = tl.cast(node_size, tl.int32), tl.program_id(1) * tl.cast(num_blocks, tl.int32) * 128
    features_ptr, bins_ptr = features_ptr + head_offset * NUM_FEATURES, bins_ptr + head_offset
    order_ptr, new_order_ptr = order_ptr + head_offset, new_order_ptr + head_offset
    num_tokens, node_start = tl.load(metadata_ptr), tl.program_id(0) * node_size
    start, end = tl.maximum(node_start, tl.load(metadata_ptr + 1)), tl.minimum(node_start + node_size, num_tokens)
    # The number of launches is fixed, so those above the root do nothing.
    if (start < end) & ((node_size // 2 < num_tokens) | (node_size == 128)):
        is_root, offset = num_tokens <= node_size, tl.arange(0, CHUNK_SIZE)
        SAMPLE_SIZE: tl.constexpr = min(CHUNK_SIZE, MAX_NODE_SAMPLE_SIZE)
        num_samples = tl.minimum(end - start, SAMPLE_SIZE)
        sample = start + tl.arange(0, SAMPLE_SIZE) * (end - start) // num_samples
        features = _load_features(features_ptr, _load_node_tokens(order_ptr, sample, end, is_root), sample < end)
        direction, bin_offset = _find_principal_direction(features, num_samples)

        histogram = tl.zeros((NUM_BINS,), tl.int32)
        for first in range(start, end, CHUNK_SIZE):
            position = first + offset
            token = _load_node_tokens(order_ptr, position, end, is_root)
            x = _load_features(features_ptr, token, position < end).to(tl.float32)
            projection = tl.sum(x * direction[None, :], axis=1) + bin_offset
            bins = tl.minimum(tl.maximum(projection.to(tl.int32), 0), NUM_BINS - 1)
            tl.store(bins_ptr + position, bins, mask=position < end)
            histogram += tl.histogram(tl.where(position < end, bins, NUM_BINS - 1), NUM_BINS)
        tl.debug_barrier()

        # A stable partition into the bins below the one at the node's middle, that bin, and the bins above it.
        is_below = tl.cumsum(histogram, 0) <= node_start + node_size // 2 - start
        cut_bin = tl.minimum(tl.sum(is_below.to(tl.int32)), NUM_BINS - 1)
        next_below = start
        next_equal = start + tl.sum(tl.where(tl.arange(0, NUM_BINS) < cut_bin, histogram, 0))
        next_above = start + tl.sum(tl.where(tl.arange(0, NUM_BINS) <= cut_bin, histogram, 0))
        for first in range(start, end, CHUNK_SIZE):
            position = first + offset
            stored_bins = tl.load(bins_ptr + position, mask=position < end, other=NUM_BINS)
            flags = tl.where(stored_bins < cut_bin, 1, tl.where(stored_bins == cut_bin, 1 << 16, 0))
            counts = tl.cumsum(flags, 0) - flags  # two 16-bit counts in one scan
            num_below, num_equal = counts & 0xFFFF, counts >> 16
            target = tl.where(
                stored_bins == cut_bin, next_equal + num_equal, next_above + offset - num_below - num_equal
            )
            target = tl.where(stored_bins < cut_bin, next_below + num_below, target)
            tl.store(new_order_ptr + target, _load_node_tokens(order_ptr, position, end, is_root), mask=position < end)
            totals = tl.sum(flags)
            next_below, next_equal = next_below + (totals & 0xFFFF), next_equal + (totals >> 16)
            next_above += CHUNK_SIZE - (totals & 0xFFFF) - (totals >> 16)


def compute_token_order(
    qkv: Tensor, qk_norm: QKNorm, cos: Tensor, sin: Tensor, metadata: Tensor, num_blocks: int, num_stages: int
) -> tuple[Tensor, Tensor]:
    """Return each head's order, int32 (heads * num_blocks * KEY_BLOCK_SIZE,), and its mean query (heads, 128).

    Only the positions of sparse tokens are written; see `load_token_indices`.
    """
    q_gain, k_gain, eps = qk_norm
    head_dim, num_pairs = KERNEL_HEAD_DIM, cos.shape[1]
    num_heads = qkv.shape[1] // (3 * head_dim)
    num_positions = num_heads * num_blocks * KEY_BLOCK_SIZE
    moments = qkv.new_empty(num_heads, 2, head_dim, head_dim, dtype=torch.float32)
    q_mean, basis = moments.new_empty(num_heads, head_dim), qkv.new_empty(num_heads, head_dim, reference.NUM_FEATURES)
    features = qkv.new_empty(num_positions * reference.NUM_FEATURES, dtype=torch.float16)
    _compute_moments_kernel[(num_heads, 2)](
        qkv, q_gain, k_gain, cos, sin, metadata, moments, q_mean, num_heads, num_pairs, eps, num_warps=8
    )
    _compute_basis_kernel[(num_heads,)](moments, metadata, basis, num_warps=8)
    heads_per_program = math.gcd(num_heads, HEADS_PER_PROGRAM)
    constants = (num_heads, heads_per_program, num_stages, num_pairs, eps)
    _compute_features_kernel[(num_heads // heads_per_program, num_blocks)](
        qkv, k_gain, cos, sin, metadata, basis, features, num_blocks, *constants, num_warps=8
    )

    order, node_size = metadata.new_empty(num_positions), MAX_KEY_BLOCKS * KEY_BLOCK_SIZE
    while node_size > reference.POOL_SIZE:
        _, chunk_size, num_warps = next(config for config in SPLIT_CONFIGS if node_size <= config[0])
        bins, new_order = qkv.new_empty(num_positions, dtype=torch.int8), metadata.new_empty(num_positions)
        _split_nodes_kernel[((qkv.shape[0] + node_size - 1) // node_size, num_heads)](
            features, metadata, order, bins, new_order, num_blocks, node_size, chunk_size, num_warps=num_warps
        )
        order, node_size = new_order, node_size // 2
    return order, q_mean
