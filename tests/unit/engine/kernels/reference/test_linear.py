import pytest
import torch

from tests.support import accuracy_checks as checks


@pytest.mark.parametrize("in_features", checks.IN_FEATURES)
@pytest.mark.parametrize("num_outliers", checks.OUTLIER_COUNTS)
def test_linear_within_bound(in_features, num_outliers):
    checks.check_linear_with_outliers("cpu", in_features, num_outliers)


@pytest.mark.parametrize("strength", checks.LORA_STRENGTHS)
def test_lora_term_within_bound(strength):
    checks.check_lora_term("cpu", strength)


def test_largest_down_projection_inputs_do_not_overflow():
    x = torch.randn(4, 14336, generator=torch.Generator().manual_seed(0)).clamp(-1, 1) * 368_640
    weight = torch.randn(256, 14336, generator=torch.Generator().manual_seed(1))
    assert checks.measure_linear_error(x, weight, "cpu") <= checks.MAX_LINEAR_ERROR
