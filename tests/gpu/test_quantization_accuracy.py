"""The error bounds of the Triton kernels."""

import pytest

from tests.support import accuracy_checks as checks
from tests.support.real_activations import apply_video_rope, capture_video_attention


@pytest.mark.parametrize("in_features", checks.IN_FEATURES)
@pytest.mark.parametrize("num_outliers", checks.OUTLIER_COUNTS)
def test_linear_within_bound(in_features, num_outliers):
    checks.check_linear_with_outliers("cuda", in_features, num_outliers)


@pytest.mark.parametrize("strength", checks.LORA_STRENGTHS)
def test_lora_term_within_bound(strength):
    checks.check_lora_term("cuda", strength)


def test_dense_attention_within_bound():
    checks.check_dense_attention_on_gaussian_inputs("cuda", 37_726)


def test_attention_within_bounds_on_real_activations():
    checks.check_attention_on_real_activations("cuda")


@pytest.mark.parametrize("transform", [lambda x: x, apply_video_rope], ids=["plain", "rope"])
def test_attention_error_close_to_comfy_kitchen(transform):
    layers = capture_video_attention(27, "cuda")
    checks.check_attention_against_comfy_kitchen([(transform(q), transform(k), v) for q, k, v in layers])


@pytest.mark.parametrize("separate_scales", [False, True])
def test_comfy_kitchen_block_matches_block(separate_scales):
    checks.check_comfy_kitchen_block("cuda", separate_scales)
