import pytest
import torch

from h3_engine.geometry import MAX_SEQ_LEN
from h3_engine.kernels.reference.attention import KEY_BLOCK_SIZE, MAX_KEY_BLOCKS
from h3_engine.kernels.reference.regroup import POOL_SIZE, compute_token_order


def make_heads(num_tokens, head_dim=32):
    return torch.randn(2, num_tokens, head_dim, generator=torch.Generator().manual_seed(num_tokens))


@pytest.mark.parametrize(
    ("num_tokens", "num_dense"), [(1, 0), (2, 1), (64, 0), (65, 64), (129, 0), (300, 300), (1025, 700), (1300, 77)]
)
def test_order_permutes_only_sparse_tokens(num_tokens, num_dense):
    order = compute_token_order(*make_heads(num_tokens), num_dense)
    assert order[:num_dense].tolist() == list(range(num_dense))
    assert order.sort().values.tolist() == list(range(num_tokens))


@pytest.mark.parametrize("value", [0.0, 1.0, float("nan")])
def test_degenerate_keys_give_a_permutation(value):
    order = compute_token_order(*torch.full((2, 300, 32), value), 10)
    assert order.sort().values.tolist() == list(range(300))


@pytest.mark.parametrize("outlier_gain", [1, 742])
def test_pools_follow_the_key_channels_that_queries_use(outlier_gain):
    """Keys vary most in channels that no query reads. 742 is H3's largest ratio of a key channel to the median."""
    q, k = make_heads(1024)
    cluster = torch.randperm(1024, generator=torch.Generator().manual_seed(0)) % 2
    q[:, 4:] = 0
    k[:, :4] = 0.1 * k[:, :4] + 2 * cluster[:, None] - 1
    k[:, 4:] *= 3 * outlier_gain
    pools = cluster[compute_token_order(q, k, 0)].view(-1, POOL_SIZE)
    assert (pools == pools[:, :1]).all()


def test_kernels_support_the_longest_sequence():
    assert MAX_SEQ_LEN <= MAX_KEY_BLOCKS * KEY_BLOCK_SIZE
