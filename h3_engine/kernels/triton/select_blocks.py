"""The kernel that chooses the key blocks of each pool of queries, as `kernels.reference.attention.select_blocks` does.

A pool's list holds its tile count, its count of unbiased tiles, and the tile indices. The biased tiles come last: the
last block, then the summaries. Each of their keys has a base-2 logit bias, which is -inf if the pool must ignore it.
"""

import triton
import triton.language as tl

from h3_engine.kernels.triton.quantize_qkv import LOGIT_SCALE

MASKED_SCORE = tl.constexpr(-1e30)


@triton.jit
def _score_blocks(scores_ptr: tl.tensor, summary_biases_ptr: tl.tensor, block: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the mean query's base-2 log-sum-exp over the two summaries of each block."""
    summary = 2 * block[:, None] + tl.arange(0, 2)[None, :]
    # The pools are stored as sums and differences of halves, which doubles their dot products.
    logits = tl.load(scores_ptr + summary, mask=mask[:, None], other=0.0).to(tl.float32) * (LOGIT_SCALE / 2)
    first, second = (logits + tl.load(summary_biases_ptr + summary, mask=mask[:, None], other=0.0)).split()
    return tl.where(mask, tl.maximum(first, second) + tl.log2(1 + tl.exp2(-tl.abs(first - second))), MASKED_SCORE)


@triton.jit
def _find_threshold(
    scores_ptr: tl.tensor,
    summary_biases_ptr: tl.tensor,
    first_block: tl.tensor,
    num_candidates: tl.tensor,
    top_k: tl.tensor,
    MAX_CANDIDATES: tl.constexpr,
) -> tl.tensor:
    """Return a score that the best `top_k` candidates reach. Scores that 24 bisections do not separate all reach it."""
    index = tl.arange(0, MAX_CANDIDATES)
    score = _score_blocks(scores_ptr, summary_biases_ptr, first_block + index, index < num_candidates)
    threshold, high = tl.min(tl.where(index < num_candidates, score, -MASKED_SCORE)) - 1, tl.max(score)
    num_kept, num_bisections = num_candidates, 0
    while (num_kept > top_k) & (num_bisections < 24):
        middle = (threshold + high) / 2
        num_above = tl.sum((score >= middle).to(tl.int32))
        has_enough = num_above >= top_k
        threshold, num_kept = tl.where(has_enough, middle, threshold), tl.where(has_enough, num_above, num_kept)
        high, num_bisections = tl.where(has_enough, high, middle), num_bisections + 1
    return threshold


@triton.jit(do_not_specialize=["num_blocks", "num_tiles"])
def select_blocks_kernel(
    scores_ptr: tl.tensor,
    summary_biases_ptr: tl.tensor,
    metadata_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    num_blocks: int,
    num_tiles: int,
    maxnreg: tl.constexpr,  # otherwise the longest sequences would limit the occupancy of every case
) -> None:
    """Write the list and the biases of one pool. `scores_ptr` holds its mean's dot product with each summary key."""
    pool = tl.program_id(0)
    head_pool = (tl.program_id(1) * 2 * num_blocks + pool).to(tl.int64)
    scores_ptr, list_ptr = scores_ptr + head_pool * 2 * num_blocks, lists_ptr + head_pool * (num_tiles + 5)
    summary_biases_ptr += tl.program_id(1) * 2 * num_blocks
    biases_ptr += head_pool * 128 * (1 + num_tiles - num_blocks)
    num_tokens, num_dense_tokens = tl.load(metadata_ptr), tl.load(metadata_ptr + 1)
    last_block = tl.maximum(num_tokens - 1, 0) // 128
    first_candidate = tl.where(pool * 64 < num_dense_tokens, last_block, tl.cdiv(num_dense_tokens, 128))
    num_candidates = last_block - first_candidate
    arguments = (scores_ptr, summary_biases_ptr, first_candidate, num_candidates, tl.load(metadata_ptr + 2))
    if num_candidates <= 512:
        threshold = _find_threshold(*arguments, 512)
    elif num_candidates <= 1024:
        threshold = _find_threshold(*arguments, 1024)
    else:
        threshold = _find_threshold(*arguments, 2048)

    count = 0
    for first_block in range(0, last_block, 64):  # the blocks of one tile of summaries
        block = first_block + tl.arange(0, 64)
        is_candidate = (block >= first_candidate) & (block < last_block)
        score = _score_blocks(scores_ptr, summary_biases_ptr, block, is_candidate)
        is_summarized = is_candidate & (score < threshold) & (block != pool >> 1)
        summary = 2 * block[:, None] + tl.arange(0, 2)[None, :]
        biases = tl.load(summary_biases_ptr + summary, mask=is_summarized[:, None], other=float("-inf"))
        tl.store(biases_ptr + 128 + summary, biases)
        is_selected = (block < last_block) & ~is_summarized
        tl.store(list_ptr + 1 + count + tl.cumsum(is_selected.to(tl.int32)), block, mask=is_selected)
        count += tl.sum(is_selected.to(tl.int32))

    tl.store(list_ptr, count + 1 + tl.where(count < last_block, tl.cdiv(last_block, 64), 0))
    tl.store(list_ptr + 1, count)
    # Attention reads up to two entries past the end of the list.
    tail_index = tl.arange(0, 64)
    tail = tl.where(tail_index == 0, last_block, tl.minimum(num_blocks + tail_index - 1, num_tiles - 1))
    tl.store(list_ptr + 2 + count + tail_index, tail, mask=2 + count + tail_index < num_tiles + 5)
    key = tl.arange(0, 128)
    tl.store(biases_ptr + key, tl.where(last_block * 128 + key < num_tokens, 0.0, float("-inf")))
