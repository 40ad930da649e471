"""The stages of generation, as plain functions over a LatentState. A pipeline is a function that calls them."""

import hashlib
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from h3_engine.geometry import OVERLAP_LATENTS
from h3_engine.kernels.backend import select_backend
from h3_engine.kernels.reference.sdpa import disable_cudnn_attention
from h3_engine.model.chunked_block import run_chunked_block
from h3_engine.model.forward_context import ForwardContext
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.model.transformer import VIDEO, LoraState, SequenceLayout, Transformer
from h3_engine.model.window_decoder import VideoStates
from h3_engine.model.window_layout import LatentShape
from h3_engine.pipeline import memory_budget
from h3_engine.pipeline.engine import Engine
from h3_engine.pipeline.layout import pack_task
from h3_engine.pipeline.preview import PreviewRenderer
from h3_engine.pipeline.replaced_weights import swap_parameters
from h3_engine.plan.tasks import ClipTask, Task
from h3_engine.sampling.denoise import iter_denoising_steps
from h3_engine.sampling.latent_state import ConditionLatents, LatentState
from h3_engine.sampling.noise import NoiseSource
from h3_engine.sampling.sequence_layout import (
    build_sequence_layout,
    patchify_audio,
    patchify_video,
    unpatchify_audio,
    unpatchify_video,
)
from h3_engine.sampling.sequence_parallel import make_parallel_context
from h3_engine.sampling.solver import CONDITION_TIMESTEP, TensorPair, get_step_sigmas, predict_clean
from h3_engine.schema.events import Latents, Progress
from h3_engine.settings import Precision
from h3_engine.vae import encoder as vae_encoder
from h3_engine.vae.addon_decoders import make_video_decoder
from h3_engine.vae.decoder import FullDecoder, decode_audio
from h3_engine.vae.parallel_decoder import iter_decoded_frames_parallel
from h3_engine.weights.load import Weights

_PROMPT_CACHE_SIZE = 4


def encode_prompt(engine: Engine, prompt_inputs: PromptInputs, prefetch: str | None = None) -> Tensor:
    """Return the prompt's embedding on the CPU, from the engine's memory or disk cache if it is there."""
    digest = compute_prompt_digest(prompt_inputs)
    cache = engine.prompt_cache
    if digest not in cache:
        store = engine.embedding_store
        if store is None or (embedding := store.read_embedding(digest)) is None:
            embedding = run_text_encoder(engine.weights, prompt_inputs, engine.device, engine.precision, prefetch)
            if store is not None and embedding.isfinite().all():
                store.write_embedding(digest, embedding)
        cache[digest] = embedding
        if len(cache) > _PROMPT_CACHE_SIZE:
            cache.popitem(last=False)
    cache.move_to_end(digest)
    return cache[digest]


def run_text_encoder(
    weights: Weights,
    prompt_inputs: PromptInputs,
    device: torch.device,
    precision: Precision,
    prefetch: str | None = None,
) -> Tensor:
    """Return the prompt's embedding on the CPU. `prefetch` names the component that runs next."""
    num_bytes = memory_budget.get_text_encoder_bytes(len(prompt_inputs.token_ids), precision, select_backend(device))
    with weights.on_device("text_encoder", num_bytes, then=prefetch) as text_encoder, disable_cudnn_attention():
        return text_encoder(prompt_inputs, device).cpu()


