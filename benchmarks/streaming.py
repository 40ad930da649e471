"""Streams: ours from the request to its segments, and one chunk of the same loop on diffusers' blocks."""

import secrets
import statistics
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from diffusers.models.transformers import transformer_minimax_h3
from torch import Tensor

import h3_core
from benchmarks import baseline
from benchmarks.end_to_end import record_peak_memory, release_device_memory, time_warm_call
from benchmarks.vae import decode_with_reference
from h3_engine.geometry import OVERLAP_LATENTS
from h3_engine.plan.plans import StreamPlan
from h3_engine.plan.tasks import StreamTask
from h3_engine.planning.planner import plan_request
from h3_engine.sampling.chunks import build_chunk_layout, get_context_chunks
from h3_engine.vae.decoder import decode_audio
from h3_engine.vae.stream_decoder import AUDIO_MARGIN_LATENTS

_WARMUP_SEGMENTS = 4  # after these, the KV window is full and the CUDA graphs are captured


def plan_stream(
    model: h3_core.Model, canvas: str, duration: float, lora_path: Path, decoder: Literal["full", "tiny"] = "full"
) -> StreamPlan:
    """Plan with a random 16-token prompt, which no cache holds, and `lora_path` as the only LoRA."""
    request = h3_core.StreamRequest(
        secrets.token_hex(8), canvas, duration, seed=0, loras=(h3_core.Lora(lora_path),), decoder=decoder
    )
    checkpoint, settings = replace(model.checkpoint, kind="random"), replace(model.settings, stream_lora="")
    return plan_request(request, checkpoint, settings, weights_loaded=True)


def measure_stream(model: h3_core.Model, plan: StreamPlan, directory: Path) -> dict[str, Any]:
    """A segment's time is when its file has been written."""
    result: dict[str, Any] = {"canvas": f"{plan.task.width}x{plan.task.height}", "rows": plan.seq_len}
    with record_peak_memory(model.engine.device, result):
        started, segment_times = time.perf_counter(), []
        for event in model.write_stream(plan, model.run(plan), directory / "stream.mp4", directory):
            if isinstance(event, h3_core.Segment):
                segment_times.append(time.perf_counter() - started)
                event.path.unlink()
    assert isinstance(event, h3_core.Report)
    intervals = [end - start for start, end in pairwise(segment_times[_WARMUP_SEGMENTS:-1])]  # the last chunk is short
    middle = len(intervals) // 2
    return result | {
        "compiled": event.compiled,
        "chunks": len(segment_times) + 1,
        "first_picture": round(segment_times[0], 3),
        "chunk": round(statistics.mean(intervals), 4),
        "drift": round(statistics.median(intervals[middle:]) / statistics.median(intervals[:middle]), 3),
        "gpu_seconds": round(sum(event.stage_seconds.values()), 2),
        "estimate": round(model.estimate(plan).seconds, 2),
    }


def measure_baseline_chunks(model: h3_core.Model, plans: list[StreamPlan]) -> list[dict[str, float]]:
    """Time a chunk with a full KV window. The LoRA counts as merged; cache updates and the mp4 are not timed."""
    release_device_memory(model)
    num_layers = model.checkpoint.configs["transformer"]["num_layers"]
    transformer = baseline.create_reference_model(model, "transformer", torch.bfloat16, num_layers=min(num_layers, 10))
    if model.engine.device.type == "cuda":  # JIT, since the package of diffusers' block takes no KV cache
        transformer.compile_repeated_blocks(dynamic=False)
    baseline.repeat_blocks(transformer, num_layers)
    vae = baseline.create_reference_model(model, "vae", torch.float16)
    audio_vae = baseline.create_reference_model(model, "audio_vae", torch.float32)
    return [_measure_baseline_chunk(transformer, vae, audio_vae, plan.task) for plan in plans]


def _measure_baseline_chunk(transformer: Any, vae: Any, audio_vae: Any, task: StreamTask) -> dict[str, float]:
    device, size, num_text_tokens = transformer.device, task.latent_size, len(task.prompt_inputs.token_ids)
    chunk = task.chunks[task.config.window + 1]
    context_indices = get_context_chunks(task.config.window + 1, task.config.window)
    num_cached_tokens = num_text_tokens + sum(task.chunks[index].count_tokens(*size) for index in context_indices)
    shape = (2, 1, num_cached_tokens, transformer.config.num_attention_heads, transformer.config.attention_head_dim)
    keys, values = torch.randn(shape, dtype=transformer.context_embedder.weight.dtype, device=device)
    attend = transformer_minimax_h3.dispatch_attention_fn

    def attend_with_cache(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if not query.shape[1]:  # the token refiner, since a chunk has no text
            return query
        return attend(query, torch.cat([keys, key], 1), torch.cat([values, value], 1), **options)

    layout = build_chunk_layout(chunk, *size, num_text_tokens)
    indices = layout.video_indices, layout.audio_indices, layout.text_indices
    forward = baseline.make_forward(transformer, layout.positions, layout.modalities, *indices)
    video = torch.randn(1, vae.config.latent_channels, OVERLAP_LATENTS, *size, device=device)
    audio = torch.randn(2, audio_vae.config.latent_channels, len(chunk.audio) + 2 * AUDIO_MARGIN_LATENTS, device=device)
    with (
        mock.patch.object(transformer_minimax_h3, "dispatch_attention_fn", attend_with_cache),
        baseline.prefer_cudnn_attention(),
    ):
        forward_seconds = (task.config.steps + 1) * time_warm_call(forward, device)  # and the pass that fills the cache
    decode_seconds = time_warm_call(lambda: (decode_with_reference(vae, video), decode_audio(audio_vae, audio)), device)
    return {"passes": round(forward_seconds, 4), "decode": round(decode_seconds, 4)}
