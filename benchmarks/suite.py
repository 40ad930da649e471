"""The sections of `h3 bench`. Each yields log lines and adds its keys to the results."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch

import h3_core
from benchmarks import adapters, blocks, cold_start, decoders, end_to_end, presets, streaming, vae
from benchmarks.end_to_end import RequestCase
from h3_engine.cost.rates import load_rates
from h3_engine.planning.addons import is_addon_available

HEADLINE_CASE = RequestCase("prompt to mp4", "1344x768", 5, 8)
DEFAULT_CASE = RequestCase("default size", "960x544", 5, 8)
OTHER_CASES = (
    RequestCase("first frame", "1344x768", 5, 4, keyframes=("first_frame",)),
    RequestCase("turbo: a rank-128 LoRA", "960x544", 5, 8, with_lora=True),
    RequestCase("both keyframes", "704x704", 3, 6, keyframes=("first_frame", "last_frame")),
    RequestCase("small", "512x288", 2, 8),
    RequestCase("image, video and audio", "832x480", 7, 4, references=("image", "video", "audio")),
)
FIRST_FRAME_CASE = replace(HEADLINE_CASE, keyframes=("first_frame",))
PRESET_CASES = tuple(
    replace(case, name=name, preset=name)
    for name in ("instant", "fast", "turbo")
    for case in (HEADLINE_CASE, FIRST_FRAME_CASE)
)
REFERENCE_WARMUP_CASE = RequestCase("warm-up", "256x256", 2, 1, references=("image", "audio"))
MEMORY_CASES = (
    RequestCase("15 s", "1344x768", 15, 1),
    RequestCase("on 48 GB", "1344x768", 5, 1, keyframes=("first_frame",), gpu_memory_gb=48),
    RequestCase("on 24 GB", "960x544", 5, 2, gpu_memory_gb=24),
)
STREAM_CASES = {"full": (("832x448", 20), ("1344x768", 8)), "tiny": (("896x512", 20),)}  # canvas and duration


@dataclass(frozen=True)
class BenchContext:
    model: h3_core.Model
    temp_directory: Path
    results: dict[str, Any]
    is_quick: bool  # the model is uncompiled, and baselines are skipped
    is_calibrated: bool  # by a package build in this process

    @property
    def is_miniature(self) -> bool:
        return self.model.checkpoint.kind == "miniature"

    @property
    def on_gpu(self) -> bool:
        return self.model.engine.device.type == "cuda"

    @property
    def lora_rank(self) -> int:
        return 4 if self.is_miniature else blocks.LORA_RANK

    def scale_case(self, case: RequestCase) -> RequestCase:
        return replace(case, canvas="64x64", duration=2, steps=2) if self.is_miniature else case

    def get_preset_model(self) -> h3_core.Model:
        return presets.use_benchmark_presets(self.model, self.temp_directory, self.lora_rank)

    def plan_case(self, case: RequestCase) -> Any:
        return end_to_end.plan_case(self.model, self.scale_case(case), self.temp_directory)

    def measure_case(self, case: RequestCase) -> dict[str, Any]:
        return end_to_end.measure_request(self.model, self.scale_case(case), self.temp_directory)


def describe_environment(model: h3_core.Model) -> dict[str, Any]:
    libraries = ("torch", "triton", "comfy-kitchen")
    stacks = model.package.manifest["stacks"] if model.package.manifest else {}
    return {
        "version": 1,
        "hardware": torch.cuda.get_device_name() if model.engine.device.type == "cuda" else platform.machine(),
        "software": {dist.name: dist.version for dist in metadata.distributions() if dist.name in libraries},
        "model": model.checkpoint.name,
        "quant": model.settings.quant,
        "kernel_configs": {name: entry.get("notes") for name, entry in stacks.items()},
    }


def _run_blocks(context: BenchContext) -> Iterator[str]:
    min_seconds = 0.01 if context.is_miniature else 0.35
    end_to_end.release_device_memory(context.model)
    results = context.results["blocks"] = []
    for result in blocks.measure_blocks(context.model, min_seconds, context.is_quick):
        results.append(result)
        yield f"{result['rows']:,} tokens: {result['ms']}"
    if context.on_gpu and not context.is_quick:
        context.results["ceilings"] = blocks.measure_peak_throughput(context.model.engine.device, min_seconds)


def _run_autoencoders(context: BenchContext) -> Iterator[str]:
    end_to_end.release_device_memory(context.model)
    size = (64, 64, 22) if context.is_miniature else (1344, 768, 124)
    context.results["autoencoder"] = vae.measure_vae(context.model, *size)
    yield str(context.results["autoencoder"])


def _run_decoders(context: BenchContext) -> Iterator[str]:
    end_to_end.release_device_memory(context.model)
    size, results = (
        (64, 64, 22) if context.is_miniature else (1344, 768, 124),
        context.results.setdefault("decoders", {}),
    )
    for name, seconds in decoders.measure_decoders(context.model, *size):
        results[name] = seconds
        yield f"{name}: {seconds} s"


def _run_upscaling(context: BenchContext) -> Iterator[str]:
    model = context.model
    if is_addon_available("upscaler", model.checkpoint, model.settings):
        results = context.results["upscaling"] = {}
        for name, result in decoders.measure_upscaling(model, context.scale_case(DEFAULT_CASE), context.temp_directory):
            results[name] = result
            yield f"{name}: {result}"


def _record_case(context: BenchContext, key: str, case: RequestCase) -> str:
    context.results.setdefault(key, []).append(result := context.measure_case(case))
    return str(result)


def _run_requests(context: BenchContext) -> Iterator[str]:
    """Calibration also warms up the process. None of the measured requests is one that it is fitted to."""
    model = context.model
    if context.is_quick:
        for case in (HEADLINE_CASE, DEFAULT_CASE):
            context.measure_case(replace(case, steps=2))  # JIT-compiles this size's dense and sparse kernels
            yield _record_case(context, "requests", case)
        return
    if not context.is_calibrated:
        yield from model.calibrate()
    if rates := load_rates(model.checkpoint, model.settings, compiled=True):
        context.results["rates"] = rates.seconds
    for case in (HEADLINE_CASE, DEFAULT_CASE):
        yield _record_case(context, "requests", case)
    context.results["preview"] = end_to_end.measure_preview(model, context.plan_case(DEFAULT_CASE))

    lora_path = context.temp_directory / end_to_end.LORA_FILE
    adapters.write_random_adapter(lora_path, model.checkpoint.configs["transformer"], context.lora_rank)
    with model.engine.weights.on_device("transformer", 0):
        plan = context.plan_case(replace(DEFAULT_CASE, with_lora=True))
        context.results["lora_switch_seconds"] = round(adapters.switch_seconds(model, plan)[0], 3)
    for case in OTHER_CASES:
        if case.references:  # they use the other transformer
            context.measure_case(REFERENCE_WARMUP_CASE)
        yield _record_case(context, "requests", case)


def _run_presets(context: BenchContext) -> Iterator[str]:
    model, results = context.get_preset_model(), context.results.setdefault("presets", [])
    for case in PRESET_CASES[:2] if context.is_miniature else PRESET_CASES:
        results.append(presets.measure_preset(model, context.scale_case(case), context.temp_directory))
        yield str(results[-1])


def _run_step_cache(context: BenchContext) -> Iterator[str]:
    model, case = context.get_preset_model(), context.scale_case(HEADLINE_CASE)
    context.results["step_cache"] = presets.measure_step_cache(model, case, context.temp_directory)
    yield str(context.results["step_cache"])


def _run_api(context: BenchContext) -> Iterator[str]:
    if context.on_gpu:
        model, results = context.get_preset_model(), context.results.setdefault("api", [])
        cases = [context.scale_case(case) for case in PRESET_CASES if case.preset != "turbo"]
        for result in presets.measure_api_requests(model, cases, context.temp_directory):
            results.append(result)
            yield str(result)


def _run_baseline(context: BenchContext) -> Iterator[str]:
    model, plans = context.model, [context.plan_case(case) for case in (HEADLINE_CASE, DEFAULT_CASE, FIRST_FRAME_CASE)]
    forwards = end_to_end.measure_baseline_forwards(model, plans)
    stages = end_to_end.measure_baseline_stages(model, plans[0], forwards[0]["seconds"], context.temp_directory)
    context.results["baseline"] = {"forwards": forwards, "stages": stages, "seconds": round(sum(stages.values()), 2)}
    yield str(context.results["baseline"])


def _run_streams(context: BenchContext, decoder: Literal["full", "tiny"] = "full") -> Iterator[str]:
    """The LoRA has RAVEN's rank on the blocks, their AdaLN and the refiner. Each size is warmed up first."""
    model, rank, plans, results = context.model, context.lora_rank, [], []
    if decoder == "tiny" and model.engine.weights.offload_manager is None:
        return  # only an OffloadManager can generate its random weights
    config = model.checkpoint.configs["transformer"]
    lora_path = adapters.write_random_adapter(context.temp_directory / "causal.safetensors", config, rank, rank)
    for canvas, duration in (("64x32", 6),) if context.is_miniature else STREAM_CASES[decoder]:
        for _ in model.run(streaming.plan_stream(model, canvas, 3, lora_path, decoder)):
            pass
        plans.append(streaming.plan_stream(model, canvas, duration, lora_path, decoder))
        results.append(streaming.measure_stream(model, plans[-1], context.temp_directory) | {"decoder": decoder})
        yield str(results[-1])
    context.results.setdefault("streams", []).extend(results)
    if not context.is_quick:
        for result, baseline in zip(results, streaming.measure_baseline_chunks(model, plans), strict=True):
            result["baseline"] = baseline
            yield str(baseline)


def _run_memory(context: BenchContext) -> Iterator[str]:
    for case in MEMORY_CASES if context.on_gpu else ():
        yield _record_case(context, "memory", case)


def _run_cold_start(context: BenchContext) -> Iterator[str]:
    if context.on_gpu:
        results = context.results["cold"] = {}
        for name, compiled in (("with_package", True), ("without_package", False)):
            results[name] = cold_start.measure_startup(context.model, compiled)
            yield str(results[name])
        case = context.scale_case(DEFAULT_CASE)
        results["upload"] = cold_start.measure_weight_copy(context.model, case, context.temp_directory)
        yield str(results["upload"])


SECTIONS: dict[str, Callable[[BenchContext], Iterator[str]]] = {
    "requests": _run_requests,
    "presets": _run_presets,
    "step-cache": _run_step_cache,
    "api": _run_api,
    "baseline": _run_baseline,
    "blocks": _run_blocks,
    "autoencoders": _run_autoencoders,
    "decoders": _run_decoders,
    "upscaling": _run_upscaling,
    "streams": _run_streams,
    "tiny-stream": partial(_run_streams, decoder="tiny"),
    "memory": _run_memory,
    "cold": _run_cold_start,
}
