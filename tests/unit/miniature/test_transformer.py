from functools import partial

import pytest
import torch

from h3_miniature import scenes, transformer
from h3_miniature.examples import ExampleSize, sample_clip_example
from packing import AUDIO_TAG, VIDEO_TAG
from tests.support.miniature import get_corpus

pytestmark = pytest.mark.slow  # builds the corpus


def test_probe_loss_covers_only_video_tokens():
    corpus = get_corpus()
    example = sample_clip_example(corpus, {"text": 1}, ExampleSize(240, (1, 1)), 0)
    correct = torch.eye(2)[scenes.SHAPES.index(corpus.prompts["text"][0].subject.shape)] * 20
    logits = torch.where(example["input_types"][:, None] == VIDEO_TAG, correct, correct.flip(0))
    assert transformer.compute_probe_loss(logits, example) < 1e-3
    assert transformer.compute_probe_loss(logits.flip(1), example) > 10


@torch.no_grad()
def test_packed_forward_matches_diffusers_per_example():
    corpus, examples = get_corpus(), []
    torch.manual_seed(0)
    model, timesteps = transformer.init_transformer(), torch.rand(4)
    for block in model.transformer_blocks:
        block.adaln_proj.linear.weight.normal_(std=0.1)
    for seed, num_tokens in enumerate((60, 60, 90)):
        example = sample_clip_example(corpus, {"retake": 1}, ExampleSize(num_tokens, (1, 1)), seed)
        example["values"], example["timestep_indices"] = example["values"].float(), example["timestep_indices"].long()
        examples.append(example)
    masks = [None, torch.ones(1, 1, 90, 90, dtype=torch.bool).tril()]

    def run_reference(example, mask):
        video, audio, text = ((example["input_types"] == tag).nonzero()[:, 0] for tag in (VIDEO_TAG, AUDIO_TAG, -1))
        values = torch.nn.functional.pad(example["values"], (0, 32))[None]
        inputs = values[:, video], values[:, audio, :32], values[:, text, :64]
        layout = example["timestep_indices"], example["modalities"], example["positions"], video, audio, text
        for block in model.transformer_blocks:
            block.forward = partial(type(block).forward, block, attention_mask=mask)
        return model(*inputs, timesteps, *layout)[:2]

    expected = [torch.cat(outputs, 1)[0] for outputs in zip(*map(run_reference, examples, [None, *masks]), strict=True)]
    for block in model.transformer_blocks:
        del block.forward
    model.set_attn_processor(transformer.PackedAttentionProcessor([(2, 60), (1, 90)]))
    tokens = {name: torch.cat([example[name] for example in examples]) for name in examples[0]}
    video, audio, _ = transformer.predict_velocities(model, tokens, timesteps, masks)
    actual = [video[tokens["input_types"] == VIDEO_TAG], audio[tokens["input_types"] == AUDIO_TAG]]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
