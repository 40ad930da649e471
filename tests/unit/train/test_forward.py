import pytest
import torch

from h3_engine.sampling.solver import stack_timesteps
from h3_engine.schema.stream_config import StreamConfig
from h3_train.flow_matching import estimate_clean
from h3_train.forward import (
    build_bidirectional_layout,
    build_causal_layout,
    patchify_latents,
    predict_velocities,
    unpatchify_tokens,
)
from h3_train.rollouts import RecordingSampler
from tests.support.measures import compute_relative_error
from tests.support.training import (
    CPU,
    LONG_SHAPE,
    check_bf16_attention_gradients,
    get_inference_transformer,
    make_base,
    make_example,
    make_generator,
    make_random_lora,
)


@torch.no_grad()
def test_bidirectional_forward_matches_inference():
    example, transformer = make_example(0), get_inference_transformer()
    layout, tokens = build_bidirectional_layout(3, example.shape), patchify_latents(example.latents)
    lora_state, sigmas = make_random_lora(1).pack_state(transformer), (torch.tensor([0.8]), torch.tensor([0.5]))
    sequence = transformer.embed_sequence(layout.sequence, example.text, *tokens, lora_state)
    conditioning = transformer.embed_timesteps(stack_timesteps(1 - sigmas[0], 1 - sigmas[1])[0], lora_state)
    velocities = predict_velocities(make_base(), lora_state, layout, example.text, tokens, sigmas)
    for actual, expected in zip(velocities, transformer(sequence, *tokens, conditioning), strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("config", "position_gap"),
    [
        (StreamConfig(noisy_context=True), 0),
        (StreamConfig(chunk=3, window=1, sampler="euler", noisy_context=True), 77.0),
    ],
)
@torch.no_grad()
def test_causal_forward_matches_the_causal_sampler(config, position_gap):
    """With `noisy_context` the cache holds each chunk's last step, so one forward over those gives all estimates."""
    example, transformer = make_example(0, LONG_SHAPE), get_inference_transformer()
    lora_state = make_random_lora(1).pack_state(transformer)
    sampler = RecordingSampler(transformer, lora_state, example, config, make_generator(0), position_gap)
    expected_chunks = zip(*(sampler.denoise_chunk() for _ in sampler.chunks), strict=True)

    video, audio = zip(*(steps[-1].noisy for steps in sampler.recorded_steps.values()), strict=True)
    noisy = torch.cat(video), torch.cat([tokens.unflatten(0, (2, -1)) for tokens in audio], dim=1).flatten(0, 1)
    layout = build_causal_layout(3, LONG_SHAPE, config, position_gap)
    sigmas = torch.tensor(sampler.noise_levels[-1].sigmas)
    chunk_sigmas = sigmas[:, None].expand(2, len(sampler.chunks))
    velocities = predict_velocities(make_base(), lora_state, layout, example.text, noisy, chunk_sigmas)
    estimates = unpatchify_tokens(list(map(estimate_clean, noisy, velocities, sigmas)), LONG_SHAPE)
    for actual, chunks in zip(estimates, expected_chunks, strict=True):
        assert compute_relative_error(actual, torch.cat(chunks, dim=2)) < 1e-5


@pytest.mark.parametrize("objective", ["flow", "diffusion-forcing"])
def test_bf16_attention_gradients_match_fp32(objective):
    check_bf16_attention_gradients(objective, CPU)
