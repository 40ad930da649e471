import pytest
import torch

from h3_engine.kernels.reference.hadamard import make_hadamard


@pytest.mark.parametrize("size", [2, 16, 32, 128, 256])
def test_hadamard_is_self_inverse_with_equal_magnitudes(size):
    matrix = make_hadamard(size, torch.device("cpu"))
    assert torch.allclose(matrix @ matrix, torch.eye(size), atol=1e-6)
    assert matrix.abs().unique().numel() == 1
