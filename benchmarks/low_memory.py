"""Requests on imitated small GPUs against resident weights, and `accelerate_pipeline` against diffusers.

H3_MODEL_REPO=random python -m benchmarks.low_memory [--ram-gib 32] [MEASUREMENT...]
"""

import argparse
import json
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch

import h3_core
from benchmarks import baseline
from benchmarks.end_to_end import (
    RequestCase,
    limit_gpu_memory,
    plan_case,
    record_peak_memory,
    release_device_memory,
    time_warm_call,
)
from benchmarks.host_limit import limit_host_memory, map_random_weights
from benchmarks.presets import use_benchmark_presets
from h3_engine.model.transformer import LoraState
from h3_engine.pipeline.layout import pack_task
from h3_engine.sampling.sequence_layout import build_sequence_layout
from h3_engine.weights.load import fits_host_memory

_COMPONENTS = ("text_encoder", "transformer", "vae", "audio_vae")
_TURBO_CASE = RequestCase("turbo", "960x544", 5, 0, preset="turbo")
_REPEATED_PROMPT = "A red fox trots through fresh snow."
_CASES = {
    "resident": _TURBO_CASE,
    "repeated-24": replace(_TURBO_CASE, gpu_memory_gb=24),
    "new-24": replace(_TURBO_CASE, gpu_memory_gb=24),
    "fit-16": replace(_TURBO_CASE, gpu_memory_gb=16),
    "fit-12": replace(_TURBO_CASE, gpu_memory_gb=12),
    "fit-24": replace(_TURBO_CASE, canvas="1344x768", gpu_memory_gb=24),
    "chunked-12": RequestCase("one step", "1344x768", 5, 1, gpu_memory_gb=12),
    "diffusers": RequestCase("one forward", "960x544", 5, 1),
}
_NUM_DISTINCT_BLOCKS = 2  # of diffusers' transformer; the others repeat them


def store_random_weights(model: h3_core.Model, directory: Path, ram_bytes: int | None) -> None:
    """Make random weights copy from the host like stored ones.

    With `ram_bytes` they are files in `directory`. Otherwise all blocks of a component share one copy in memory.
    """
    manager = model.engine.weights.offload_manager
    if manager is not None and ram_bytes is not None and not fits_host_memory(manager.components, ram_bytes):
        manager.release_pages_after_copy("text_encoder")  # as `load_weights` does on such a machine
    if model.checkpoint.kind != "random" or manager is None:
        return
    if ram_bytes is not None:
        map_random_weights(manager, _COMPONENTS, directory)
        return
    repeated = {(name, index): group for (name, index), group in manager.groups.items() if index > 0}
    for group in repeated.values():
        group.initializer = None
    manager.keep_on_host(*_COMPONENTS)
    for (name, _), group in repeated.items():
        group.host_tensors = dict(zip(group.host_tensors, manager.groups[name, 0].host_tensors.values(), strict=True))


def measure_limited_request(
    model: h3_core.Model, case: RequestCase, directory: Path, is_new_prompt: bool
) -> dict[str, Any]:
    """Time `case` from its plan to its mp4, as the second of two such requests."""
    engine, result = model.engine, dict[str, Any]()

    def run_request(request: h3_core.Request) -> Any:
        plan = model.plan(request)
        return list(model.write(plan, model.run(plan), directory / "clip.mp4"))[-1]

    with limit_gpu_memory(model, case.gpu_memory_gb), record_peak_memory(engine.device, result):
        new_request = plan_case(model, case, directory).request
        repeated_request = replace(new_request, prompt=_REPEATED_PROMPT)
        result["first_seconds"] = run_request(repeated_request).seconds
        initial_bytes, initial_read_bytes = engine.weights.copied_bytes, psutil.Process().io_counters().read_bytes
        report = run_request(new_request if is_new_prompt else repeated_request)
    copied_gb = round((engine.weights.copied_bytes - initial_bytes) / 1e9, 1)
    read_gb = round((psutil.Process().io_counters().read_bytes - initial_read_bytes) / 1e9, 1)
    result |= {"copied_gb": copied_gb, "disk_read_gb": read_gb}
    return result | {"seconds": report.seconds, "stages": report.stage_seconds}


