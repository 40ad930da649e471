import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel

from benchmarks.synthetic_weights import random_part
from h3_engine.model.transformer import LoraState
from h3_engine.sampling.causal_sampler import CausalSampler
from h3_engine.sampling.chunks import build_chunk_layout, get_first_audio_latent, split_into_chunks
from h3_engine.sampling.sequence_layout import patchify_audio, patchify_video
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.settings import Precision
from tests.support.causal_reference import LATENT_SIZE, NOISE_SEED, make_text_embedding, sample_uncached_stream
from tests.support.checkpoints import get_miniature_directory
from tests.support.generation import make_generator
from tests.support.measures import compute_relative_error


@pytest.fixture(scope="module")
def transformer(model):
    return model.engine.weights.components["transformer"]


@pytest.fixture(scope="module")
def reference():
    return MiniMaxH3Transformer3DModel.from_pretrained(get_miniature_directory() / "transformer")


def make_sampler(transformer, config, num_frames, num_prefix_latents=0, **options):
    chunks, text = split_into_chunks(num_frames, config.chunk, num_prefix_latents), make_text_embedding(transformer)
    return CausalSampler(
        transformer, LoraState(), config, chunks, LATENT_SIZE, text, make_generator(NOISE_SEED), **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "num_frames", "num_prefix_latents", "position_gap", "expected_evictions"),
    [
        (StreamConfig(), 124, 0, 0, 4),
        (StreamConfig(chunk=3, window=1, steps=3, sampler="euler", video_shift=5), 56, 0, 0, 3),
        (StreamConfig(steps=2, noisy_context=True), 107, 10, 0, 3),
        (StreamConfig(chunk=7, window=0, steps=1), 73, 5, 400.0, 2),
    ],
)
def test_cached_chunks_match_masked_reference(
    transformer, reference, config, num_frames, num_prefix_latents, position_gap, expected_evictions
):
    sampler, prefix = make_sampler(transformer, config, num_frames, num_prefix_latents), None
    if position_gap:  # as in training
        sampler.build_layout = lambda index: build_chunk_layout(
            sampler.chunks[index], *LATENT_SIZE, sampler.origin, position_gap * (index > 0)
        )
    if num_prefix_latents:
        shapes = (1, 24, num_prefix_latents, *LATENT_SIZE), (2, 32, get_first_audio_latent(num_prefix_latents))
        video, audio = (torch.randn(shape, generator=make_generator(2)) for shape in shapes)
        sampler.prefill(video, audio)
        prefix = patchify_video(video), patchify_audio(audio)
    text = make_text_embedding(transformer)
    expected_chunks = sample_uncached_stream(reference, text, config, num_frames, prefix, position_gap)
    for expected_video, expected_audio in expected_chunks[sampler.chunk_index :]:
        video, audio = sampler.denoise_chunk()
        assert compute_relative_error(patchify_video(video), expected_video) < 1e-5
        assert compute_relative_error(patchify_audio(audio), expected_audio) < 1e-5
    assert sampler.is_done
    assert sampler.cache.eviction_count == expected_evictions
    assert sampler.cache.chunk_indices[0] == 0


def test_set_prompt_affects_only_later_chunks(transformer):
    def sample_with_new_prompt(num_tokens):
        sampler = make_sampler(transformer, StreamConfig(steps=1), 73, max_text_tokens=300)
        earlier = [sampler.denoise_chunk()[0] for _ in range(2)]
        if num_tokens is not None:
            sampler.set_prompt(make_text_embedding(transformer, num_tokens))
        return torch.cat(earlier, 2), sampler.denoise_chunk()[0]

    (earlier, later), same_prompt, longer_prompt = map(sample_with_new_prompt, (None, 9, 200))
    assert torch.equal(earlier, longer_prompt[0])
    assert torch.equal(later, same_prompt[1])
    assert compute_relative_error(longer_prompt[1], later) > 1e-3


def test_match_moments_interpolates_toward_sink(transformer):
    def compute_chunk_moments(strength):
        sampler = make_sampler(transformer, StreamConfig(steps=1, match_moments=strength), 39)
        return [torch.stack(torch.std_mean(sampler.denoise_chunk()[0], (0, 2, 3, 4), correction=0)) for _ in range(2)]

    (sink, unmatched), (_, half_matched), (matched_sink, matched) = map(compute_chunk_moments, (0, 0.5, 1))
    assert torch.equal(sink, matched_sink)
    assert compute_relative_error(unmatched, sink) > 0.01
    assert compute_relative_error(matched, sink) < 1e-5
    assert compute_relative_error(half_matched, (sink + unmatched) / 2) < 1e-5


@pytest.mark.slow
def test_shapes_and_cache_are_constant_over_500_chunks(transformer):
    transformer = random_part("transformer", transformer.config | {"num_layers": 2}, Precision.FP32, "cpu")
    sampler, shapes = make_sampler(transformer, StreamConfig(steps=1, noisy_context=True), 17 * 501 + 5), []
    addresses = [tensor.data_ptr() for tensors in sampler.cache.tensors for tensor in tensors]

    def record_shapes(block, arguments):
        _, read_address, *_ = arguments[-1]
        shapes.append((len(arguments[0]), len(read_address)))

    with transformer.blocks[0].register_forward_pre_hook(record_shapes):
        assert all(sampler.denoise_chunk()[0].isfinite().all() for _ in range(500))
    assert len(shapes) == 500
    assert shapes[3:-3] == shapes[6:]
    assert sampler.cache.chunk_indices == [0, 498, 499]
    assert sampler.cache.eviction_count == 497
    assert addresses == [tensor.data_ptr() for tensors in sampler.cache.tensors for tensor in tensors]
