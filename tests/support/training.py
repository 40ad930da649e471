"""A checkpoint small enough to train in seconds, synthetic data for it, and checks that run on both CPU and GPU."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.synthetic_weights import random_part, write_random_checkpoint
from h3_engine import geometry
from h3_engine.offload.manager import OffloadManager
from h3_engine.settings import Precision
from h3_engine.weights.load import Weights, load_weights
from h3_engine.weights.source import open_checkpoint
from h3_train.base_model import build_frozen_base
from h3_train.config import parse_config
from h3_train.forward import build_bidirectional_layout
from h3_train.lora import init_lora
from h3_train.losses import compute_denoising_losses
from h3_train.placement import BasePlacement
from h3_train.trainer import Trainer
from h3_train.types import ClipShape, Example
from tests.support.cache import build_once, get_run_directory
from tests.support.checkpoints import make_settings
from tests.support.measures import compute_relative_error
from tests.support.media_files import write_video

CPU = torch.device("cpu")
TRANSFORMER_CONFIG = {
    "num_layers": 4,
    "hidden_size": 48,
    "ffn_dim": 64,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "rope_freq_dim": 4,
}
SHORT_SHAPE = ClipShape(num_frames=22, height=64, width=64)
LONG_SHAPE = ClipShape(num_frames=73, height=32, width=64)  # five chunks, so that one has left the attention window
TRAIN_ARGUMENTS = ["train", "clips", "--config", "run.toml", "-o"]


def make_generator(seed):
    return torch.Generator().manual_seed(seed)


@cache
def get_small_checkpoint(has_ref=False):
    overrides = {"transformer": TRANSFORMER_CONFIG, "transformer_ref": TRANSFORMER_CONFIG if has_ref else None}
    name = "small-checkpoint" + "-with-ref" * has_ref
    directory = build_once(name, lambda directory: write_random_checkpoint(directory, 1, overrides))
    return open_checkpoint(make_settings(model_repo=directory))


def make_small_settings(**fields):
    return make_settings(model_repo=get_small_checkpoint().directory, **fields)


@cache
def get_inference_transformer(precision=Precision.FP32):
    """Return the transformer as inference runs it: unsharded and without activation checkpointing."""
    settings = make_small_settings(quant=precision)
    return load_weights(open_checkpoint(settings), settings).components["transformer"]


def make_base(precision=Precision.FP32):
    return build_frozen_base(get_inference_transformer(precision), CPU)


def make_config(objective="flow", **table):
    table = {"version": 1, "objective": objective, "warmup": 0} | table
    return parse_config(table, get_run_directory(), get_small_checkpoint())[0]


def make_random_lora(seed, rank=4):
    """Randomize `up` too: its initial zeros would hide a wrong `down`."""
    lora = init_lora(get_inference_transformer().config, rank, make_generator(seed))
    generator = make_generator(seed + 1000)
    with torch.no_grad():
        for name, parameter in lora.named_parameters():
            if name.endswith("up"):
                parameter.normal_(0, 0.1, generator=generator)
    return lora


def make_example(seed, shape=SHORT_SHAPE, num_text_tokens=3, channels=(24, 32), std=0.5, device=CPU):
    """Return Gaussian latents with a different mean in each channel."""
    generator, num_audio_latents = make_generator(seed), geometry.count_audio_latents(shape.num_frames)
    video, audio = (
        std * torch.randn(size, generator=generator)
        + (0.5 + torch.arange(size[1])).sin().view(-1, *[1] * (len(size) - 2))
        for size in ((1, channels[0], *shape.latent_shape), (2, channels[1], num_audio_latents))
    )
    text = torch.randn(num_text_tokens, get_inference_transformer().config["text_dim"], generator=generator)
    return Example(text.to(device), shape, (video.to(device), audio.to(device)))


def make_trainer(transformer, config):
    """Return a trainer whose student, teacher and critic are different random LoRAs."""
    trainer = Trainer(transformer, config, make_random_lora(1), make_random_lora(2) if config.is_distillation else None)
    if config.is_distillation:
        trainer.objective.critic.load_state_dict(make_random_lora(3).state_dict())
    return trainer


def compute_flow_loss(transformer, lora, example):
    layout = build_bidirectional_layout(len(example.text), example.shape)
    return compute_denoising_losses(transformer, lora, example, layout, make_config(), make_generator(0))["loss"]


def flatten_gradients(lora):
    return torch.cat([parameter.grad.flatten() for parameter in lora.parameters()])


def check_bf16_gradients(objective, device):
    config, gradients = replace(make_config(objective, sampling={"steps": 1}), critic_steps=1), []
    for precision in (Precision.FP32, Precision.BF16):
        transformer = random_part("transformer", get_inference_transformer().config, precision, CPU)
        transformer.load_state_dict(get_inference_transformer().state_dict())
        trainer = make_trainer(build_frozen_base(transformer, device), config)
        trainer.compute_gradients([make_example(0, device=device)])
        gradients.append(flatten_gradients(trainer.student).cpu())
    assert gradients[1].dtype == torch.float32
    assert 0 < compute_relative_error(gradients[1], gradients[0]) < 0.15


def check_bf16_attention_gradients(objective, device):
    """At the released head size, a GPU uses FlashAttention for these short sequences."""
    config, gradients = {**get_inference_transformer().config, "num_layers": 2, "attention_head_dim": 128}, []
    transformers = [random_part("transformer", config, p, CPU) for p in (Precision.FP32, Precision.BF16)]
    transformers[1].load_state_dict(transformers[0].state_dict())  # in torch 2.11 a seed gives other values at bf16
    for transformer in transformers:
        trainer = Trainer(build_frozen_base(transformer, device), make_config(objective))
        trainer.compute_gradients([make_example(0, LONG_SHAPE, device=device)])
        gradients.append(trainer.student.blocks[0]["qkv"].up.grad.chunk(3))  # of Q, K and V
    for fp32_gradient, bf16_gradient in zip(*gradients, strict=True):
        assert 0 < compute_relative_error(bf16_gradient, fp32_gradient) < 0.15


def check_offloaded_gradients(device):
    """With no free memory every block is offloaded, and is copied at most once for each of the two passes."""
    source, config, example = get_inference_transformer(Precision.INT8), make_config(), make_example(0, device=device)
    resident = make_trainer(build_frozen_base(source, device), config)
    resident.compute_gradients([example])

    components = {"transformer": source}
    manager = OffloadManager(components, device, get_free_bytes=lambda _: 0)
    placement = BasePlacement(Weights(components, manager), config, 100, device, None)
    offloaded = Trainer(placement.transformer, config, make_random_lora(1), device=device)
    with placement.place_for_training(has_moments=False):
        assert manager.offloaded_blocks == {"transformer": (0, 1, 2, 3)}
        initial_bytes = manager.copied_bytes
        offloaded.compute_gradients([example])
        assert manager.resident_keys == {("transformer", index) for index in (-1, 0, 1)}  # ready for the next step
    assert manager.copied_bytes - initial_bytes <= 2 * len(source.blocks) * manager.groups["transformer", 0].nbytes
    assert compute_relative_error(flatten_gradients(offloaded.student), flatten_gradients(resident.student)) < 0.02


def write_dataset(directory, num_clips=4):
    """Write clips of 22 frames at 64x32, with captions. The first has no audio stream."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(num_clips):
        clicks_at = [0.2 * index] if index else None
        write_video(directory / f"clip{index}.mp4", 22 / 24, width=64, height=32, clicks_at=clicks_at)
        (directory / f"clip{index}.txt").write_text(f"Clip {index}" + "!" * index)
    return directory


def write_config(sampling="steps = 2", **values):
    """Write run.toml in the current directory. A value of None omits its key."""
    values = {"version": 1, "steps": 2, "rank": 4, "warmup": 0, "duration": 0.9, "sample_prompts": []} | values
    lines = [f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None]
    Path("run.toml").write_text("\n".join([*lines, "[sampling]", sampling]))


def read_losses(run_directory):
    return list(map(json.loads, Path(run_directory, "losses.jsonl").read_text().splitlines()))


def have_equal_weights(*paths):
    first, second = map(load_file, paths)
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)
