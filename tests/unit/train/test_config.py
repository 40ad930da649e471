from dataclasses import replace

import pytest

from h3_engine.errors import InputError
from h3_engine.weights.manifest import MergedLora
from h3_train.config import parse_config, read_config
from tests.support.training import get_small_checkpoint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = 5", "version is missing"),
        ("version = 2", "version is 2"),
        ("version = 1\nsteps = ", "is not valid TOML"),
        ("version = 1\nlr = 0.1", "'lr' is unknown; use .*learning_rate"),
        ("version = 1\n[sampling]\nseed = 1", "'seed' of sampling is unknown"),
        ("version = 1\n[sampling]\nmatch_moments = 1", "'match_moments' of sampling is unknown"),
        ("version = 1\nsampling = 4", r"write it as a \[sampling\] table"),
        ("version = 1\nobjective = ['flow']", "choose flow, diffusion-forcing"),
        ("version = 1\nlearning_rate = nan", "learning_rate is nan"),
        ("version = 1\nrank = true", "rank is True"),
        ("version = 1\nstart = 3", "start is 3; give the path of a file"),
        ("version = 1\ncritic_steps = 2", "only for self-forcing and few-step"),
        ("version = 1\nsampling.window = 2", "sampling.window is only for diffusion-forcing and self-forcing"),
        ("version = 1\nobjective = 'few-step'\nfirst_frame = true", "first_frame is only for flow"),
        ("version = 1\ntrigger = ' '", "trigger is blank"),
        ("version = 1\nsampling.steps = 0", "sampling.steps is 0"),
        ("version = 1\nsample_prompts = 'A fox.'", "give a list"),
        ("version = 1\nsample_prompts = ['A fox.', ' ']", "sample prompt 2 is blank"),
        ("version = 1\nobjective = 'few-step'\nteacher = '~nobody-here/gone'", "gone was not found"),
    ],
)
def test_invalid_config_is_rejected(text, message, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=f"run.toml.*{message}"):
        read_config(tmp_path / "run.toml", get_small_checkpoint())


def test_causal_objective_rejects_a_store_with_a_merged_causal_lora(tmp_path):
    merged_loras = (MergedLora("causal.safetensors", "", 1.0, ("transformer",), True, {}),)
    checkpoint = replace(get_small_checkpoint(), merged=merged_loras)
    with pytest.raises(InputError, match="is a causal LoRA, merged into these weights"):
        parse_config({"version": 1, "objective": "self-forcing"}, tmp_path, checkpoint)
