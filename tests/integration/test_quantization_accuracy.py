"""The error bounds of the reference backend on real activations, and in comparison with comfy-kitchen."""

import pytest

from tests.support import accuracy_checks as checks
from tests.support.measures import compute_relative_error
from tests.support.real_activations import capture_language_model_linears

pytestmark = pytest.mark.slow

# Linears 5 and 11 shrink the signal to a half and to three quarters, but do not shrink the quantization noise.
OVER_BOUND = pytest.mark.xfail(strict=True, reason="over the bound at 8 bits, also in comfy-kitchen's linear")


@pytest.fixture(scope="module")
def language_model_linears():
    return capture_language_model_linears()


@pytest.mark.parametrize("index", [pytest.param(i, marks=OVER_BOUND) if i in (5, 11) else i for i in range(16)])
def test_language_model_linear_within_bound(language_model_linears, index):
    assert checks.measure_linear_error(*language_model_linears[index], "cpu") <= checks.MAX_LINEAR_ERROR


def test_linear_error_not_above_comfy_kitchen(language_model_linears, monkeypatch):
    comfy_kitchen = pytest.importorskip("comfy_kitchen")
    from benchmarks.comfy_block import quantize_weight

    # The same integers. Without VNNI instructions, torch's int8 matmul is a scalar loop.
    monkeypatch.setattr("torch._int_mm", lambda a, b: (a.double() @ b.double()).int())
    for x, weight in language_model_linears:
        peer_output = comfy_kitchen.int8_linear(x.bfloat16(), *quantize_weight(weight.contiguous()), convrot=True)
        assert checks.measure_linear_error(x, weight, "cpu") <= compute_relative_error(peer_output, x @ weight.T)


def test_attention_within_bounds():
    checks.check_attention_on_real_activations("cpu")


@pytest.mark.parametrize("separate_scales", [False, True])
def test_comfy_kitchen_block_matches_block(separate_scales):
    checks.check_comfy_kitchen_block("cpu", separate_scales)