def compute_prompt_digest(prompt_inputs: PromptInputs) -> str:
    digest = hashlib.sha256()
    for name, tensor in {"tokens": prompt_inputs.token_ids, **prompt_inputs.vision_inputs}.items():
        digest.update(f"{name}{tensor.shape}".encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def get_next_component(task: Task) -> str:
    """Return the component that `task` runs after the text encoder."""
    return "vae" if task.encodes_images else task.transformer


def encode_conditions(
    engine: Engine, task: Task, cache: dict[str, ConditionLatents], previous_latents: Latents | None = None
) -> Generator[Progress, None, LatentState]:
    """Return the state that the task's conditions define. Those that `cache` lacks are encoded and added to it."""
    state = LatentState()
    encoder = _VaeConditionEncoder(engine, task.transformer, previous_latents)
    for condition in task.conditions:
        if condition.name not in cache:
            cache[condition.name] = condition.encode(encoder)
        video, audio = (None if latents is None else latents.to(engine.device) for latents in cache[condition.name])
        condition.apply(state, ConditionLatents(video, audio))
        if condition.shape.encodes_images:
            yield Progress("condition", 1, 2)
    return state


@dataclass(frozen=True)
class _VaeConditionEncoder:
    engine: Engine
    prefetch: str
    previous_latents: Latents | None

    def encode_video(self, frames: np.ndarray) -> Tensor:
        with self.engine.weights.on_device("vae", memory_budget.VIDEO_ENCODER_BYTES, then=self.prefetch) as vae:
            return vae_encoder.encode_video(vae, frames, self.engine.device).cpu()

    def encode_audio(self, waveform: np.ndarray) -> Tensor:
        with self.engine.weights.on_device("audio_vae", memory_budget.AUDIO_VAE_BYTES, then=self.prefetch) as vae:
            return vae_encoder.encode_audio(vae, waveform, self.engine.device).cpu()


def start_noise(engine: Engine, task: ClipTask) -> NoiseSource:
    """Return the task's noise for `denoise`.

    Context videos take their noise from the generator first. Without any, the target video's noise is sampled in the
    background while other stages run.
    """
    if any(condition.shape.is_context and condition.shape.num_frames for condition in task.conditions):
        return NoiseSource(task.seed)
    config = cast(Transformer, engine.weights.components[task.transformer]).config
    return NoiseSource(task.seed, (1, config["in_channels"], *task.latent_shape))


def denoise(
    engine: Engine,
    task: ClipTask,
    text: Tensor,
    state: LatentState,
    render_preview: PreviewRenderer | None = None,
    noise: NoiseSource | None = None,
) -> Generator[Progress, None, LatentState]:
    """Return a state whose `video` and `audio` are the window's clean latents, yielding after each step.

    With `render_preview`, each Progress carries a preview. `noise` is the result of `start_noise`.
    """
    params = task.sampling
    layout = _build_layout(engine, task, state)
    working_bytes, use_chunked_blocks = _plan_denoising_memory(engine, task, layout)
    context = make_parallel_context() if engine.sequence_parallel else ForwardContext()
    last_video_states: deque[Tensor] = deque(maxlen=1)
    if task.decoder_component == "pixel_head":
        context = replace(context, on_video_states=last_video_states.append)

    with (
        engine.weights.on_device(task.transformer, working_bytes, then=task.decoder_component) as transformer,
        engine.lora_manager.activate(task.transformer, params.loras) as lora_state,
    ):
        if use_chunked_blocks:
            block_fn = partial(_run_block_in_chunks, engine.weights, task.transformer, lora_state)
            context = replace(context, block_fn=block_fn)
        noise = noise or NoiseSource(task.seed)
        context_video, initial_tokens = _sample_initial_tokens(transformer, task, state, noise, engine.device)
        initial_video, initial_audio = initial_tokens
        steps = iter_denoising_steps(
            transformer,
            layout,
            text,
            torch.cat([*context_video, initial_video]),
            torch.cat([*map(patchify_audio, state.context_audio), initial_audio]),
            params,
            lora_state,
            noise.generator,
            strength=state.strength,
            context=context,
        )
        for num_finished_steps, step in enumerate(steps, start=1):
            preview = None
            # The last step of a pixel head's adapter predicts pixels, which follow at once, and not clean latents.
            is_pixel_step = task.decoder_component == "pixel_head" and step.index == params.steps - 1
            if render_preview is not None and not is_pixel_step:
                predicted_video = predict_clean(step.inputs[0], step.velocities[0], step.video_sigma)
                preview_tokens = _merge_tokens(initial_video, predicted_video, state.video_conditioning_mask)
                preview = render_preview(preview_tokens, task.latent_shape)
            yield Progress("sample", num_finished_steps, len(params.step_range), preview=preview)

    video, audio = _assemble_latents(state, initial_tokens, step.outputs, task.latent_shape)
    video_states = VideoStates(last_video_states[0], step.timesteps[VIDEO, None]) if last_video_states else None
    return LatentState(video, audio, video_states=video_states, used_chunked_blocks=use_chunked_blocks)


def _build_layout(engine: Engine, task: ClipTask, state: LatentState) -> SequenceLayout:
    """Pack the task's sequence, padded to the length of a fixed-length compiled package if it fits in one."""
    fixed_length = None if engine.sequence_parallel else engine.fixed_length
    is_padded = fixed_length is not None and task.seq_len <= fixed_length
    packed = pack_task(task, fixed_length if is_padded else None)
    return build_sequence_layout(
        packed, task.prompt_inputs.modalities, state.video_conditioning_mask, state.audio_token_mask, is_padded
    )


def _plan_denoising_memory(engine: Engine, task: ClipTask, layout: SequenceLayout) -> tuple[int, bool]:
    """Return the GPU bytes to reserve besides the weights, and whether the blocks must run in chunks to fit."""
    step_cache_bytes = memory_budget.STEP_CACHE_TOKEN_BYTES * task.seq_len if task.sampling.cached_steps else 0
    padded_seq_len = len(layout.modalities)
    precision = engine.precision
    backend = engine.backend

    def get_total_bytes(block_bytes: int) -> int:
        return engine.lora_manager.get_required_bytes(task.sampling.loras, task.seq_len, block_bytes + step_cache_bytes)

    unchunked_bytes = get_total_bytes(memory_budget.get_denoising_bytes(padded_seq_len, precision, backend))
    if engine.sequence_parallel or engine.weights.can_reserve(task.transformer, unchunked_bytes):
        return unchunked_bytes, False
    chunked_bytes = get_total_bytes(memory_budget.get_chunked_denoising_bytes(padded_seq_len, precision, backend))
    return min(chunked_bytes, unchunked_bytes), chunked_bytes < unchunked_bytes


def _run_block_in_chunks(
    weights: Weights, name: str, lora_state: LoraState, block_index: int, *arguments: Any
) -> Tensor:
    """A `BlockFn` that uses less memory. It skips the module's hooks, so it loads and swaps the weights itself."""
    weights.prepare_block(name, block_index)
    block = cast(Transformer, weights.components[name]).get_block(block_index)
    with swap_parameters(block, lora_state.replaced_parameters.get(f"blocks.{block_index}", {})):
        return run_chunked_block(block, *arguments)


def _sample_initial_tokens(
    transformer: Transformer, task: ClipTask, state: LatentState, noise: NoiseSource, device: torch.device
) -> tuple[list[Tensor], TensorPair]:
    """Return the tokens of each context video, and the target's video and audio tokens before the first step."""

    def sample_noise(*shape: int) -> Tensor:
        return noise.sample_noise(*shape).to(device)

    clean_context = (
        clean.bfloat16().float() if task.sampling.bf16_keyframes else clean for clean in state.context_video
    )
    context_video = [sample_noise(*clean.shape).lerp(clean, CONDITION_TIMESTEP) for clean in clean_context]
    video = patchify_video(sample_noise(1, transformer.config["in_channels"], *task.latent_shape))
    audio = sample_noise(2 * len(task.window.audio_range), transformer.config["audio_in_channels"])
    if state.video is not None:
        params = task.sampling
        is_refinement = params.first_step > 0 and not params.keeps_schedule
        sigma = get_step_sigmas(params)[params.first_step][0] if is_refinement else state.strength
        timesteps = torch.full((len(video), 1), 1 - sigma, device=device)
        if state.video_conditioning_mask is not None:
            timesteps[state.video_conditioning_mask] = CONDITION_TIMESTEP
        video = video.lerp(patchify_video(state.video), timesteps)
    if state.audio is not None and (audio_mask := state.audio_token_mask) is not None:
        audio = torch.where(audio_mask[:, None].to(device), patchify_audio(state.audio), audio)
    return [patchify_video(latents) for latents in context_video], (video, audio)


def _assemble_latents(
    state: LatentState, initial_tokens: TensorPair, generated_tokens: TensorPair, latent_shape: LatentShape
) -> TensorPair:
    """Return the video and audio latents: the generated tokens, the conditioning tokens, and `state.overlap`."""
    (video, audio), (generated_video, generated_audio) = initial_tokens, generated_tokens
    if state.video is not None:  # the conditioning tokens in `initial_tokens` have a small amount of noise
        video = patchify_video(state.video)
    video = unpatchify_video(_merge_tokens(video, generated_video, state.video_conditioning_mask), *latent_shape)
    audio = unpatchify_audio(_merge_tokens(audio, generated_audio, state.audio_token_mask))
    if state.overlap.video is not None:
        video[:, :, :OVERLAP_LATENTS] = state.overlap.video
    if state.overlap.audio is not None:
        audio[:, :, : state.overlap.audio.shape[2]] = state.overlap.audio
    return video, audio


def _merge_tokens(conditioning: Tensor, generated: Tensor, conditioning_mask: Tensor | None) -> Tensor:
    """Return `conditioning` with the tokens outside `conditioning_mask` replaced by `generated`."""
    if conditioning_mask is None:
        return generated
    return conditioning.index_put(((~conditioning_mask).nonzero()[:, 0],), generated)


def decode_video(
    engine: Engine, latents: Tensor, component: str = "vae", states: VideoStates | None = None
) -> Iterator[Tensor]:
    """Yield batches of RGB frames, float32 (3, frames, height, width). Secondary ranks yield none."""
    is_parallel = engine.sequence_parallel and component == "vae"  # an add-on needs the whole window
    if engine.is_secondary_rank and not is_parallel:
        return
    _, _, num_latents, height, width = latents.shape
    latent_shape = num_latents, height, width
    num_bytes = memory_budget.get_decoding_bytes(component, latent_shape, engine.precision, engine.backend)
    with engine.weights.on_device(component, num_bytes) as module:
        if is_parallel:
            yield from iter_decoded_frames_parallel(FullDecoder(module), latents)
        else:
            yield from make_video_decoder(module).iter_frames(latents, states)


def decode_waveform(engine: Engine, latents: Tensor, prefetch: str = "vae") -> np.ndarray:
    """Return float32 (2, samples)."""
    with engine.weights.on_device("audio_vae", memory_budget.AUDIO_VAE_BYTES, then=prefetch) as audio_vae:
        return decode_audio(audio_vae, latents).cpu().numpy()
