"""The reference implementation of the light decoder's attention, which runs within lists of token indices."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from h3_engine.kernels.reference.sdpa import apply_norm_and_rope

NUM_GLOBAL_TOKENS = 5  # per group of latent frames


class Segments(NamedTuple):
    """Attention problems of different sizes. A segment's queries are a prefix of its keys."""

    token_indices: Tensor  # int32 (segments, max keys), padded with any valid index
    counts: Tensor  # int32 (segments, 2): queries, keys


def attend_windows(qkv: Tensor, cos: Tensor, sin: Tensor, eps: float, windows: Segments, groups: Segments) -> Tensor:
    """Map `qkv` (tokens, 3, heads, head_dim) to (tokens, heads * head_dim), with a gainless norm and RoPE on Q and K.

    Every token is a query of exactly one segment. Each of `groups` has NUM_GLOBAL_TOKENS queries.
    """
    num_tokens, (q, k, v) = qkv.shape[0], qkv.unbind(1)
    q, k = (apply_norm_and_rope(x, None, cos, sin, eps).to(v.dtype) for x in (q, k))
    output = v.new_zeros(num_tokens + 1, *v.shape[1:])  # the last row receives the results of padding
    for (indices, counts), max_queries in ((windows, windows.token_indices.shape[1]), (groups, NUM_GLOBAL_TOKENS)):
        positions, query_indices = torch.arange(indices.shape[1], device=qkv.device), indices[:, :max_queries]
        queries, keys, values = (x.transpose(1, 2) for x in (q[query_indices], k[indices], v[indices]))
        attended = F.scaled_dot_product_attention(queries, keys, values, (positions < counts[:, 1:])[:, None, None])
        is_query = positions[:max_queries] < counts[:, :1]
        output[torch.where(is_query, query_indices, num_tokens)] = attended.transpose(1, 2)
    return output[:num_tokens].flatten(1)
