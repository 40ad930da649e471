from dataclasses import replace

import pytest
import torch

from h3_train import losses
from h3_train.forward import build_causal_layout, patchify_latents, predict_velocities
from h3_train.rollouts import RecordingSampler
from h3_train.trainer import Trainer
from tests.support.measures import compute_relative_error
from tests.support.training import (
    LONG_SHAPE,
    get_inference_transformer,
    make_base,
    make_config,
    make_example,
    make_generator,
    make_random_lora,
)


@pytest.fixture(scope="module")
def config():
    return make_config("diffusion-forcing", sampling={"steps": 1})


@pytest.fixture(scope="module")
def forward_calls(config):
    """The arguments of `predict_velocities` for 12 seeds of diffusion forcing."""
    calls, layout = [], build_causal_layout(3, LONG_SHAPE, config.sampling)
    arguments = (make_base(), make_random_lora(1), make_example(0, LONG_SHAPE), layout, config)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(losses, "predict_velocities", lambda *call: calls.append(call) or predict_velocities(*call))
        for seed in range(12):
            losses.compute_denoising_losses(*arguments, make_generator(seed))
    return calls


def count_context_chunks(call):
    video_sigmas = call[-1][0]
    return int((video_sigmas < 0.0011).sum())


def test_diffusion_forcing_samples_a_context_length_and_a_sigma_per_chunk(forward_calls):
    counts = list(map(count_context_chunks, forward_calls))
    assert len(set(counts)) > 2
    assert max(counts) == 4
    for (*_, sigmas), count in zip(forward_calls, counts, strict=True):
        assert len(sigmas[0][count:].unique()) == 5 - count


def test_diffusion_forcing_context_matches_the_kv_cache(forward_calls, config):
    """The sampler is prefilled with four chunks, and the training forward gets the sampler's input for the fifth."""
    base, lora_state, layout, text, noisy, sigmas = next(c for c in forward_calls if count_context_chunks(c) == 4)
    example = make_example(0, LONG_SHAPE)
    sampler = RecordingSampler(get_inference_transformer(), lora_state, example, config.sampling, make_generator(0))
    for chunk in sampler.chunks[:4]:
        sampler.prefill(example.latents[0][:, :, chunk.video], example.latents[1][:, :, chunk.audio])
    expected, masks = patchify_latents(sampler.denoise_chunk()), layout.expand_to_tokens([torch.arange(5) == 4] * 2)
    for modality, mask in enumerate(masks):
        noisy[modality][mask], sigmas[modality][4] = sampler.recorded_steps[4][0].noisy[modality], 1
    velocities = predict_velocities(base, lora_state, layout, text, noisy, sigmas)
    for modality, mask in enumerate(masks):  # the cache's context has different noise, at a sigma of 0.001
        assert compute_relative_error((noisy[modality] + velocities[modality])[mask], expected[modality]) < 1e-3


def test_clip_without_audio_has_no_audio_loss():
    trainer = Trainer(make_base(), make_config())
    with_audio = trainer.compute_gradients([make_example(0)])
    without_audio = trainer.compute_gradients([replace(make_example(0), has_audio=False)])
    assert with_audio["loss"] == pytest.approx(with_audio["video"] + with_audio["audio"])
    assert without_audio == {"loss": with_audio["video"], "video": with_audio["video"]}
