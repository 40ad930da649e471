from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.synthetic_weights import convert_in_memory
from h3_engine.model.transformer import CONDITION_AUDIO, CONDITION_VIDEO, VIDEO
from h3_engine.model.video_vae import VideoAutoencoder
from h3_engine.sampling.sequence_layout import patchify_video
from h3_engine.schema.stream_config import StreamConfig
from h3_engine.settings import Precision
from h3_engine.vae.encoder import encode_audio, encode_video
from h3_miniature import scenes, tensor_dataset
from h3_miniature.examples import ExampleSize, sample_clip_example, sample_stream_example
from h3_train.forward import build_causal_layout
from h3_train.types import ClipShape
from packing import AUDIO_TAG, VIDEO_TAG
from tests.support.miniature import get_audio_vae, get_corpus, get_video_vae_and_filters

pytestmark = pytest.mark.slow  # builds the corpus
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def text_example():
    """An example, its scene, and its tokens' rotary times relative to the start of the clip."""
    corpus = get_corpus()
    prompt, example = corpus.prompts["text"][0], sample_clip_example(corpus, {"text": 1}, ExampleSize(240, (1, 1)), 1)
    return example, corpus.scenes[prompt.subject][0].scene, example["positions"][:, 0] - len(prompt.embeddings)


@torch.no_grad()
def test_video_tokens_match_the_engines_encoder(text_example):
    (example, scene, times), reference_vae = text_example, get_video_vae_and_filters()[0]
    norm_eps = torch.tensor(reference_vae.config.norm_eps).half().item()  # as CUDA rounds it
    vae = VideoAutoencoder({**reference_vae.config, "norm_eps": norm_eps}, Precision.FP32)
    vae = convert_in_memory(vae, reference_vae.state_dict())
    expected = patchify_video(encode_video(vae, scenes.render_frames(scene, np.arange(277)), CPU))

    mask = example["input_types"] == VIDEO_TAG
    frames, (_, y, x) = (times[mask] * 0.6).round().long(), example["positions"][mask].T
    latent_indices = frames // 17 * 5 + (frames % 17 + 3) // 4
    indices = latent_indices * 6 + y.unique(return_inverse=True)[1] * 3 + x.unique(return_inverse=True)[1]
    actual = example["values"][mask].float()
    torch.testing.assert_close(actual, expected[indices, :64], atol=0.01, rtol=0)
    assert expected[:, 48:].abs().max() < 0.001
    assert actual.max() > 1


@torch.no_grad()
def test_audio_tokens_match_the_engines_encoder(text_example):
    example, scene, times = text_example
    mask = (example["input_types"] == AUDIO_TAG) & (times > 1)
    expected = encode_audio(get_audio_vae(), scenes.render_audio(scene, 277), CPU)[0, 0, times[mask].long()]
    torch.testing.assert_close(example["values"][mask, 0].float(), expected, atol=0.2, rtol=0)
    assert expected.max() > 2


@pytest.mark.parametrize(
    ("task", "expected_slots"),
    [("text", set()), ("soundtrack", {CONDITION_AUDIO}), ("retake", {CONDITION_VIDEO, CONDITION_AUDIO})]
    + [(task, {CONDITION_VIDEO}) for task in ("first", "last", "both", "middle", "reference", "dub")],
)
def test_task_has_its_conditioning_tokens(task, expected_slots):
    slots = sample_clip_example(get_corpus(), {task: 1}, ExampleSize(640, (1, 1)), 0)["timestep_indices"]
    assert len(slots) == 640
    assert VIDEO in slots
    assert set(slots.tolist()) & {CONDITION_VIDEO, CONDITION_AUDIO} == expected_slots


def test_stream_example_matches_the_training_layout():
    corpus, cached_counts = get_corpus(), set()
    shape = ClipShape(90, scenes.HEIGHT, scenes.WIDTH)
    layout = build_causal_layout(len(corpus.prompts["text"][0].embeddings), shape, StreamConfig())
    expected_positions = layout.sequence.positions.float().split(layout.group_sizes)
    for seed in range(12):
        example = sample_stream_example(corpus, ExampleSize(400, (1, 1)), seed)
        clean_groups = example["groups"][example["timestep_indices"] >= CONDITION_VIDEO].unique().tolist()
        assert clean_groups == list(range(len(clean_groups)))  # the text, then the leading chunks
        cached_counts.add(len(clean_groups) - 1)
        for group in range(1, 2 if len(clean_groups) == 4 else 5):  # with a full cache, chunks may have been skipped
            assert example["positions"][example["groups"] == group].equal(expected_positions[group])
    assert cached_counts == {0, 1, 2, 3}


def test_dataset_does_not_depend_on_the_worker_count(monkeypatch):
    make_item = partial(sample_clip_example, get_corpus(), {"mask": 1, "extend": 1}, ExampleSize(64, (0.1, 1)))
    expected = tensor_dataset.build_dataset(make_item, range(40), CPU)
    monkeypatch.setattr(tensor_dataset, "_MIN_ITEMS_PER_WORKER", 20)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.testing.assert_close(tensor_dataset.build_dataset(make_item, range(40), CPU), expected, atol=0, rtol=0)
