import numpy as np
import pytest

from h3_engine.cost.calibration import fit_rates


@pytest.mark.parametrize("seed", range(20))
def test_fitted_rates_are_non_negative(seed):
    generator = np.random.default_rng(seed)
    counts, seconds = generator.random((5, 3)) * [1, 1e4, 1e9], generator.random(5)
    rates = fit_rates(counts, seconds)
    assert min(rates) >= 0
    assert np.linalg.norm(counts @ rates - seconds) < np.linalg.norm(seconds)
