"""Complete requests: ours through `h3_core`, and the baseline's as the sum of its stages."""

import gc
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from diffusers.modular_pipelines.minimax_h3.encoders import get_qwen3vl_prompt_embeds

import h3_core
from benchmarks import baseline
from benchmarks.synthetic_media import write_noise_audio, write_noise_image, write_noise_video
from benchmarks.vae import decode_with_reference
from h3_engine import geometry
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.media.mp4_metadata import make_clip_settings
from h3_engine.media.yuv import rgb_to_yuv420
from h3_engine.pipeline.memory_budget import VIDEO_ENCODER_BYTES
from h3_engine.pipeline.preview import fit_latent_rgb_factors, render_decoded_preview, render_preview
from h3_engine.plan.plans import ClipPlan
from h3_engine.sampling.denoise import get_sparse_steps
from h3_engine.schema.events import Progress
from h3_engine.utils.timers import benchmark_interleaved
from h3_engine.vae.decoder import FullDecoder, decode_audio

LORA_FILE = "lora.safetensors"


@dataclass(frozen=True)
class RequestCase:
    name: str
    canvas: str
    duration: float
    steps: int
    keyframes: tuple[str, ...] = ()  # of "first_frame" and "last_frame"
    references: tuple[str, ...] = ()  # of "image", "video" and "audio"
    gpu_memory_gb: int | None = None  # emulates a smaller GPU
    with_lora: bool = False  # LORA_FILE, in the directory of the inputs
    upscale: bool = False
    preset: str | None = None  # it sets the steps and the attention; None is `steps` sparse ones without its LoRA
    step_cache: bool = False


def plan_case(model: h3_core.Model, case: RequestCase, directory: Path) -> ClipPlan:
    """Plan with sparse attention, as in the few-step presets, and a random 16-token prompt, which no cache holds."""
    width, height = map(int, case.canvas.split("x"))
    image_path = write_noise_image(directory / "image.png", width, height)
    write_reference: dict[str, Callable[[], Path]] = {
        "image": lambda: image_path,
        "video": lambda: write_noise_video(directory / "video.mp4", width, height, num_frames=56, with_audio=True),
        "audio": lambda: write_noise_audio(directory / "audio.wav", 3),
    }
    request = h3_core.Request(
        f"{secrets.randbelow(10**16):016}",  # the released tokenizer merges letters, but never digits
        first_frame=image_path if "first_frame" in case.keyframes else None,
        last_frame=image_path if "last_frame" in case.keyframes else None,
        references=tuple(h3_core.Reference(write_reference[kind]()) for kind in case.references),
        canvas=case.canvas,
        duration=case.duration,
        steps=None if case.preset else case.steps,
        preset=case.preset or "quality",
        seed=0,
        loras=(h3_core.Lora(directory / LORA_FILE),) if case.with_lora else (),
        attention="sparse" if case.preset is None and model.settings.quant.is_quantized else None,
        step_cache=case.step_cache,
        upscale=case.upscale,
    )
    return model.plan(request)


@contextmanager
def record_peak_memory(device: torch.device, result: dict[str, Any]) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    yield
    result["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 1) if device.type == "cuda" else None


@contextmanager
def limit_gpu_memory(model: h3_core.Model, nominal_gb: int | None) -> Iterator[None]:
    """Limit allocations to `nominal_gb`, less 2 GB for the driver and the CUDA context."""
    if nominal_gb is None:
        yield
        return
    release_device_memory(model)
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (nominal_gb - 2) * 2**30 / total_bytes))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def release_device_memory(model: h3_core.Model) -> None:
    model.engine.weights.evict()
    model.engine.lora_manager.free_packed_loras()
    gc.collect()
    torch.cuda.empty_cache()


def time_warm_call(call: Callable[[], object], device: torch.device) -> float:
    """Return the seconds of one call, after a warm-up call."""
    return benchmark_interleaved({"call": call}, device, rounds=1, min_seconds=0)["call"]


def measure_request(model: h3_core.Model, case: RequestCase, directory: Path) -> dict[str, Any]:
    """Time one request from planning to the finished mp4."""
    plan, output_path = plan_case(model, case, directory), directory / "clip.mp4"
    output_path.unlink(missing_ok=True)
    started = time.perf_counter()
    model.plan(plan.request)
    plan_seconds, progress_times = time.perf_counter() - started, []
    result = {"case": case.name, "task": plan.mode, "canvas": case.canvas, "frames": plan.output.num_frames}
    with limit_gpu_memory(model, case.gpu_memory_gb), record_peak_memory(model.engine.device, result):
        for event in model.write(plan, model.run(plan), output_path):
            if isinstance(event, Progress) and event.stage == "sample":
                progress_times.append(time.perf_counter())
            elif isinstance(event, Progress):
                last_frame_time = time.perf_counter()
        tail_seconds = time.perf_counter() - last_frame_time
    assert isinstance(event, h3_core.Report)
    sparse_steps, step_seconds = get_sparse_steps(plan.sampling, plan.seq_len), dict[str, list[float]]()
    for index, (start, end) in enumerate(pairwise(progress_times)):
        step_seconds.setdefault("sparse" if index in sparse_steps else "dense", []).append(end - start)
    return result | {
        "rows": plan.seq_len,
        "steps": plan.sampling.steps,
        "sparse_steps": len(sparse_steps),
        "layers": model.checkpoint.transformer_config["num_layers"],
        "compiled": event.compiled,
        "seconds": round(plan_seconds + event.seconds, 2),
        "gpu_seconds": round(sum(event.stage_seconds.values()), 2),
        "estimate": round(model.estimate(plan).seconds, 2),
        "stages": {"plan": round(plan_seconds, 3), **event.stage_seconds},
        "mp4_tail": round(tail_seconds, 3),
        "step_seconds": [round(end - start, 4) for start, end in pairwise(progress_times)],
        # The first step also embeds the sequence, so the first of a kind counts only if it is the only one.
        "forward": {kind: round(statistics.median(times[1:] or times), 3) for kind, times in step_seconds.items()},
    }


