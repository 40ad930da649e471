"""The clip pipeline: encode, denoise and decode one window. A generator, since ZeroGPU cancels only at a yield."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from h3_engine.distributed.group import broadcast_object
from h3_engine.geometry import (
    CHUNK_FRAMES,
    CHUNK_LATENTS,
    OVERLAP_LATENTS,
    Window,
    count_video_latents,
    get_replay_windows,
)
from h3_engine.model.window_decoder import VideoStates
from h3_engine.pipeline import composite, memory_budget, stages
from h3_engine.pipeline.approximations import list_approximations
from h3_engine.pipeline.engine import Engine
from h3_engine.pipeline.preview import PreviewRenderer, fit_latent_rgb_factors, render_decoded_preview, render_preview
from h3_engine.pipeline.task_context import ContinuationState, TaskContext, TaskEvent
from h3_engine.pipeline.upscale import denoise_upscaled
from h3_engine.plan.tasks import ClipTask
from h3_engine.sampling.latent_state import ConditionLatents, LatentState
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Event, Latents, Progress, TaskFinished
from h3_engine.utils.timers import time_stage
from h3_engine.vae.decoder import FullDecoder
from h3_engine.vae.host_copy import iter_host_yuv


@dataclass
class _EncodedInputs:
    """The prompt embeddings and condition latents that this task has computed, or inherited from the previous one."""

    prompt_embeddings: dict[str, Tensor]
    condition_latents: dict[str, ConditionLatents]


@torch.no_grad()
def run_clip_task(engine: Engine, task: ClipTask, context: TaskContext) -> Generator[TaskEvent, None, None]:
    stage_seconds: dict[str, float] = {}
    timed = partial(time_stage, stage_seconds, engine.device)
    previous = context.continuation
    inputs = _EncodedInputs(dict(previous.prompt_embeddings), dict(previous.condition_latents))
    rgb_factors, base_state = previous.latent_rgb_factors, None
    for addon in filter(None, (*task.addons, context.preview_decoder)):
        engine.weights.load_addon(addon)

    yield Progress("condition", 0, 2)
    noise = stages.start_noise(engine, task) if task.upscaler is None else None
    if engine.is_secondary_rank:
        inputs = _receive_encoded_inputs(engine, task, inputs)
    with timed("prompt"):
        prompt_digest = stages.compute_prompt_digest(task.prompt_inputs)
        text = _get_prompt_embedding(engine, task, inputs, prompt_digest).to(engine.device)
    yield Progress("condition", 1, 2)
    with timed("encode"):
        state = yield from stages.encode_conditions(engine, task, inputs.condition_latents, previous.previous_latents)
        if task.base_task is not None:
            base_state = yield from stages.encode_conditions(engine, task.base_task, inputs.condition_latents)
        if engine.sequence_parallel and not engine.is_secondary_rank:
            broadcast_object(lambda: inputs)
        if context.previews and context.preview_decoder is None and rgb_factors is None:
            rgb_factors = _fit_rgb_factors(engine, task)

    yield Progress("sample", 0, task.num_steps)
    with timed("sample"), _open_preview_renderer(engine, context, rgb_factors) as render:
        if task.upscaler is None:
            state = yield from stages.denoise(engine, task, text, state, render, noise)
        else:
            state = yield from denoise_upscaled(engine, task, text, state, base_state, render)
    assert state.video is not None
    assert state.audio is not None
    latents = Latents(state.video.cpu().numpy(), state.audio.cpu().numpy())
    yield get_appended_latents(task, latents)
    blender = composite.WindowBlender(previous.tail_frames if task.overlap else None)
    yield from _decode_windows(engine, task, state, blender, stage_seconds)

    if context.next_task_kind == "window":
        yield _make_window_continuation(task, inputs, prompt_digest, latents, blender, rgb_factors)
    elif context.next_task_kind == "variation":
        yield ContinuationState(inputs.prompt_embeddings, inputs.condition_latents, latent_rgb_factors=rgb_factors)
    elif rgb_factors is not previous.latent_rgb_factors:
        yield ContinuationState(latent_rgb_factors=rgb_factors)
    approximations = list_approximations(task, engine.precision, engine.backend)
    yield TaskFinished(stage_seconds, approximations, used_chunked_blocks=state.used_chunked_blocks)


def _receive_encoded_inputs(engine: Engine, task: ClipTask, inputs: _EncodedInputs) -> _EncodedInputs:
    """Load the transformer while rank 0 encodes the prompt and the conditions, and return rank 0's results."""
    num_bytes = memory_budget.get_denoising_bytes(task.seq_len, engine.precision, engine.backend)
    with engine.weights.on_device(task.transformer, num_bytes):
        return broadcast_object(lambda: inputs)


def _get_prompt_embedding(engine: Engine, task: ClipTask, inputs: _EncodedInputs, digest: str) -> Tensor:
    """Encode the task's prompt into `inputs` under its `digest`, unless it is already there."""
    if digest not in inputs.prompt_embeddings:
        prefetch = stages.get_next_component(task)
        inputs.prompt_embeddings[digest] = stages.encode_prompt(engine, task.prompt_inputs, prefetch)
    return inputs.prompt_embeddings[digest]


