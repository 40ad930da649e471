import pytest
import torch
import torch.nn.functional as F

from h3_engine.kernels.linear_methods import Int8LinearMethod
from h3_engine.model.linear import FusedLinear
from h3_engine.model.transformer import LoraState
from h3_engine.settings import Precision
from h3_train.base_model import build_frozen_base
from h3_train.forward import build_bidirectional_layout, patchify_latents, predict_velocities
from h3_train.int8_linear import dequantize_weight
from tests.support.measures import compute_relative_error
from tests.support.training import (
    CPU,
    compute_flow_loss,
    flatten_gradients,
    get_inference_transformer,
    make_base,
    make_config,
    make_example,
    make_generator,
    make_random_lora,
    make_trainer,
)


@pytest.mark.parametrize("in_features", [48, 768, 2048])
def test_dequantized_weight_equals_the_unpacked_one(in_features):
    layer = FusedLinear(in_features, 8, Int8LinearMethod(), torch.float32, swiglu=True)
    layer.load_state_dict(layer.pack_weight(torch.randn(8, in_features, generator=make_generator(0))), assign=True)
    assert compute_relative_error(dequantize_weight(layer), layer.unpack_weight()) < 1e-5


@pytest.mark.slow
def test_every_gradient_agrees_with_fp32():
    loras = make_random_lora(1), make_random_lora(1)
    for lora, precision in zip(loras, (Precision.FP32, Precision.INT8), strict=True):
        compute_flow_loss(make_base(precision), lora, make_example(0)).backward()
    for expected, actual in zip(*(lora.parameters() for lora in loras), strict=True):
        assert F.cosine_similarity(actual.grad.flatten(), expected.grad.flatten(), dim=0) > 0.99
    assert 0 < compute_relative_error(*map(flatten_gradients, loras)) < 0.1


@pytest.mark.parametrize("has_lora", [True, False])
@torch.no_grad()
def test_forward_matches_inference(has_lora):
    example, lora, source = make_example(0), make_random_lora(1), get_inference_transformer(Precision.INT8)
    layout, sigmas = build_bidirectional_layout(len(example.text), example.shape), (torch.tensor([0.5]),) * 2
    actual, expected = (
        predict_velocities(
            transformer,
            lora.pack_state(transformer) if has_lora else LoraState(),
            layout,
            example.text,
            patchify_latents(example.latents),
            sigmas,
        )[0]
        for transformer in (build_frozen_base(source, CPU), source)
    )
    assert compute_relative_error(actual, expected) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["diffusion-forcing", "self-forcing", "few-step"])
def test_other_objectives_agree_with_fp32(objective):
    config = make_config(objective, sampling={"steps": 1}, **({} if "diffusion" in objective else {"critic_steps": 1}))
    trainers = [make_trainer(make_base(precision), config) for precision in (Precision.FP32, Precision.INT8)]
    for trainer in trainers:
        trainer.compute_gradients([make_example(0)])
    assert F.cosine_similarity(*(flatten_gradients(trainer.student) for trainer in trainers), dim=0) > 0.98
