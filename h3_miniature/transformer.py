"""Flow matching training of diffusers' transformer on batches of examples."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import MiniMaxH3Transformer3DModel
from torch import Tensor, nn

from h3_engine.geometry import PATCH
from h3_engine.kernels.reference.sdpa import disable_cudnn_attention
from h3_engine.model.adaln_fold import NUM_MODALITIES
from h3_engine.model.transformer import AUDIO, NUM_TIMESTEP_SLOTS, VIDEO
from h3_engine.sampling.solver import stack_timesteps
from h3_engine.weights.configs import SCHEDULER_SHIFTS
from h3_miniature import audio_vae, scenes, video_vae
from h3_miniature.corpus import Corpus
from h3_miniature.examples import ExampleSize, sample_clip_example, sample_stream_example
from h3_miniature.optimization import autocast_bfloat16, fit_model
from h3_miniature.tensor_dataset import TensorDict, build_dataset, sample_batch
from h3_train import flow_matching
from packing import AUDIO_TAG, VIDEO_TAG

CONFIG = {
    "num_layers": 5,
    "num_refiner_layers": 0,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "attention_head_dim": 32,
    "rope_freq_dim": 4,
    "rope_theta": 413.5,  # its second frequency has a period of one VAE chunk
    "ffn_dim": 192,
    "text_dim": 64,
    "freq_dim": 16,
    "time_embed_hidden_dim": 64,
    "time_embed_dim": 16,  # equal to the AdaLN fold's rank, so that the fold is exact
}
AttentionMasks = Sequence[Tensor | None]  # one per example size

_VIDEO_FEATURES, _AUDIO_FEATURES = video_vae.ACTIVE_CHANNELS * PATCH**2, audio_vae.ACTIVE_CHANNELS  # per token
_AUDIO_LOSS_WEIGHT, _PROBE_LOSS_WEIGHT = 0.3, 0.1
_PROBED_BLOCK_INDEX = 2  # leaves two blocks that can use the shape feature
# Examples per step. The longer clip size covers nearly all of 5 s, and the stream size covers four chunks.
_CLIP_BATCH_SIZES = {ExampleSize(256, (0.1, 1.2)): 28, ExampleSize(640, (0.7, 1.5)): 12}
_STREAM_BATCH_SIZES = {ExampleSize(384, (0.7, 2)): 16}  # used by every stage, so that the block is compiled once


@dataclass(frozen=True)
class StageConfig:
    num_steps: int
    learning_rate: float
    task_weights: Mapping[str, float]
    dataset_batches: float  # the dataset's size, in batches


class PackedAttentionProcessor:
    """Attention within each of several examples that are packed into one sequence.

    diffusers gives all items of a batch the same layout and timesteps, which would waste most of a batch.
    """

    def __init__(self, batch_shapes: Sequence[Sequence[int]]) -> None:
        self.batch_shapes = [tuple(shape) for shape in batch_shapes]  # (examples, tokens) per example size

    def __call__(self, attn: Any, hidden: Tensor, rotary: tuple[Tensor, Tensor], masks: AttentionMasks) -> Tensor:
        cos, sin = (table[:, None].chunk(2, dim=-1)[0] for table in rotary)
        num_pairs, get_module = cos.shape[-1], attn.get_submodule

        def project_heads(name: str) -> list[Tensor]:
            x = get_module(f"to_{name}")(hidden[0]).unflatten(1, (-1, attn.head_dim))
            if name != "v":
                a, b, rest = get_module(f"norm_{name}")(x.float()).tensor_split([num_pairs, 2 * num_pairs], dim=-1)
                x = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
            batches = x.split([num_examples * num_tokens for num_examples, num_tokens in self.batch_shapes])
            return [x.unflatten(0, shape).transpose(1, 2) for x, shape in zip(batches, self.batch_shapes, strict=True)]

        outputs = map(F.scaled_dot_product_attention, project_heads("q"), project_heads("k"), project_heads("v"), masks)
        return get_module("to_out.0")(torch.cat([x.transpose(1, 2).flatten(0, 1) for x in outputs]).view(hidden.shape))


@torch.no_grad()
def init_transformer() -> MiniMaxH3Transformer3DModel:
    """The projections' weights are zero for the latent channels that the VAEs do not use."""
    model = MiniMaxH3Transformer3DModel(**CONFIG)
    for proj_in, proj_out, num_features in (
        (model.proj_in, model.proj_out, _VIDEO_FEATURES),
        (model.audio_proj_in, model.audio_proj_out, _AUDIO_FEATURES),
    ):
        proj_in.weight.normal_(std=0.6 / num_features**0.5)[:, num_features:] = 0
        proj_in.bias.normal_(std=0.8)
        # A velocity is mostly the negated noise.
        proj_out.weight.zero_()[:num_features] = -torch.linalg.pinv(proj_in.weight[:, :num_features])
        proj_out.bias.copy_(-proj_out.weight @ proj_in.bias)
    # The sinusoidal features are nearly linear for timesteps from 0 to 1, so large weights add the nonlinearity.
    time_linear = model.time_embedder.linear_1
    time_linear.weight.mul_(30)
    time_linear.bias.copy_(-(time_linear.weight * model.time_proj(torch.rand(len(time_linear.bias)) ** 2)).sum(1))
    model.norm_out.linear.weight.zero_()
    model.norm_out.linear.bias.zero_()
    for block in model.transformer_blocks:
        block.adaln_proj.linear.weight.zero_()
        block.adaln_proj.linear.bias.zero_().view(3, 6, -1)[:, 2::3] = 0.5  # the gates
        block.attn.norm_q.weight.fill_(1.5)
        block.attn.norm_k.weight.fill_(1.5)
        block.attn.to_k.weight.copy_(block.attn.to_q.weight)  # tokens initially attend to their neighbors
    return model


