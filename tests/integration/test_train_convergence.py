"""Each objective lowers its held-out metric. `pytest -rP` shows the values."""

import pytest
import torch

from benchmarks.synthetic_weights import random_part
from h3_engine.settings import Precision
from h3_train.base_model import build_frozen_base
from h3_train.config import DISTILLATION_OBJECTIVES
from h3_train.forward import build_bidirectional_layout
from h3_train.lora import init_lora
from h3_train.losses import compute_denoising_losses
from h3_train.trainer import Trainer
from h3_train.types import ClipShape
from tests.support.training import CPU, get_inference_transformer, make_base, make_config, make_example, make_generator

pytestmark = pytest.mark.slow
LOW_SHIFTS = {"video_shift": 2, "audio_shift": 2}  # H3's shifts rarely sample low sigmas, which then converge slowly


def make_one_channel_example(seed):
    return make_example(seed, ClipShape(22, 128, 128), channels=(1, 1), std=1.5)


def measure_held_out_ratio(trainer, examples, held_out, num_steps):
    before = trainer.objective.evaluate_held_out(held_out)
    for _ in range(num_steps):
        trainer.train_step(examples[index] for index in trainer.get_batch_indices(len(examples)))
    after = trainer.objective.evaluate_held_out(held_out)
    print(f"{trainer.config.objective}: {before:.2f} to {after:.2f}")
    return after / before


@pytest.fixture(scope="module")
def teacher():
    """Random weights cannot denoise, so the teacher is trained first. With one latent channel that takes seconds."""
    model_config = {**get_inference_transformer().config, "num_layers": 2, "in_channels": 1, "audio_in_channels": 1}
    transformer = random_part("transformer", model_config, Precision.FP32, CPU).requires_grad_()
    optimizer, num_steps = torch.optim.Adam(transformer.parameters(), 1e-2, (0.9, 0.99), fused=True), 200
    scheduler, config = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, num_steps), make_config(sampling=LOW_SHIFTS)
    zero_lora = init_lora(model_config, 1, make_generator(0)).requires_grad_(False)
    layout = build_bidirectional_layout(3, make_one_channel_example(0).shape)
    for step in range(num_steps):
        example, generator = make_one_channel_example(step), make_generator(step)
        compute_denoising_losses(transformer, zero_lora, example, layout, config, generator)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return build_frozen_base(transformer, CPU)


@pytest.mark.parametrize("objective", ["flow", "diffusion-forcing"])
def test_held_out_loss_decreases(objective):
    trainer = Trainer(make_base(), make_config(objective, learning_rate=4e-3))
    examples, held_out = [make_example(seed) for seed in range(16)], [make_example(100), make_example(101)]
    assert measure_held_out_ratio(trainer, examples, held_out, 30) < 0.8


@pytest.mark.parametrize("objective", DISTILLATION_OBJECTIVES)
def test_distance_to_the_teacher_decreases(teacher, objective):
    values = {"learning_rate": 1e-3, "critic_learning_rate": 2e-3, "critic_steps": 1}
    trainer = Trainer(
        teacher, make_config(objective, **values, sampling={"steps": 4, "sampler": "renoise", **LOW_SHIFTS})
    )
    examples, held_out = (list(map(make_one_channel_example, seeds)) for seeds in (range(16), range(1000, 1004)))
    assert measure_held_out_ratio(trainer, examples, held_out, 75) < 0.8
