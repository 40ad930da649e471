"""Component configs at the released and at test sizes, their upstream classes, and a checkpoint's metadata files."""

import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from h3_engine.utils.atomic_files import write_json

Configs = dict[str, dict[str, Any]]

DIFFUSERS_CLASSES = {
    "vae": AutoencoderKLMiniMaxH3,
    "audio_vae": AutoencoderKLMiniMaxH3Audio,
    "transformer": MiniMaxH3Transformer3DModel,
    "transformer_ref": MiniMaxH3Transformer3DModel,
}
SCHEDULER_SHIFTS = {"scheduler": 12.0, "audio_scheduler": 3.0}

# The generated vocabulary is the 256 bytes, then the special tokens, then any BPE merges.
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_SPECIAL_TOKENS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values(), "<d>", "</d>", "<|cutoff|>"),
    *("<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>"),
)

_TEXT_ENCODER_CONFIG = {
    "model_type": "qwen3_vl",
    "tie_word_embeddings": False,
    **{key: 256 + _SPECIAL_TOKENS.index(token) for key, token in _VISION_TOKENS.items()},
    "text_config": {
        "vocab_size": 151_936,
        "hidden_size": 5120,
        "intermediate_size": 25_600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rope_theta": 5_000_000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {
        "depth": 27,
        "deepstack_visual_indexes": [8, 16, 24],
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "out_hidden_size": 5120,
    },
}


def get_weights_stem(component: str) -> str:
    """Return the name of the component's released weight file, without shard number and suffix."""
    return "diffusion_pytorch_model" if component in DIFFUSERS_CLASSES else "model"


def merge_configs(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `base` with `overrides` applied recursively."""
    return {
        key: merge_configs(base.get(key) or {}, overrides.get(key, {})) if isinstance(value, Mapping) else value
        for key, value in {**base, **overrides}.items()
    }


def apply_defaults(component: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the keys that a diffusers config omits. The constructor defaults are the released values."""
    if component not in DIFFUSERS_CLASSES:
        return dict(config)
    model_class = DIFFUSERS_CLASSES[component]
    _, *parameters = inspect.signature(model_class.__init__).parameters.values()
    defaults = {p.name: list(p.default) if isinstance(p.default, tuple) else p.default for p in parameters}
    return {"_class_name": model_class.__name__, **defaults, **config}


def create_empty_reference_model(component: str, config: Mapping[str, Any]) -> Any:
    """Return the diffusers or transformers model, with its parameters on the meta device."""
    with init_empty_weights():
        if component == "text_encoder":
            return Qwen3VLForConditionalGeneration(Qwen3VLConfig.from_dict(merge_configs(config, {})))
        return DIFFUSERS_CLASSES[component].from_config(dict(config))


def _make_latent_statistics(num_channels: int) -> dict[str, list[float]]:
    """Return a different mean and std for each channel, so that a missing normalization changes the output."""
    return {
        "latents_mean": [round(0.3 * math.sin(channel + 1), 3) for channel in range(num_channels)],
        "latents_std": [round(1 + 0.3 * math.cos(2 * channel + 1), 3) for channel in range(num_channels)],
    }


def get_released_configs() -> Configs:
    """Return configs with the released sizes, and synthetic latent statistics and token ids."""
    configs = {
        "text_encoder": _TEXT_ENCODER_CONFIG,
        **{component: apply_defaults(component, {}) for component in DIFFUSERS_CLASSES},
    }
    return merge_configs(configs, {"vae": _make_latent_statistics(24), "audio_vae": _make_latent_statistics(32)})


def get_test_configs() -> Configs:
    """Return small configs for tests and quick benchmarks. The trained miniature has different sizes."""
    transformer = {
        "num_layers": 5,
        "num_refiner_layers": 1,
        "hidden_size": 96,
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "rope_freq_dim": 4,  # 3 axes of 4 pairs: three quarters of a head
        "ffn_dim": 128,
        "text_dim": 64,
        "freq_dim": 32,
        "time_embed_hidden_dim": 64,
        "time_embed_dim": 32,
    }
    text_config = {
        "vocab_size": 288,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 51,  # diffusers requires one layer after the layer that H3 reads
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_scaling": {"mrope_section": [4, 2, 2]},
    }
    vision_config = {
        "depth": 3,
        "deepstack_visual_indexes": [0, 1],
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "num_position_embeddings": 64,
        "out_hidden_size": 64,
    }
    overrides = {
        "transformer": transformer,
        "transformer_ref": transformer,
        "text_encoder": {"text_config": text_config, "vision_config": vision_config},
        "vae": {
            "block_out_channels": [2, 4, 8, 8, 16, 32],
            "layers_per_block": 1,
            "norm_num_groups": 2,
            "decoder_num_layers": 2,
            "decoder_num_attention_heads": 2,
            "decoder_attention_head_dim": 32,
            "decoder_ffn_mult": 2,
        },
        "audio_vae": {
            "encoder_dim": 2,
            "latent_dim": 64,
            "num_attention_heads": 2,
            "decoder_dim": 16,
            "decoder_rates": [5, 10, 16],  # each stage near the output's sample rate is slow on a CPU
            "decoder_kernel_sizes": [9, 20, 32],
            "resblock_kernel_sizes": [7],
            "resblock_dilation_sizes": [[5]],
        },
    }
    return merge_configs(get_released_configs(), overrides)


def write_metadata_files(
    directory: Path, configs: Configs, bpe_merges: Sequence[tuple[str, str]] = (), min_image_side: int = 256
) -> None:
    """Write configs, schedulers, tokenizer and processor. Images are upscaled to `min_image_side`**2 pixels."""
    for component, config in configs.items():
        write_json(directory / component / "config.json", config)
    for name, shift in SCHEDULER_SHIFTS.items():
        MiniMaxH3Scheduler(shift=shift).save_pretrained(directory / name)

    tokens = dict.fromkeys([*sorted(ByteLevel.alphabet()), *_SPECIAL_TOKENS, *map("".join, bpe_merges)])
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Qwen2Tokenizer(
        vocabulary, list(bpe_merges), extra_special_tokens=list(_SPECIAL_TOKENS[1:]), model_max_length=262_144
    )
    patch_config = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image_processor = Qwen2VLImageProcessor(
        size={"shortest_edge": min_image_side**2, "longest_edge": 4096**2}, **patch_config
    )
    video_processor = Qwen3VLVideoProcessor(size={"shortest_edge": 64**2, "longest_edge": 24 * 1024**2}, **patch_config)
    for name in ("tokenizer", "processor"):
        tokenizer.save_pretrained(directory / name)
    image_processor.save_pretrained(directory / "processor")
    video_processor.save_pretrained(directory / "processor")


def read_processor(directory: Path) -> Qwen3VLProcessor:
    """Load the processor with the tokenizer from tokenizer/, the only one that has H3's special tokens."""
    return Qwen3VLProcessor(
        Qwen2VLImageProcessor.from_pretrained(directory / "processor"),
        Qwen2Tokenizer.from_pretrained(directory / "tokenizer"),
        Qwen3VLVideoProcessor.from_pretrained(directory / "processor"),
    )
