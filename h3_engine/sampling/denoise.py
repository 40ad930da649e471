"""The denoising loop of every clip. Modes differ only in their layout: positions, and which tokens are conditions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from h3_engine.model.forward_context import ForwardContext
from h3_engine.model.transformer import AUDIO, VIDEO, LoraState, SequenceLayout, Transformer
from h3_engine.sampling.params import SamplingParams
from h3_engine.sampling.solver import TensorPair, check_finite, make_scheduler, stack_timesteps
from h3_engine.sampling.step_cache import StepCache

SPARSE_MIN_SEQ_LEN = 12_288


@dataclass(frozen=True)
class DenoisingStep:
    """One finished step. Its tensors hold only the generated tokens."""

    index: int
    timesteps: Tensor  # (4,); see `stack_timesteps`
    video_sigma: float  # of `inputs`
    inputs: TensorPair
    velocities: TensorPair
    outputs: TensorPair


def get_sparse_steps(params: SamplingParams, seq_len: int) -> range:
    """Return the indices of the steps that use sparse attention."""
    if not params.sparse or seq_len < SPARSE_MIN_SEQ_LEN:
        return range(0)
    # The first steps determine the composition, and whether the clip follows a reference video.
    default_dense_steps = 2 if params.has_reference_video else 1
    dense_steps = default_dense_steps if params.dense_steps is None else params.dense_steps
    return range(max(params.first_step, dense_steps), params.steps)


def iter_denoising_steps(
    transformer: Transformer,
    layout: SequenceLayout,
    text: Tensor,
    video: Tensor,
    audio: Tensor,
    params: SamplingParams,
    lora_state: LoraState,
    generator: torch.Generator,
    *,
    strength: float = 1.0,
    context: ForwardContext | None = None,
) -> Iterator[DenoisingStep]:
    """Denoise the generated tokens, yielding after each step. The last step's `outputs` are the result.

    `video` and `audio` hold all tokens of their modality: conditions, and noise for the generated ones. The generated
    video tokens start at sigma `strength`.
    """
    sequence = transformer.embed_sequence(layout, text, video, audio, lora_state)
    check_finite("the prompt or an input file", sequence.hidden)
    inputs = (
        video[layout.timestep_indices[layout.video_indices] == VIDEO],
        audio[layout.timestep_indices[layout.audio_indices] == AUDIO],
    )
    schedulers = make_scheduler(params.video_shift, params, strength), make_scheduler(params.audio_shift, params)
    all_timesteps = stack_timesteps(*(scheduler.timesteps for scheduler in schedulers)).to(text.device)
    sparse_steps = get_sparse_steps(params, layout.num_tokens)
    context = context or ForwardContext()
    step_cache = StepCache(context.block_fn or transformer.run_block, len(transformer.blocks))

    for index in params.step_range:
        timesteps = all_timesteps[index]
        keep_ratio = params.keep_ratio if index in sparse_steps else None
        step_context = replace(context, keep_ratio=keep_ratio)
        if params.cached_steps:
            block_fn = step_cache.reuse_block if index in params.cached_steps else step_cache.compute_block
            step_context = replace(step_context, block_fn=block_fn)
        velocities = transformer(sequence, *inputs, transformer.embed_timesteps(timesteps, lora_state), step_context)
        video, audio = (
            scheduler.step(velocity, scheduler.timesteps[index], tokens, generator, return_dict=False)[0]
            for scheduler, velocity, tokens in zip(schedulers, velocities, inputs, strict=True)
        )
        check_finite(f"step {index + 1} of {params.steps}", video, audio)
        yield DenoisingStep(index, timesteps, float(schedulers[0].sigmas[index]), inputs, velocities, (video, audio))
        inputs = video, audio
