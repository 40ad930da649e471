"""One differentiable forward over a complete clip: bidirectional as in `h3 generate`, or block-causal for streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from h3_engine import geometry
from h3_engine.kernels.reference.sdpa import compute_sdpa
from h3_engine.model.block import Block
from h3_engine.model.forward_context import ForwardContext
from h3_engine.model.transformer import AUDIO, NUM_TIMESTEP_SLOTS, VIDEO, LoraState, SequenceLayout, Transformer
from h3_engine.sampling.chunks import build_chunk_layout, build_text_layout, get_context_chunks, split_into_chunks
from h3_engine.sampling.sequence_layout import (
    build_sequence_layout,
    patchify_audio,
    patchify_video,
    unpatchify_audio,
    unpatchify_video,
)
from h3_engine.sampling.solver import CONDITION_TIMESTEP, TensorPair, stack_timesteps
from h3_engine.schema.stream_config import CLEAN_TIMESTEP, StreamConfig
from h3_train.flow_matching import sample_noise, sigma_to_timestep
from h3_train.fused_ops import split_heads
from h3_train.types import ClipShape, Example
from packing import TEXT_TAG, minimax_h3_packed_sequence

_CUDNN_MIN_SEQ_LEN = 4096  # cuDNN compiles a kernel for each length, and every image of a dataset may have its own


@dataclass(frozen=True)
class TrainingLayout:
    """A sequence and its attention pattern. Inputs and outputs are in clip order, whatever the sequence's order."""

    sequence: SequenceLayout
    group_sizes: list[int]  # lengths of the consecutive groups of tokens that attend to the same keys
    visible_groups: list[list[int]]  # for each group, the indices of the groups that it attends to
    context: TensorPair | None = None  # the tokens of keyframes and references, which precede the target's

    @property
    def is_causal(self) -> bool:
        return len(self.group_sizes) > 1

    @property
    def num_chunks(self) -> int:
        return len(self.group_sizes) - self.is_causal  # a causal layout's first group is the text

    def expand_to_tokens(self, values: TensorPair) -> TensorPair:
        """Expand video and audio `values` of shape (chunks,) to one value per video token and per audio token."""
        video, audio = (indices // NUM_TIMESTEP_SLOTS for indices in self.get_target_timestep_indices())
        return values[0][video], values[1][audio]

    def get_target_timestep_indices(self) -> TensorPair:
        """Return the timestep index of each generated video token and audio token."""
        timestep_indices = self.sequence.timestep_indices
        video, audio = timestep_indices[self.sequence.video_indices], timestep_indices[self.sequence.audio_indices]
        return video[video % NUM_TIMESTEP_SLOTS == VIDEO], audio[audio % NUM_TIMESTEP_SLOTS == AUDIO]

    def prepend_context(self, target: TensorPair) -> TensorPair:
        if self.context is None:
            return target
        return torch.cat([self.context[0], target[0]]), torch.cat([self.context[1], target[1]])


def patchify_latents(latents: TensorPair) -> TensorPair:
    return patchify_video(latents[0]), patchify_audio(latents[1])


def unpatchify_tokens(tokens: TensorPair, shape: ClipShape) -> TensorPair:
    return unpatchify_video(tokens[0], *shape.latent_shape), unpatchify_audio(tokens[1])


def build_bidirectional_layout(num_text_tokens: int, shape: ClipShape) -> TrainingLayout:
    num_latents, height, width = shape.latent_shape
    packed = minimax_h3_packed_sequence(
        text_len=num_text_tokens,
        latent_t=num_latents,
        latent_h=height,
        latent_w=width,
        audio_t=geometry.count_audio_latents(shape.num_frames),
        include_keyframe_cond=False,
    )
    sequence = build_sequence_layout(packed, torch.full((num_text_tokens,), TEXT_TAG))
    return TrainingLayout(sequence, [sequence.num_tokens], [[0]])


def build_example_layout(example: Example, generator: torch.Generator) -> TrainingLayout:
    """Return the bidirectional layout with the example's conditions, whose video has a trace of noise."""
    if example.conditions is None:
        return build_bidirectional_layout(len(example.text), example.shape)
    sequence, (video, audio) = example.conditions
    context = sample_noise(video, generator).lerp(video, CONDITION_TIMESTEP), audio
    return TrainingLayout(sequence, [sequence.num_tokens], [[0]], context)


def build_causal_layout(
    num_text_tokens: int, shape: ClipShape, stream_config: StreamConfig, position_gap: float = 0.0
) -> TrainingLayout:
    """Lay out the text, then the causal sampler's chunks. Each has its own timestep slots; the text's come last."""
    text = build_text_layout(num_text_tokens, origin=num_text_tokens)
    chunks = [
        build_chunk_layout(chunk, *shape.latent_shape[1:], num_text_tokens, position_gap * (index > 0))
        for index, chunk in enumerate(split_into_chunks(shape.num_frames, stream_config.chunk))
    ]
    groups = [text, *chunks]
    group_sizes = [group.num_tokens for group in groups]
    chunk_offsets = list(zip(chunks, torch.tensor(group_sizes).cumsum(0), strict=False))
    slot_sets = zip(groups, (len(chunks), *range(len(chunks))), strict=True)
    audio_indices = [offset + chunk.audio_indices.view(2, -1) for chunk, offset in chunk_offsets]  # by stereo channel
    sequence = SequenceLayout(
        positions=torch.cat([group.positions for group in groups]),
        modalities=torch.cat([group.modalities for group in groups]),
        timestep_indices=torch.cat([group.timestep_indices + NUM_TIMESTEP_SLOTS * index for group, index in slot_sets]),
        text_indices=text.text_indices,
        video_indices=torch.cat([offset + chunk.video_indices for chunk, offset in chunk_offsets]),
        audio_indices=torch.cat(audio_indices, dim=1).flatten(),
        num_tokens=sum(group_sizes),
        num_dense_tokens=sum(group_sizes),
    )
    visible_chunks = [(*get_context_chunks(index, stream_config.window), index) for index in range(len(chunks))]
    visible_groups = [[0, *(1 + index for index in indices)] for indices in visible_chunks]
    return TrainingLayout(sequence, group_sizes, [[0], *visible_groups])


def predict_velocities(
    transformer: Transformer,
    lora_state: LoraState,
    layout: TrainingLayout,
    text: Tensor,
    noisy: TensorPair,
    sigmas: TensorPair,
) -> TensorPair:
    """Return the velocities of the `noisy` video and audio tokens. `sigmas` have shape (chunks,)."""
    timesteps = stack_timesteps(*map(sigma_to_timestep, sigmas)).flatten()
    if layout.is_causal:
        timesteps = F.pad(timesteps, (0, NUM_TIMESTEP_SLOTS), value=CLEAN_TIMESTEP)
    sequence = transformer.embed_sequence(layout.sequence, text, *layout.prepend_context(noisy), lora_state)
    conditioning = transformer.embed_timesteps(timesteps.to(text.device), lora_state)
    return transformer(sequence, *noisy, conditioning, ForwardContext(attention_fn=partial(_attend_by_group, layout)))


def _attend_by_group(
    layout: TrainingLayout, block: Block, qkv: Tensor, cos: Tensor, sin: Tensor, _attention_metadata: Tensor
) -> Tensor:
    """Run unmasked attention per group, so that no mask is built and invisible chunks cost nothing."""
    splits = split_heads(block, qkv, cos, sin)
    if not layout.is_causal:
        return compute_sdpa(*(heads[None] for heads in splits), prefer_cudnn=len(qkv) >= _CUDNN_MIN_SEQ_LEN)
    q, k, v = (heads.split(layout.group_sizes) for heads in splits)

    def select_groups(groups: Sequence[Tensor], indices: list[int]) -> Tensor:
        return (groups[indices[0]] if len(indices) == 1 else torch.cat([groups[index] for index in indices]))[None]

    outputs = [
        compute_sdpa(q[index][None], select_groups(k, visible), select_groups(v, visible))
        for index, visible in enumerate(layout.visible_groups)
    ]
    return torch.cat(outputs)
