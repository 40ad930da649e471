import torch

from h3_engine.kernels.reference.attention import attend, make_attention_metadata
from h3_engine.kernels.reference.sdpa import compute_sdpa
from tests.support.accuracy_checks import check_dense_attention_on_gaussian_inputs
from tests.support.measures import compute_relative_error


def test_dense_attention_within_bound():
    check_dense_attention_on_gaussian_inputs("cpu", 3001)


def test_head_output_independent_of_head_count():
    """Sequence parallelism gives each rank a subset of the heads, and must match one process bit for bit."""
    heads = torch.randn(3, 700, 3, 32, generator=torch.Generator().manual_seed(0))
    metadata = make_attention_metadata(700, 100, 0.16, torch.device("cpu"))
    assert torch.equal(attend(*heads[:, :, :1].contiguous(), metadata), attend(*heads, metadata)[:, :32])


def test_summaries_are_exact_for_the_mean_query():
    """A summary is the tangent at the mean query, so with identical queries only rounding remains."""
    q, k, v = torch.randn(3, 1500, 1, 32, generator=torch.Generator().manual_seed(0))
    q = 2 * q[:1].expand_as(q)
    expected = compute_sdpa(q[None], k[None], v[None])
    dense, sparse = (attend(q, k, v, make_attention_metadata(1500, n, 0.1, torch.device("cpu"))) for n in (1500, 100))
    assert compute_relative_error(sparse, expected) < 2 * compute_relative_error(dense, expected) < 0.05
