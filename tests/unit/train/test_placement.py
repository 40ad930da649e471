import pytest
import torch

from h3_engine.model.transformer import Transformer
from h3_engine.settings import Precision
from h3_engine.weights.configs import get_released_configs
from h3_train.base_model import ActivationPolicy, build_frozen_base
from h3_train.placement import select_activation_policy
from tests.support.training import (
    CPU,
    check_offloaded_gradients,
    compute_flow_loss,
    flatten_gradients,
    get_inference_transformer,
    make_example,
    make_random_lora,
)


@pytest.mark.slow
def test_policy_follows_the_free_memory():
    transformer = Transformer(get_released_configs()["transformer"], Precision.INT8)
    cases = [(19_412, 75), (19_412, 28), (640, 18), (19_412, 18)]  # tokens, and GB that the LoRA leaves free
    policies = [select_activation_policy(transformer, seq_len, size * 10**9).name for seq_len, size in cases]
    assert policies == ["KEEP_ATTENTION", "RECOMPUTE", "RECOMPUTE", "OFFLOAD"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", [Precision.FP32, Precision.INT8])
def test_policies_give_the_same_gradients(precision):
    loras = {policy: make_random_lora(1) for policy in ActivationPolicy}
    for policy, lora in loras.items():
        base = build_frozen_base(get_inference_transformer(precision), CPU, policy)
        compute_flow_loss(base, lora, make_example(0)).backward()
    first, *others = map(flatten_gradients, loras.values())
    assert first.any()
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow
def test_offloading_gives_the_same_gradients():
    check_offloaded_gradients(CPU)
