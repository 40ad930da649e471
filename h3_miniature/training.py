"""Train a checkpoint from scratch. Each stage saves its state in DIRECTORY/training, so an interrupted run resumes."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from h3_engine.errors import InputError
from h3_engine.utils.atomic_files import read_json, write_atomically, write_json
from h3_engine.weights.configs import apply_defaults, get_weights_stem, read_processor, write_metadata_files
from h3_engine.weights.miniature import MARKER_FILE, write_pipeline_index
from h3_miniature import audio_vae, text_encoder, transformer, video_vae
from h3_miniature.corpus import build_corpus
from h3_miniature.loras import train_loras
from h3_miniature.transformer import StageConfig
from h3_miniature.upscaler import train_upscaler

VERSION = 3  # of the marker file and the saved states
_TASK_WEIGHTS = {
    "text": 30,
    "first": 7,
    "last": 6,
    "both": 4,
    "middle": 7,
    "unnamed middle": 16,
    "reference": 8,
    "extend": 18,
    "retake": 10,
    "soundtrack": 5,
    "mask": 3,
    "dub": 2,
}
# The second stage starts from the weights of the first.
_TRANSFORMER_STAGES = {
    "transformer": StageConfig(24_000, 3e-3, _TASK_WEIGHTS, dataset_batches=1500),
    "transformer_ref": StageConfig(500, 2e-4, {"reference": 1}, dataset_batches=100),
}
_VIDEO_VAE_STEPS, _AUDIO_VAE_STEPS = 10_000, 1500
_CORPUS_SIZE = 6000


def train_miniature(directory: Path, device: torch.device, scale: float = 1.0, use_compile: bool = True) -> None:
    """`scale` multiplies every stage's step count. Below 1 it also shrinks the datasets."""
    _start_or_resume_run(directory, scale)
    if not (directory / MARKER_FILE).exists():
        _train_components(directory, device, scale, use_compile)
    train_upscaler(directory, device, scale)
    train_loras(directory, device.type, scale)


def _start_or_resume_run(directory: Path, scale: float) -> None:
    manifest = {"version": VERSION, "share": scale}
    path = directory / "training" / "run.json"
    if path.exists():
        if (stored := read_json(path)) != manifest:
            raise InputError(f"{directory} contains a run with the settings {stored}; use those, or a new directory.")
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} exists and contains no run of this command; give a new directory.")
    write_json(path, manifest)


def _train_components(directory: Path, device: torch.device, scale: float, use_compile: bool) -> None:
    def scale_count(count: int) -> int:
        return math.ceil(count * scale)

    state_directory = directory / "training"
    torch.manual_seed(0)
    audio_model = audio_vae.train_vae(scale_count(_AUDIO_VAE_STEPS), device, state_directory / "audio_vae.pt")
    torch.manual_seed(0)
    video_model, filters = video_vae.train_vae(scale_count(_VIDEO_VAE_STEPS), device, state_directory / "vae.pt")
    text_model = text_encoder.init_text_encoder().bfloat16().float().to(device)

    configs = {"text_encoder": text_encoder.CONFIG}
    configs |= {name: apply_defaults(name, transformer.CONFIG) for name in _TRANSFORMER_STAGES}
    configs["vae"] = apply_defaults("vae", video_vae.CONFIG | {"latents_std": video_model.config.latents_std})
    configs["audio_vae"] = apply_defaults("audio_vae", audio_vae.CONFIG)
    write_metadata_files(directory, configs, text_encoder.train_bpe_merges(), min_image_side=32)
    _save_component(text_model, directory, "text_encoder", torch.bfloat16)
    _save_component(audio_model, directory, "audio_vae", torch.float32)
    _save_component(video_model, directory, "vae", torch.float16)

    logging.getLogger(__name__).info("Encoding the scenes and prompts")
    corpus_size = min(_CORPUS_SIZE, scale_count(_CORPUS_SIZE))
    corpus = build_corpus(text_model, read_processor(directory), audio_model, filters, corpus_size)
    torch.manual_seed(0)
    model = transformer.init_transformer().to(device)
    for name, stage in _TRANSFORMER_STAGES.items():
        num_steps = scale_count(stage.num_steps)
        dataset_batches = stage.dataset_batches * min(scale, 1)
        scaled_stage = replace(stage, num_steps=num_steps, dataset_batches=dataset_batches)
        transformer.train_transformer(model, corpus, scaled_stage, state_directory / f"{name}.pt", use_compile)
        _save_component(model, directory, name, torch.float16)
    write_pipeline_index(directory, str(directory.resolve()), configs)
    write_json(directory / MARKER_FILE, {"version": VERSION})


def _save_component(model: nn.Module, directory: Path, name: str, dtype: torch.dtype) -> None:
    tensors = {key: tensor.to("cpu", dtype).contiguous() for key, tensor in model.state_dict().items()}
    tensors.pop("lm_head.weight", None)  # tied to the embeddings
    with write_atomically(directory / name / f"{get_weights_stem(name)}.safetensors") as temp_path:
        save_file(tensors, temp_path, {"format": "pt"})
