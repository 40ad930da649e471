"""The text encoder, random and frozen, and a BPE vocabulary in which each keyword of the prompts is one token."""

import json
import random
from typing import Any

import torch
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import BpeTrainer
from transformers import Qwen2Tokenizer

from h3_engine.prompting import Scene
from h3_engine.weights.configs import get_test_configs, merge_configs
from h3_engine.weights.random_init import create_random_reference_model
from h3_miniature import prompts, scenes

_VOCAB_SIZE = 768
_RESIDUAL_BRANCH_GAIN = 0.2  # keeps a token's embedding the largest term of its output

CONFIG = merge_configs(
    get_test_configs()["text_encoder"],
    {
        "tie_word_embeddings": True,
        "text_config": {
            "vocab_size": _VOCAB_SIZE,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
    },
)
PROMPT_SCENES = {  # the prompt builder's input, by task
    "text": Scene(5.17),
    "first": Scene(5.17, first_frame=True),
    "last": Scene(5.17, last_frame=True),
    "both": Scene(5.17, first_frame=True, last_frame=True),
    "reference": Scene(5.17, references=("<Picture 1>",)),
}


def train_bpe_merges() -> list[tuple[str, str]]:
    """Learn merges until every word that recurs in the training prompts is one token."""
    rng = random.Random(0)
    texts = [
        prompts.sample_training_prompt(subject, scene, rng, names_appearance)
        for subject in scenes.SUBJECTS * 4
        for scene in PROMPT_SCENES.values()
        for names_appearance in (True, False)
    ]
    tokenizer = Qwen2Tokenizer().backend_tokenizer
    trainer = BpeTrainer(
        vocab_size=_VOCAB_SIZE - 16, min_frequency=16, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*texts, *prompts.KEYWORDS * 16], trainer)
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]]


@torch.no_grad()
def init_text_encoder() -> Any:
    model = create_random_reference_model("text_encoder", CONFIG, seed=0)
    for layer in model.model.language_model.layers:
        layer.self_attn.o_proj.weight *= _RESIDUAL_BRANCH_GAIN
        layer.mlp.down_proj.weight *= _RESIDUAL_BRANCH_GAIN
    model.tie_weights()
    return model.eval()
