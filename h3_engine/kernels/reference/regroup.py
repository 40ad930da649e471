"""The reference implementation of regrouping: an order of one head's tokens in which neighbors have similar keys.

This is Spark attention's grouping (arXiv 2611.24256) with a tree of principal directions. The order is discontinuous
in its inputs, so the Triton kernels give an order of the same quality, not the same order.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

POOL_SIZE = 64  # tokens per leaf: queries that share a block selection, or keys that one summary replaces
NUM_FEATURES = 16
MOMENT_SAMPLE_SIZE = 2048  # tokens that estimate the moments of Q and K
SAMPLE_MULTIPLIER = 40_503  # 2^16 divided by the golden ratio. A fixed stride would hit the same columns of each frame.
NUM_SUBSPACE_ITERATIONS = 3
NUM_SQUARINGS = 5  # a node's covariance is raised to the power 2^5 to find its principal direction
MIN_RELATIVE_PIVOT = 1e-5  # a basis vector that orthogonalization shrinks below this is dependent, and set to zero
MIN_DIVISOR = 1e-30


def sample_sparse_tokens(num_tokens: int, num_dense_tokens: int, device: torch.device) -> Tensor:
    """Return `MOMENT_SAMPLE_SIZE` evenly spread indices of sparse tokens; of the last token if there is none."""
    first = min(num_dense_tokens, num_tokens - 1)
    fraction = torch.arange(MOMENT_SAMPLE_SIZE, device=device) * SAMPLE_MULTIPLIER % 2**16
    return first + fraction * (num_tokens - first) // 2**16


def compute_token_order(q: Tensor, k: Tensor, num_dense_tokens: int) -> Tensor:
    """Map one head's float32 `q` and `k` (tokens, head_dim) to a permutation that keeps the dense tokens in place."""
    num_tokens = len(k)
    order = torch.arange(num_tokens, device=k.device)
    if num_dense_tokens >= num_tokens:
        return order
    sample = sample_sparse_tokens(num_tokens, num_dense_tokens, k.device)
    features = F.normalize(k @ _compute_basis(q[sample], k[sample]), dim=1)
    for level in range(((num_tokens - 1) // POOL_SIZE).bit_length(), 0, -1):
        order = order[_split_nodes(features[order], num_dense_tokens, POOL_SIZE << level)]
    return order


def _compute_basis(q: Tensor, k: Tensor) -> Tensor:
    """Return the projection (head_dim, features) of keys that best preserves the differences of their logits.

    With M the covariance of `q` and S the second moment of `k`, it spans the top eigenvectors of M S and is
    orthonormal under the inverse of M. `dual` is that inverse times the basis, so M is never factorized.
    """
    q_covariance, k_moment = q.T.cov(correction=0), k.T @ k / len(k)
    channels = (q_covariance.diagonal() * k_moment.diagonal()).argsort(descending=True, stable=True)[:NUM_FEATURES]
    dual = F.one_hot(channels, k.shape[1]).T.float()
    for _ in range(NUM_SUBSPACE_ITERATIONS):
        basis = q_covariance @ dual
        basis = basis @ _invert_cholesky_factor(dual.T @ basis)
        dual = k_moment @ basis
        dual = dual / dual.abs().amax(0).clamp_min(MIN_DIVISOR)
    return basis


def _invert_cholesky_factor(gram: Tensor) -> Tensor:
    """Return T such that `T.T @ gram @ T` is the identity, except for zeros where `gram` is singular."""
    transform = torch.eye(len(gram), device=gram.device)
    min_pivots = MIN_RELATIVE_PIVOT * gram.diagonal().abs() + MIN_DIVISOR
    for index in range(len(gram)):
        scale = torch.where(gram[index, index] > min_pivots[index], gram[index, index].rsqrt(), 0)
        row, column = gram[index] * scale, transform[:, index] * scale
        gram, transform = gram - row.outer(row), transform - column.outer(row)
        transform[:, index] = column
        gram[index], gram[:, index] = 0, 0
    return transform


def _split_nodes(features: Tensor, num_dense_tokens: int, node_size: int) -> Tensor:
    """Return the permutation that sorts each aligned run of `node_size` tokens along its principal direction."""
    num_tokens = len(features)
    nodes = F.pad(features, (0, 0, 0, -num_tokens % node_size)).unflatten(0, (-1, node_size))
    position = torch.arange(len(nodes) * node_size, device=features.device).view(-1, node_size)
    is_sparse = ((position >= num_dense_tokens) & (position < num_tokens))[..., None]
    mean = (nodes * is_sparse).sum(1, keepdim=True) / is_sparse.sum(1, keepdim=True).clamp_min(1)
    centered = (nodes - mean) * is_sparse
    power = centered.mT @ centered
    for _ in range(NUM_SQUARINGS):
        power = power / power.abs().amax((1, 2), keepdim=True).clamp_min(MIN_DIVISOR)
        power = power @ power
    direction = power.take_along_dim(power.diagonal(dim1=1, dim2=2).argmax(1)[:, None, None], dim=2)
    projection = (centered @ direction)[..., 0].nan_to_num()
    projection = projection.masked_fill(position < num_dense_tokens, -math.inf)
    projection = projection.masked_fill(position >= num_tokens, math.inf)
    return position.gather(1, projection.argsort(dim=1, stable=True)).flatten()[:num_tokens]