def measure_accelerated_forward(model: h3_core.Model, case: RequestCase, directory: Path) -> dict[str, Any]:
    """Time a dense forward of diffusers' transformer, of that model accelerated, and of ours as `denoise` calls it."""
    release_device_memory(model)
    device, task = model.engine.device, plan_case(model, case, directory).tasks[0]
    num_layers = model.checkpoint.transformer_config["num_layers"]
    upstream = baseline.create_reference_model(model, "transformer", torch.bfloat16, num_layers=_NUM_DISTINCT_BLOCKS)
    forward = baseline.make_task_forward(upstream, task)
    baseline.repeat_blocks(upstream, num_layers)
    result = {"diffusers": time_warm_call(forward, device)}
    del upstream.transformer_blocks[_NUM_DISTINCT_BLOCKS:]

    h3_core.accelerate_pipeline(SimpleNamespace(transformer=upstream), model.settings)
    transformer = upstream.model
    for modules in (transformer.blocks, transformer.fold.projections):
        modules.extend([modules[index % _NUM_DISTINCT_BLOCKS] for index in range(_NUM_DISTINCT_BLOCKS, num_layers)])
    result["accelerated"] = time_warm_call(forward, device)

    layout, config = build_sequence_layout(pack_task(task), task.prompt_inputs.modalities), transformer.config
    randn = partial(torch.randn, device=device)
    video = randn(len(layout.video_indices), 4 * config["in_channels"])
    audio = randn(len(layout.audio_indices), config["audio_in_channels"])
    text, timesteps = randn(len(layout.text_indices), config["text_dim"]), torch.rand(4, device=device)
    sequence = transformer.embed_sequence(layout, text, video, audio, LoraState())
    result["ours"] = time_warm_call(
        lambda: transformer(sequence, video, audio, transformer.embed_timesteps(timesteps, LoraState())), device
    )
    return {name: round(seconds, 3) for name, seconds in result.items()}


def run_measurement(model: h3_core.Model, name: str, directory: Path) -> dict[str, Any]:
    """On a CPU every case is small and has no GPU memory limit."""
    case = _CASES[name]
    if model.engine.device.type != "cuda":
        case = replace(case, canvas="64x64", duration=2, gpu_memory_gb=None)
    try:
        if name == "diffusers":
            result = measure_accelerated_forward(model, case, directory)
        else:
            result = measure_limited_request(model, case, directory, is_new_prompt=name == "new-24")
    except (torch.OutOfMemoryError, h3_core.H3Error) as error:
        result = {"error": str(error)}
    return {"measurement": name, "canvas": case.canvas} | result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help=f"of {', '.join(_CASES)}; default: all")
    parser.add_argument("--ram-gib", type=float, help="lock all other RAM of this machine meanwhile; needs root")
    args = parser.parse_args()
    if unknown_names := set(args.names) - _CASES.keys():
        parser.error(f"{min(unknown_names)} is not a measurement")
    ram_bytes = None if args.ram_gib is None else int(args.ram_gib * 2**30)
    model = h3_core.load()
    with tempfile.TemporaryDirectory(dir=model.settings.cache) as temp_directory:  # /tmp may be in memory
        directory = Path(temp_directory)
        model = use_benchmark_presets(model, directory, 128 if model.engine.device.type == "cuda" else 4)
        store_random_weights(model, directory, ram_bytes)
        with nullcontext() if ram_bytes is None else limit_host_memory(ram_bytes):
            for name in args.names or _CASES:
                print(json.dumps(run_measurement(model, name, directory) | {"ram_gib": args.ram_gib}), flush=True)


if __name__ == "__main__":
    main()
