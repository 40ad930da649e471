import pytest
import torch

from h3_engine.schema.stream_config import StreamConfig
from h3_train.rollouts import RecordingSampler, run_bidirectional_rollout, run_causal_rollout
from h3_train.types import ClipShape
from tests.support.measures import compute_relative_error
from tests.support.training import LONG_SHAPE, make_base, make_example, make_generator, make_random_lora


def make_sampler(**options):
    base, example = make_base(), make_example(0, ClipShape(124, 64, 96))
    with torch.no_grad():
        lora_state = make_random_lora(1).pack_state(base)
    return RecordingSampler(base, lora_state, example, StreamConfig(window=1, steps=3), make_generator(1), **options)


@pytest.mark.parametrize(("is_causal", "noisy_context"), [(False, False), (True, False), (True, True)])
def test_backward_matches_a_finite_difference(is_causal, noisy_context):
    """With one step, the first chunk equals that step's estimate and attends only to the text."""
    config, base, example = StreamConfig(steps=1, noisy_context=noisy_context), make_base(), make_example(0, LONG_SHAPE)
    direction = [torch.randn(latents.shape, generator=make_generator(5)) for latents in example.latents]
    direction[0][:, :, 5:], direction[1][:, :, 29:] = 0, 0

    def run_rollout(lora):
        if is_causal:
            return run_causal_rollout(base, lora, example, config, make_generator(0), retain_cache=True)
        return run_bidirectional_rollout(base, lora, example, config, make_generator(0))

    def project_perturbed(epsilon):  # the last block's last layer affects nothing in the KV cache
        perturbed = make_random_lora(1)
        perturbed.blocks[-1]["fc2"].up.data += epsilon * gradient / gradient.norm()
        return sum((x * weight).sum() for x, weight in zip(run_rollout(perturbed).latents, direction, strict=True))

    lora = make_random_lora(1)
    run_rollout(lora).backward(0, direction)
    gradient = lora.blocks[-1]["fc2"].up.grad
    slope = (project_perturbed(0.01) - project_perturbed(-0.01)) / 0.02
    assert slope == pytest.approx(gradient.norm().item(), rel=0.01)
    assert all(parameter.grad.any() for parameter in lora.parameters())


def test_recomputed_step_matches_the_rollout_and_has_gradients():
    sampler, lora = make_sampler(retain_cache=True), make_random_lora(1)
    chunks = [sampler.denoise_chunk() for _ in range(4)]
    for index, (expected_video, expected_audio) in enumerate(chunks):
        video, audio = sampler.recompute_step(sampler.recorded_steps[index][-1], lora.pack_state(sampler.transformer))
        assert compute_relative_error(video.detach(), expected_video) < 1e-6
        assert compute_relative_error(audio.detach(), expected_audio) < 1e-6
        assert torch.autograd.grad(video.square().sum(), lora.blocks[1]["qkv"].up)[0].abs().min() > 0


def test_retained_chunks_and_recomputation_do_not_change_later_chunks():
    retaining, evicting = make_sampler(retain_cache=True), make_sampler()
    for index in range(5):
        assert retaining.denoise_chunk()[0].equal(evicting.denoise_chunk()[0])
        for earlier_index in range(index + 1):
            retaining.recompute_step(retaining.recorded_steps[earlier_index][0], retaining.lora_state)


def test_recomputation_after_an_eviction_raises():
    sampler = make_sampler()
    for _ in range(4):
        sampler.denoise_chunk()
    with pytest.raises(RuntimeError, match="evicted"):
        sampler.recompute_step(sampler.recorded_steps[2][0], sampler.lora_state)


@pytest.mark.parametrize(("chunk_index", "expected_gap"), [(0, 0), (1, 400), (5, 400)])
def test_position_gap_shifts_rotary_time_after_the_sink(chunk_index, expected_gap):
    shifted, plain = (make_sampler(position_gap=gap).build_layout(chunk_index).positions for gap in (400.0, 0.0))
    torch.testing.assert_close(shifted, plain + torch.tensor([expected_gap, 0, 0]), atol=1e-9, rtol=0)