def _make_window_continuation(
    task: ClipTask,
    inputs: _EncodedInputs,
    prompt_digest: str,
    latents: Latents,
    blender: composite.WindowBlender,
    rgb_factors: np.ndarray | None,
) -> ContinuationState:
    """Keep only what the next window can use: this prompt, the shared conditions, and what it continues from."""
    shared_names = (condition.name for condition in task.conditions if condition.is_shared_by_windows)
    return ContinuationState(
        prompt_embeddings={prompt_digest: inputs.prompt_embeddings[prompt_digest]},
        condition_latents={name: inputs.condition_latents[name] for name in shared_names},
        previous_latents=latents,
        latent_rgb_factors=rgb_factors,
        tail_frames=blender.tail_frames.half().cpu() if blender.tail_frames is not None and task.decoder else None,
    )


@contextmanager
def _open_preview_renderer(
    engine: Engine, context: TaskContext, rgb_factors: np.ndarray | None
) -> Iterator[PreviewRenderer | None]:
    if not context.previews:
        yield None
    elif context.preview_decoder is None:
        yield partial(render_preview, factors=torch.tensor(rgb_factors, device=engine.device))
    else:
        with engine.weights.on_device(context.preview_decoder.name, 0) as decoder:
            yield partial(render_decoded_preview, decoder=decoder)


def _fit_rgb_factors(engine: Engine, task: ClipTask) -> np.ndarray:
    num_bytes = memory_budget.get_decoder_bytes(task.num_pixels, engine.precision, engine.backend)
    with engine.weights.on_device("vae", num_bytes, then=task.transformer) as vae:
        return fit_latent_rgb_factors(FullDecoder(vae), len(vae.config["latents_mean"]), engine.device)


def get_appended_latents(task: ClipTask, latents: Latents) -> Latents:
    """Return the window's latents without its overlap, preceded by the saved latents that it extends, if any."""
    if not task.window.start or task.overlap is None:
        return latents
    video, audio = latents.video[:, :, OVERLAP_LATENTS:], latents.audio[:, :, task.overlap.num_audio_latents :]
    if (saved := task.saved_latents) is not None:
        return Latents(np.concatenate([saved.video, video], 2), np.concatenate([saved.audio, audio], 2))
    return Latents(video, audio)


def _decode_windows(
    engine: Engine,
    task: ClipTask,
    state: LatentState,
    blender: composite.WindowBlender,
    stage_seconds: dict[str, float],
) -> Iterator[Event]:
    assert state.video is not None
    assert state.audio is not None
    timed = partial(time_stage, stage_seconds, engine.device)
    num_saved_frames = 0 if task.saved_latents is None else task.window.start + CHUNK_FRAMES
    num_decoded = 0
    num_frames = num_saved_frames + len(task.window.output_range)
    yield Progress("decode", num_decoded, num_frames)
    for window, video_latents, audio_latents in _iter_windows(task, state.video, state.audio):
        if not engine.is_secondary_rank:
            with timed("decode_audio"):
                waveform = _get_output_waveform(engine, task, window, audio_latents)
            yield DecodedAudio(waveform)
        with timed("decode_video"):
            frames = _iter_frames(engine, task, video_latents, state.video_states, blender)
            for yuv in iter_host_yuv(composite.crop_frames(frames, window)):
                yield DecodedFrames(yuv)
                num_decoded += len(yuv)
                yield Progress("decode", num_decoded, num_frames)


def _iter_windows(task: ClipTask, video: Tensor, audio: Tensor) -> Iterator[tuple[Window, Tensor, Tensor]]:
    """Yield the windows to decode, with their latents: those of the saved latents, if any, then the task's own."""
    if (saved := task.saved_latents) is not None:
        for window in get_replay_windows(saved.num_frames):
            start = window.start // CHUNK_FRAMES * CHUNK_LATENTS
            saved_video = saved.video[:, :, start : start + count_video_latents(window.num_frames)]
            saved_audio = saved.audio[:, :, window.audio_range.start : window.audio_range.stop]
            yield window, torch.tensor(saved_video, device=video.device), torch.tensor(saved_audio, device=video.device)
    yield task.window, video, audio


def _get_output_waveform(engine: Engine, task: ClipTask, window: Window, latents: Tensor) -> np.ndarray:
    soundtrack = task.soundtrack if window == task.window else None
    if soundtrack is not None and soundtrack.conditioning_mask.all():
        return soundtrack.waveform[:, composite.get_output_samples(window)]
    waveform = stages.decode_waveform(engine, latents, prefetch=task.decoder_component)
    return composite.composite_audio(waveform, soundtrack, window)


def _iter_frames(
    engine: Engine, task: ClipTask, latents: Tensor, states: VideoStates | None, blender: composite.WindowBlender
) -> Iterator[Tensor]:
    source = task.source_video
    decoded = stages.decode_video(engine, latents, task.decoder_component, states)
    if task.decoder is not None:
        decoded = blender.blend_window(decoded)
    if source is None:
        yield from decoded
    elif not source.keeps_all_frames:
        yield from composite.composite_frames(decoded, source)
    elif not engine.is_secondary_rank:
        for start in range(0, task.num_frames, CHUNK_FRAMES):
            yield composite.load_source_frames(source, start, CHUNK_FRAMES, engine.device)