def measure_preview(model: h3_core.Model, plan: ClipPlan) -> dict[str, float]:
    """Return the seconds to fit the latent-to-RGB factors (once per process), and to render one step's preview.

    The preview is by the tiny decoder if the checkpoint has one.
    """
    device, task = model.engine.device, plan.tasks[0]
    size, num_channels = (task.num_frames, task.height, task.width), model.checkpoint.configs["vae"]["latent_channels"]
    with model.engine.weights.on_device("vae", VIDEO_ENCODER_BYTES) as vae:
        started = time.perf_counter()
        factors = torch.as_tensor(fit_latent_rgb_factors(FullDecoder(vae), num_channels, device), device=device)
        fit_seconds = time.perf_counter() - started
    tokens = torch.randn(geometry.count_video_tokens(*size), 4 * num_channels, device=device)
    arguments, weights = (tokens, geometry.get_latent_shape(*size)), model.engine.weights
    if (addon := model.engine.get_preview_decoder()) is None:
        step_seconds = time_warm_call(partial(render_preview, *arguments, factors), device)
    else:
        weights.load_addon(addon)
        with weights.on_device(addon.name, 0) as decoder:
            step_seconds = time_warm_call(partial(render_decoded_preview, *arguments, decoder), device)
    return {"fit": round(fit_seconds, 3), "step": round(step_seconds, 5)}


def measure_baseline_forwards(model: h3_core.Model, plans: list[ClipPlan]) -> list[dict[str, Any]]:
    """Time one forward per plan. If diffusers' transformer does not fit the GPU, fewer distinct blocks are repeated."""
    release_device_memory(model)
    device, num_layers = model.engine.device, model.checkpoint.configs["transformer"]["num_layers"]
    num_distinct = num_layers
    if device.type == "cuda":  # 12 GB for activations and the outer layers, and 1.3 GB per block
        num_distinct = min(num_layers, int((torch.cuda.mem_get_info()[0] - 12e9) / 1.3e9))
    transformer, results = baseline.create_compiled_transformer(model, num_distinct), []
    baseline.repeat_blocks(transformer, num_layers)
    for plan in plans:
        result: dict[str, Any] = {"rows": plan.seq_len, "task": plan.mode, "distinct_blocks": num_distinct}
        with record_peak_memory(device, result):
            result["seconds"] = round(time_warm_call(baseline.make_task_forward(transformer, plan.tasks[0]), device), 3)
        results.append(result)
    baseline.require_compiled(transformer)
    return results


def measure_baseline_stages(
    model: h3_core.Model, plan: ClipPlan, forward_seconds: float, directory: Path
) -> dict[str, float]:
    """Time each stage of a text-only request with its weights resident. Our mp4 writer runs after the decoding."""
    device, task, stages = model.engine.device, plan.tasks[0], {}
    release_device_memory(model)
    if device.type != "cuda" or torch.cuda.mem_get_info()[0] > 70e9:  # otherwise the text encoder counts as free
        text_encoder = baseline.create_reference_model(model, "text_encoder", torch.bfloat16)
        arguments = (text_encoder, model.checkpoint.processor, task.prompt_inputs.token_ids.tolist())
        stages["prompt"] = time_warm_call(partial(get_qwen3vl_prompt_embeds, *arguments, device=device), device)
        del text_encoder, arguments
        release_device_memory(model)
    stages["sample"] = task.sampling.steps * forward_seconds

    audio_vae = baseline.create_reference_model(model, "audio_vae", torch.float32)
    audio = torch.randn(
        2, audio_vae.config.latent_channels, geometry.count_audio_latents(task.num_frames), device=device
    )
    stages["decode_audio"] = time_warm_call(partial(decode_audio, audio_vae, audio), device)
    vae = baseline.create_reference_model(model, "vae", torch.float16)
    latent_shape = geometry.get_latent_shape(task.num_frames, task.height, task.width)
    video = torch.randn(1, vae.config.latent_channels, *latent_shape, device=device)
    decode_with_reference(vae, video[:, :, : geometry.CHUNK_LATENTS + geometry.TAIL_LATENTS])  # warm-up
    waveform, started = decode_audio(audio_vae, audio).cpu().numpy(), time.perf_counter()
    frames = rgb_to_yuv420(decode_with_reference(vae, video)).cpu().numpy()
    stages["decode_video"], started = time.perf_counter() - started, time.perf_counter()
    size, sampling = (task.width, task.height), task.sampling
    settings = make_clip_settings(plan.request, size, task.seed, sampling.preset, sampling.steps)
    with Mp4Writer(directory / "baseline.mp4", *size, task.num_frames, settings) as writer:
        writer.add_audio(waveform)
        writer.add_frames(frames)
    stages["mp4"] = time.perf_counter() - started
    return {name: round(seconds, 3) for name, seconds in stages.items()}