def predict_velocities(
    model: Any, tokens: TensorDict, timesteps: Tensor, masks: AttentionMasks
) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for every token, the video head's output, the audio head's output and the probed block's hidden state.

    Unlike in the model's `forward`, every token passes through every projection, so no shape depends on the data.
    """
    values, timestep_indices, input_types = tokens["values"], tokens["timestep_indices"], tokens["input_types"][:, None]
    video, audio = (
        F.linear(values[:, :num_features], projection.weight[:, :num_features], projection.bias)
        for projection, num_features in ((model.proj_in, _VIDEO_FEATURES), (model.audio_proj_in, _AUDIO_FEATURES))
    )
    text = model.token_refiner(model.context_embedder(values))
    states = [video.where(input_types == VIDEO_TAG, audio.where(input_types == AUDIO_TAG, text))[None]]
    embedding = model.time_embedder(model.time_proj(timesteps))
    rotary = model.rope(tokens["positions"])
    modulation_indices = timestep_indices * NUM_MODALITIES + tokens["modalities"]
    for block in model.transformer_blocks:
        states.append(block(states[-1], embedding, modulation_indices, rotary, masks))
    output = model.norm_out(states[-1], embedding, timestep_indices)[0]
    return model.proj_out(output), model.audio_proj_out(output), states[1 + _PROBED_BLOCK_INDEX][0]


def compute_losses(model: Any, probe: nn.Module, batches: Sequence[TensorDict]) -> dict[str, Tensor]:
    tokens = {name: torch.cat([batch[name].flatten(0, 1) for batch in batches]) for name in batches[0]}
    clean = tokens["values"].float()
    device = model.device
    shapes = [batch["modalities"].shape for batch in batches]
    # Stratified sampling of the sigmas reduces the gradient's variance.
    uniform = torch.cat([(torch.arange(n, device=device) + torch.rand(n, device=device)) / n for n, _ in shapes])
    sigmas = (flow_matching.shift_sigmas(uniform, SCHEDULER_SHIFTS[name]) for name in ("scheduler", "audio_scheduler"))
    timesteps = stack_timesteps(*map(flow_matching.sigma_to_timestep, sigmas)).flatten()
    batch_ids = torch.arange(len(uniform), device=device).split([num_examples for num_examples, _ in shapes])
    example_ids = torch.cat(
        [ids[:, None].expand(shape).flatten() for ids, shape in zip(batch_ids, shapes, strict=True)]
    )
    timestep_indices = tokens["timestep_indices"] + NUM_TIMESTEP_SLOTS * example_ids
    noise = torch.randn_like(clean)

    token_sigmas = (1 - timesteps[timestep_indices]) * (tokens["input_types"] >= 0)  # text gets no noise
    inputs = {"values": flow_matching.add_noise(clean, noise, token_sigmas), "timestep_indices": timestep_indices}
    masks = [
        batch["groups"][:, None, :, None] >= batch["groups"][:, None, None] if "groups" in batch else None
        for batch in batches
    ]
    video, audio, probed_states = predict_velocities(model, {**tokens, **inputs}, timesteps, masks)

    def compute_target_loss(velocity: Tensor, modality: int, timestep_slot: int, num_features: int) -> Tensor:
        mask = ((tokens["input_types"] == modality) & (tokens["timestep_indices"] == timestep_slot)).float()[:, None]
        loss = flow_matching.compute_loss(*(x[:, :num_features] * mask for x in (velocity, clean, noise)))
        return loss / mask.mean().clamp_min(1e-9)

    return {
        "video": compute_target_loss(video, VIDEO_TAG, VIDEO, _VIDEO_FEATURES),
        "audio": _AUDIO_LOSS_WEIGHT * compute_target_loss(audio, AUDIO_TAG, AUDIO, _AUDIO_FEATURES),
        "probe": _PROBE_LOSS_WEIGHT * compute_probe_loss(probe(probed_states), tokens),
    }


def compute_probe_loss(logits: Tensor, tokens: TensorDict) -> Tensor:
    """Return the video tokens' shape classification loss. Flow matching alone gives little signal about the shape."""
    mask = tokens["input_types"] == VIDEO_TAG
    return (F.cross_entropy(logits, tokens["shape_labels"].long(), reduction="none") * mask).sum() / mask.sum()


