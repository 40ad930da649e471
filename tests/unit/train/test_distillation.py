import weakref

import pytest
from torch.utils.flop_counter import FlopCounterMode

from h3_train import distillation
from h3_train.config import DISTILLATION_OBJECTIVES
from h3_train.losses import compute_denoising_losses
from h3_train.rollouts import RecordingSampler
from h3_train.trainer import Trainer
from tests.support.training import compute_flow_loss, make_base, make_config, make_example, make_trainer


@pytest.fixture(params=DISTILLATION_OBJECTIVES)
def trainer(request):
    return make_trainer(make_base(), make_config(request.param, critic_steps=2, sampling={"steps": 2}))


@pytest.mark.parametrize(
    ("completed_steps", "loss_names", "has_gradients"),
    [(0, {"critic"}, [False, True, False]), (1, {"critic", "mismatch"}, [True, True, False])],
)
def test_only_updated_loras_get_gradients(trainer, completed_steps, loss_names, has_gradients):
    trainer.step = completed_steps
    assert set(trainer.compute_gradients([make_example(0)])) == loss_names
    loras = (trainer.student, trainer.objective.critic, trainer.objective.teacher)
    assert [any(parameter.grad is not None for parameter in lora.parameters()) for lora in loras] == has_gradients


def test_inactive_loras_add_no_flops(trainer):
    def count_flops(transformer):
        with FlopCounterMode(display=False) as counter:
            compute_flow_loss(transformer, trainer.student, make_example(0)).backward()
        return counter.get_total_flops()

    trainer.step = 1
    trainer.compute_gradients([make_example(0)])
    assert count_flops(trainer.transformer) == count_flops(make_base()) > 0


def test_kv_cache_is_freed_before_the_critic_step(monkeypatch):
    cache_references, is_alive, set_prompt = [], [], RecordingSampler.set_prompt

    def record_cache(sampler, text):
        cache_references.append(weakref.ref(sampler.cache.tensors[0][0]))
        set_prompt(sampler, text)

    def compute_critic_losses(*arguments):
        is_alive.extend(reference() is not None for reference in cache_references)
        return compute_denoising_losses(*arguments)

    monkeypatch.setattr(RecordingSampler, "set_prompt", record_cache)
    monkeypatch.setattr(distillation, "compute_denoising_losses", compute_critic_losses)
    config = make_config("self-forcing", critic_steps=1, sampling={"steps": 1})
    Trainer(make_base(), config).compute_gradients([make_example(0)])
    assert is_alive == [False]
