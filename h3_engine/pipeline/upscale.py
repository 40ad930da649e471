"""The sampling of an upscaled clip: generate it at half the size unless it is finished, enlarge it, and refine it."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from h3_engine.pipeline import memory_budget, stages
from h3_engine.pipeline.engine import Engine
from h3_engine.pipeline.preview import PreviewRenderer
from h3_engine.plan.tasks import ClipTask
from h3_engine.sampling.latent_state import LatentState
from h3_engine.schema.events import Progress
from h3_engine.vae.addon_decoders import upscale_latents

Denoising = Generator[Progress, None, LatentState]


def denoise_upscaled(
    engine: Engine,
    task: ClipTask,
    text: Tensor,
    state: LatentState,
    base_state: LatentState | None,
    render_preview: PreviewRenderer | None,
) -> Denoising:
    """Like `stages.denoise`. `base_state` has the conditions of `task.base_task`; else `state` has the clip."""
    clip, num_base_steps = state, 0
    if task.base_task is not None and base_state is not None:
        num_base_steps = task.base_task.num_steps
        denoising = stages.denoise(engine, task.base_task, text, base_state, render_preview)
        clip = yield from _renumber_steps(denoising, 0, task.num_steps)
    assert clip.video is not None
    assert clip.audio is not None
    num_bytes = memory_budget.get_addon_bytes("upscaler", task.latent_shape, engine.precision, engine.backend)
    with engine.weights.on_device("upscaler", num_bytes, then=task.transformer) as upscaler:
        video = upscale_latents(upscaler, clip.video)
    audio_mask = torch.ones(clip.audio.shape[2], dtype=torch.bool)
    state = replace(state, video=video, audio=clip.audio, audio_conditioning_mask=audio_mask)
    denoising = stages.denoise(engine, task, text, state, render_preview)
    return (yield from _renumber_steps(denoising, num_base_steps, task.num_steps))


def _renumber_steps(denoising: Denoising, offset: int, total: int) -> Denoising:
    with closing(denoising):
        while True:
            try:
                progress = next(denoising)
            except StopIteration as stop:
                return stop.value
            yield replace(progress, done=progress.done + offset, total=total)
