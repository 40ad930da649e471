"""The reference implementation of 8-bit block-sparse attention.

A sequence holds dense tokens, then sparse tokens, then padding. A dense token attends to every key, and every query
attends to it. Each head regroups the sparse tokens so that neighbors have similar keys. Each pool of sparse queries
then attends to its top-scoring key blocks, its own block and the last block, and to the summaries of all other pools of
keys. Attention is fully dense when every token is.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from h3_engine.kernels.reference.hadamard import MIN_AMAX, rotate_channels
from h3_engine.kernels.reference.regroup import POOL_SIZE, compute_token_order, sample_sparse_tokens

KERNEL_HEAD_DIM = 128
KEY_BLOCK_SIZE = 128  # keys that are selected together and share a quantization scale
MAX_KEY_BLOCKS = 2048  # in the longest sequence that the kernels support
STATISTICS_SAMPLE_SIZE = 256  # tokens that estimate the means of K and V; attention is invariant to the offsets used
_GPU_SCORES_PER_BATCH, _CPU_SCORES_PER_BATCH = 2**26, 2**21  # the latter fit a CPU's cache


def make_attention_metadata(num_tokens: int, num_dense_tokens: int, keep_ratio: float, device: torch.device) -> Tensor:
    """Return int32 (`num_tokens` before padding, `num_dense_tokens`, the number of top key blocks to keep).

    These are a device tensor so that one compiled block serves every value.
    """
    num_sparse_blocks = math.ceil(num_tokens / KEY_BLOCK_SIZE) - math.ceil(num_dense_tokens / KEY_BLOCK_SIZE)
    metadata = [num_tokens, num_dense_tokens, max(1, round(keep_ratio * num_sparse_blocks))]
    return torch.tensor(metadata, dtype=torch.int32).to(device, non_blocking=True)


def select_blocks(scores: Tensor, num_dense_tokens: int, top_k: int) -> Tensor:
    """Map `scores` (query pools, key blocks) to a bool mask of the pairs that are computed without summaries."""
    num_pools, num_blocks = scores.shape
    first_query = torch.arange(num_pools, device=scores.device)[:, None] * POOL_SIZE
    block = torch.arange(num_blocks, device=scores.device)
    is_required = (block * KEY_BLOCK_SIZE < num_dense_tokens) | (block == num_blocks - 1)
    scores = scores.masked_fill(is_required, -math.inf)
    is_top = scores >= scores.topk(min(top_k, num_blocks)).values[:, -1:]
    return is_top | is_required | (block == first_query // KEY_BLOCK_SIZE) | (first_query < num_dense_tokens)


@torch.library.custom_op("h3::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor, metadata: Tensor) -> Tensor:
    """Map (tokens, heads, head_dim) inputs, after norm and RoPE, to (tokens, heads * head_dim). Padding gives zeros.

    This is a custom operator so that `torch.export` does not unroll its loops over a dynamic length.
    """
    num_tokens, num_dense_tokens, top_k = metadata.tolist()
    output = torch.zeros_like(v, memory_format=torch.contiguous_format)
    for head in range(v.shape[1] if num_tokens else 0):
        # torch 2.13 rounds a CPU matmul differently for strided rows, and the stride depends on a rank's head count.
        head_q, head_k, head_v = (x[:num_tokens, head].float().contiguous() for x in (q, k, v))
        order = compute_token_order(head_q, head_k, num_dense_tokens)
        output[:num_tokens, head] = attend_in_order(head_q, head_k, head_v, order, num_dense_tokens, top_k)
    return output.flatten(1)


@attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, metadata: Tensor) -> Tensor:
    return v.new_empty(v.shape[0], v.shape[1] * v.shape[2])


def attend_in_order(q: Tensor, k: Tensor, v: Tensor, order: Tensor, num_dense_tokens: int, top_k: int) -> Tensor:
    """Attend with one head's float32 (tokens, head_dim) inputs, cut into blocks in `order`."""
    num_tokens, device = len(q), q.device
    sample = torch.arange(STATISTICS_SAMPLE_SIZE, device=device) * num_tokens // STATISTICS_SAMPLE_SIZE
    v_variance, v_mean = torch.var_mean(v[sample], dim=0, correction=0)
    v_std = (v_variance / (v_variance.mean() + MIN_AMAX) + 0.01).sqrt()  # relative; equalizes the channels of V
    q = rotate_channels(q) * q.shape[1] ** -0.5
    q_mean = q[sample_sparse_tokens(num_tokens, num_dense_tokens, device)].mean(0)
    q, k, v = (_split_blocks(x[order]) for x in (q, rotate_channels(k - k[sample].mean(0)), (v - v_mean) / v_std))
    q, k_pools, v_pools = (x.flatten(0, 1).unflatten(0, (-1, POOL_SIZE)) for x in (q, k, v))

    # A summary is the tangent, at the mean query, of the log-sum-exp over its pool: a key, a value and a logit bias.
    key_weights = (k_pools @ q_mean).softmax(1)
    summary_k, summary_v = ((key_weights[..., None] * x).sum(1) for x in (k_pools, v_pools))
    summary_bias = torch.special.entr(key_weights).sum(1)
    block_scores = (q.mean(1) @ summary_k.T + summary_bias).unflatten(1, (len(k), -1)).logsumexp(2)
    block_mask = select_blocks(block_scores, num_dense_tokens, top_k)

    # The summaries follow the keys as extra blocks.
    keys = _fake_quantize_(torch.cat([k, _split_blocks(summary_k)]), (1, 2)).flatten(0, 1)
    values = _fake_quantize_(torch.cat([v, _split_blocks(summary_v)]), (1, 2)).flatten(0, 1)
    is_valid_key = torch.arange(len(k) * KEY_BLOCK_SIZE, device=device) < num_tokens
    batch_size = max(1, (_CPU_SCORES_PER_BATCH if q.is_cpu else _GPU_SCORES_PER_BATCH) // (POOL_SIZE * len(keys)))
    outputs = []
    for queries, mask in zip(_fake_quantize_(q, -1).split(batch_size), block_mask.split(batch_size), strict=True):
        key_bias = torch.where(mask.repeat_interleave(KEY_BLOCK_SIZE, 1) & is_valid_key, 0.0, -math.inf)
        pool_bias = torch.where(mask.repeat_interleave(KEY_BLOCK_SIZE // POOL_SIZE, 1), -math.inf, summary_bias)
        bias = torch.cat([key_bias, F.pad(pool_bias, (0, -len(summary_k) % KEY_BLOCK_SIZE), value=-math.inf)], dim=1)
        weights = (queries @ keys.T).add_(bias[:, None]).softmax(-1).unflatten(-1, (-1, KEY_BLOCK_SIZE))
        outputs.append(_fake_quantize_(weights, -1).flatten(-2) @ values)
    return torch.cat(outputs).flatten(0, 1)[order.argsort()] * v_std + v_mean


def _split_blocks(x: Tensor) -> Tensor:
    """Reshape (tokens, dim) to (blocks, KEY_BLOCK_SIZE, dim), padding with copies of the last token."""
    return torch.cat([x, x[-1:].expand(-len(x) % KEY_BLOCK_SIZE, -1)]).unflatten(0, (-1, KEY_BLOCK_SIZE))


def _fake_quantize_(x: Tensor, dims: int | tuple[int, ...]) -> Tensor:
    """Round `x` in place to the values that `quantize_int8` represents. The scores are too large to copy."""
    amax = torch.maximum(x.amax(dims, keepdim=True), -x.amin(dims, keepdim=True))
    scale = amax.clamp_min(MIN_AMAX) / 127
    return x.div_(scale).round_().mul_(scale)
