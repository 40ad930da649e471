"""A checkpoint that diffusers saved, with sizes that differ from the miniature's."""

import pytest
import torch

import h3_core
from benchmarks.synthetic_weights import write_random_checkpoint
from tests.support.checkpoints import load_reference_pipeline, make_settings
from tests.support.generation import CLIP_REQUEST, generate_latents, run_reference_pipeline
from tests.support.measures import compute_relative_error

pytestmark = pytest.mark.slow

SIZES = {"num_layers": 2, "hidden_size": 80, "num_attention_heads": 3, "attention_head_dim": 48, "ffn_dim": 200}


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("sizes")
    source = write_random_checkpoint(root / "source", 3, {"transformer": SIZES, "transformer_ref": None})
    pipeline = load_reference_pipeline(source)
    pipeline.transformer.to(torch.bfloat16)
    pipeline.save_pretrained(str(root / "saved"), max_shard_size="500KB")
    assert len(list(root.glob("saved/transformer/*.safetensors"))) > 1
    return root / "saved"


def test_latents_match_diffusers(saved_checkpoint, tmp_path):
    model = h3_core.load(make_settings(tmp_path, model_repo=saved_checkpoint), compiled=False)
    actual = generate_latents(model, CLIP_REQUEST)
    expected = run_reference_pipeline(load_reference_pipeline(saved_checkpoint), model.plan(CLIP_REQUEST))
    assert compute_relative_error(actual.video, expected["latents"]) < 1e-4
    assert compute_relative_error(actual.audio, expected["audio_latents"]) < 1e-4


def test_nvfp4_rejects_indivisible_sizes(saved_checkpoint, tmp_path):
    with pytest.raises(h3_core.CheckpointError, match=r"ff\.net\.2.* cannot be converted: .*divisible"):
        h3_core.load(make_settings(tmp_path, model_repo=saved_checkpoint, quant="nvfp4"), compiled=False)
