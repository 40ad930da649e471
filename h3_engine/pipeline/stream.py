"""The stream pipeline: encode the inputs, then denoise, decode and cache one chunk after another."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from h3_engine.pipeline import memory_budget, stages
from h3_engine.pipeline.approximations import list_approximations
from h3_engine.pipeline.engine import Engine
from h3_engine.pipeline.prompt_channel import take_prompt
from h3_engine.pipeline.task_context import TaskContext, TaskEvent
from h3_engine.plan.tasks import StreamTask
from h3_engine.sampling.causal_sampler import CausalSampler
from h3_engine.sampling.cuda_graphs import CudaGraphCache
from h3_engine.sampling.solver import TensorPair, check_finite
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Event, Progress, PromptApplied, TaskFinished
from h3_engine.utils.timers import time_stage
from h3_engine.vae.addon_decoders import make_video_decoder
from h3_engine.vae.decoder import StreamableDecoder
from h3_engine.vae.host_copy import start_yuv_copy
from h3_engine.vae.stream_decoder import StreamDecoder


@torch.no_grad()
def run_stream_task(engine: Engine, task: StreamTask, context: TaskContext) -> Generator[TaskEvent, None, None]:
    """Yield Progress, then DecodedAudio and DecodedFrames for each segment, then TaskFinished."""
    weights = engine.weights
    device = engine.device
    stage_seconds = dict[str, float]()
    timed = partial(time_stage, stage_seconds, device)
    encode_prompt = partial(stages.encode_prompt, engine, prefetch=stages.get_next_component(task))
    for addon in task.addons:
        weights.load_addon(addon)

    yield Progress("condition", 0, 2)
    with timed("prompt"):  # the scheduled prompts too, so that the stream does not stall for them
        text = encode_prompt(task.prompt_inputs)
        scheduled_texts = {index: encode_prompt(inputs) for index, inputs in task.scheduled_prompts.items()}
    yield Progress("condition", 1, 2)
    with timed("encode"):
        state = yield from stages.encode_conditions(engine, task, cache={})
    prefix = None if state.video is None or state.audio is None else (state.video, state.audio)

    yield Progress("sample", 0, len(task.chunks))
    with timed("stream"), ExitStack() as stack:
        working_bytes = _get_working_bytes(engine, task)
        transformer, video_decoder, audio_vae = (
            stack.enter_context(weights.on_device(name, working_bytes))
            for name in ("transformer", task.decoder_component, "audio_vae")
        )
        # Reserve the KV cache's and the LoRAs' memory only while allocating them. A longer reservation would count
        # them twice when a new prompt loads the text encoder.
        peak_bytes = engine.lora_manager.get_required_bytes(
            task.sampling.loras, task.seq_len, working_bytes + task.cache_bytes
        )
        with weights.on_device("transformer", peak_bytes):
            sampler = CausalSampler(
                transformer,
                stack.enter_context(engine.lora_manager.activate("transformer", task.sampling.loras)),
                task.config,
                task.chunks,
                task.latent_size,
                text.to(device),
                torch.Generator().manual_seed(task.seed),
                max_text_tokens=task.max_text_tokens,
            )
        decoder = StreamDecoder(cast(StreamableDecoder, make_video_decoder(video_decoder)), audio_vae, task.num_frames)
        yield from _generate_chunks(engine, task, sampler, decoder, prefix, scheduled_texts, context.prompt_channel)
    yield TaskFinished(stage_seconds, list_approximations(task, engine.precision, engine.backend))


def _generate_chunks(
    engine: Engine,
    task: StreamTask,
    sampler: CausalSampler,
    decoder: StreamDecoder,
    prefix: TensorPair | None,
    scheduled_texts: dict[int, Tensor],
    prompt_channel: Path | None,
) -> Iterator[Event]:
    weights = engine.weights
    num_chunks = len(task.chunks)
    first_generated_index = 0 if prefix is None else 1  # that chunk always uses the request's prompt
    graphs = CudaGraphCache()
    copied_bytes = None  # when `graphs` was created; a graph holds the addresses of the weights
    for index in range(num_chunks):
        text = scheduled_texts.get(index)
        live_prompt = None
        if index > first_generated_index and (message := take_prompt(prompt_channel)):
            live_prompt, prompt_inputs = message
            text = stages.encode_prompt(engine, prompt_inputs, stages.get_next_component(task))
        if copied_bytes != weights.copied_bytes:  # at the start, and after a prompt or another run has moved weights
            with weights.on_device("transformer", _get_working_bytes(engine, task)):
                weights.settle()
            graphs = CudaGraphCache()
            copied_bytes = weights.copied_bytes
        sampler.graphs = graphs if engine.device.type == "cuda" and not weights.is_offloaded("transformer") else None
        if text is not None:
            sampler.set_prompt(text.to(engine.device))

        if index == 0 and prefix is not None:
            latents = prefix
            sampler.prefill(*latents)
        else:
            latents = sampler.denoise_chunk()
            check_finite(f"chunk {index + 1} of {num_chunks}", *latents)
        segments = [(start_yuv_copy(rgb), decode_waveform) for rgb, decode_waveform in decoder.add_latents(*latents)]
        sampler.commit_chunk()  # the GPU runs this while the host launches the audio decoder and encodes the segments
        if live_prompt is not None:
            yield PromptApplied(index, live_prompt)
        for wait_for_frames, decode_waveform in segments:
            waveform, yuv = decode_waveform(), wait_for_frames()
            yield DecodedAudio(waveform.numpy())
            yield DecodedFrames(yuv)
        yield Progress("sample", index + 1, num_chunks)


def _get_working_bytes(engine: Engine, task: StreamTask) -> int:
    return memory_budget.get_stream_bytes(task.seq_len, task.num_pixels, engine.precision, engine.backend)