def _forward_in_bfloat16(block: nn.Module, hidden: Tensor, *arguments: object) -> Tensor:
    with autocast_bfloat16(hidden.device):
        return type(block).forward(block, hidden, *arguments)


def _forward_in_float32(adaln_proj: nn.Module, embedding: Tensor) -> Tensor:
    """The modulation's gradient is accumulated token by token, which needs float32."""
    with torch.autocast(embedding.device.type, enabled=False):
        return type(adaln_proj).forward(adaln_proj, embedding)


def train_transformer(
    model: MiniMaxH3Transformer3DModel, corpus: Corpus, stage: StageConfig, state_path: Path, use_compile: bool
) -> None:
    samplers = [
        (partial(sample_clip_example, corpus, stage.task_weights, size), n) for size, n in _CLIP_BATCH_SIZES.items()
    ]
    samplers += [(partial(sample_stream_example, corpus, size), n) for size, n in _STREAM_BATCH_SIZES.items()]
    rng = random.Random(0)
    datasets = []
    for sample_example, batch_size in samplers:
        seeds = rng.sample(range(2**32), math.ceil(batch_size * stage.dataset_batches))
        datasets.append((build_dataset(sample_example, seeds, model.device), batch_size))

    def sample_batches() -> list[TensorDict]:
        return [sample_batch(dataset, batch_size) for dataset, batch_size in datasets]

    model.set_attn_processor(PackedAttentionProcessor([batch["modalities"].shape for batch in sample_batches()]))
    for block in model.transformer_blocks:
        block.forward = partial(torch.compile(_forward_in_bfloat16, dynamic=False, disable=not use_compile), block)
        # With a partial in place of a bound method, each block would be compiled separately.
        block.adaln_proj.forward = MethodType(_forward_in_float32, block.adaln_proj)
    hidden_size = model.proj_in.out_features
    probe = nn.Sequential(nn.RMSNorm(hidden_size), nn.Linear(hidden_size, len(scenes.SHAPES), bias=False))
    nn.init.zeros_(probe.to(model.device).get_parameter("1.weight"))
    with disable_cudnn_attention():
        fit_model(
            nn.ModuleList([model, probe]),
            lambda: compute_losses(model, probe, sample_batches()),
            stage.num_steps,
            stage.learning_rate,
            state_path,
        )
