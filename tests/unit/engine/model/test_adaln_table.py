"""AdaLN tables with the released model's time embedding, and the published projection of its pruned FL2VA table."""

import pytest
import torch
from safetensors.torch import load_file

from h3_engine.model.adaln_table import AdaLNUpdate, fit_affine_map, interpolate_table
from tests.support.measures import compute_relative_error

STRENGTHS = torch.ones(2, 1)
TIMESTEPS = torch.linspace(0, 1, 1025)[:-1]  # an even count, as in a forward pass


@pytest.fixture(scope="module")
def real_curves(shared_data):
    """The released `silu(temb)`, the pruned coordinates, and the basis and mean that relate them."""
    embedding = load_file(shared_data / "real/time-embedding/h3_silu_temb_grid.safetensors")["silu_t_emb_grid"].float()
    projection = load_file(shared_data / "real/adaln-projection/adaln_curve_projection.safetensors")["projection"]
    basis, mean = projection[:8], projection[8]
    return embedding, (embedding - mean) @ torch.linalg.pinv(basis), basis, mean


def sample_factors(width):
    generator = torch.Generator().manual_seed(width)
    return torch.randn(16, width, generator=generator), torch.randn(24, 16, generator=generator)


def test_interpolation_is_linear_and_clamped():
    table = torch.tensor([[0.0], [4.0], [6.0]])
    assert interpolate_table(table, torch.tensor([-1, 0, 0.25, 0.75, 1, 2])).flatten().tolist() == [0, 0, 2, 5, 6, 6]


def test_full_lora_on_pruned_model_includes_bias_term(real_curves):
    embedding, table, basis, mean = real_curves
    down, up = sample_factors(embedding.shape[1])
    actual = AdaLNUpdate({0: (down, up)}, STRENGTHS, embedding).compute_outputs(TIMESTEPS, table[:-1])[0]
    without_bias = table[:-1] @ (down @ basis.T).T @ up.T
    assert compute_relative_error(actual, without_bias + up @ down @ mean) < 5e-4  # the embedding's file is bfloat16
    assert compute_relative_error(actual, without_bias) > 0.5


def test_pruned_lora_on_full_model_includes_bias_term(real_curves):
    embedding, table, basis, mean = real_curves
    down, up = sample_factors(8)
    actual = AdaLNUpdate({0: (down, up)}, STRENGTHS, table).compute_outputs(TIMESTEPS, embedding[:-1])[0]
    weight = up @ down @ torch.linalg.pinv(basis).T
    assert compute_relative_error(actual, embedding[:-1] @ weight.T - weight @ mean) < 1e-4
    assert compute_relative_error(actual, embedding[:-1] @ weight.T) > 0.5


@pytest.mark.slow
def test_maps_for_merging_hold_between_fitted_points(real_curves):
    embedding, table, _, mean = real_curves
    for inputs, outputs, tolerance in ((table, embedding, 5e-4), (embedding, table, 1e-3)):
        matrix, offset = fit_affine_map(inputs[::4], outputs[::4])
        assert compute_relative_error(inputs @ matrix + offset, outputs) < tolerance
    assert compute_relative_error(fit_affine_map(table, embedding)[1], mean) < 1e-4
