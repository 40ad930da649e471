"""The lines that `h3 doctor` prints."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import version

import psutil
import torch

import h3_aoti
from h3_engine import geometry
from h3_engine.kernels.backend import select_backend
from h3_engine.kernels.configs import get_gpu_arch
from h3_engine.kernels.linear_methods import check_precision_supported
from h3_engine.model.registry import create_empty_component
from h3_engine.offload.host_memory import get_host_memory_bytes
from h3_engine.offload.manager import MARGIN_BYTES
from h3_engine.pipeline import memory_budget
from h3_engine.plan.workload import ClipWorkload
from h3_engine.planning.loras import make_typical_lora_set
from h3_engine.planning.memory_fit import get_gpu_capacity, get_min_gpu_bytes
from h3_engine.sampling.params import SamplingParams
from h3_engine.settings import Settings
from h3_engine.weights.checkpoint import Checkpoint
from h3_engine.weights.conversion.converter import get_store_directory
from h3_engine.weights.conversion.shards import compute_component_fingerprint
from h3_engine.weights.load import fits_host_memory
from h3_engine.weights.manifest import read_manifest
from h3_engine.weights.store import list_complete_files

_CANVASES = ((960, 544), (1344, 768))
_DURATIONS = (5, 10, 15)
_NUM_PROMPT_TOKENS = 512


def describe_machine(settings: Settings) -> Iterator[str]:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "diffusers", "transformers"))
    yield f"Software: Python {platform.python_version()}, {libraries}"
    if settings.device == "cuda":
        gpu, (free_bytes, total_bytes) = torch.cuda.get_device_properties(), torch.cuda.mem_get_info()
        yield (
            f"GPU: {gpu.name} (1 of {torch.cuda.device_count()}), compute capability {gpu.major}.{gpu.minor}, "
            f"{_format_bytes(free_bytes)} free of {_format_bytes(total_bytes)}"
        )
        check_precision_supported(settings.quant, (gpu.major, gpu.minor))
    else:
        yield "GPU: none" + ("" if torch.version.cuda else "; this build of torch has no CUDA")
    yield f"Kernels: {_describe_kernels(settings)}"
    host_bytes = get_host_memory_bytes()
    available_bytes = min(psutil.virtual_memory().available, host_bytes)
    yield f"Memory: {_format_bytes(available_bytes)} available of {_format_bytes(host_bytes)}"
    directory = next(path for path in (settings.cache, *settings.cache.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    access = "" if os.access(directory, os.W_OK) else ", read-only"
    yield f"Disk: {_format_bytes(shutil.disk_usage(directory).free)} free for H3_CACHE, {settings.cache}{access}"


def _describe_kernels(settings: Settings) -> str:
    has_triton_kernels = settings.quant.is_quantized and get_gpu_arch(settings.device) is not None
    is_8_bit = select_backend(settings.device).quantizes_attention(settings.quant)
    key = h3_aoti.artifact_key(settings.package_variant)
    has_package = (settings.packages_directory / key / "package").is_dir()
    return (
        f"{'Triton' if has_triton_kernels else 'PyTorch'} at {settings.quant}, with {'8-bit' if is_8_bit else 'SDPA'} "
        f"attention; H3_CACHE has {'the' if has_package else 'no'} compiled package {key}"
    )


def describe_model(checkpoint: Checkpoint, settings: Settings) -> Iterator[str]:
    manifest = read_manifest(checkpoint.directory, checkpoint.name)
    store = checkpoint.directory if manifest else get_store_directory(checkpoint, settings)
    yield f"Model: {checkpoint.name}" + ("" if checkpoint.kind == "random" else f", with its store in {store}")
    modules = {
        name: create_empty_component(name, config, settings.quant) for name, config in checkpoint.configs.items()
    }
    for name, module in modules.items():
        if manifest:
            fingerprint = manifest.fingerprints.get(name, "absent")
        else:  # not that of the store's manifest: the source may have changed since its conversion
            fingerprint = compute_component_fingerprint(checkpoint, name, settings.quant)
        is_stored = list_complete_files(store / name, fingerprint)
        state = "random" if checkpoint.kind == "random" else "stored" if is_stored else "not stored yet"
        yield f"  {name}: {_format_bytes(_count_bytes(module))}, {state}{_describe_source(checkpoint, name)}"
    if settings.device == "cuda" and not fits_host_memory(modules, get_host_memory_bytes()):
        yield "  They do not all fit in host memory, so each new prompt reads the text encoder from disk."
    if checkpoint.kind != "miniature":  # the budgets are for the released sizes
        transformer = modules.get("transformer") or modules["transformer_ref"]
        yield from _describe_capacity(checkpoint, _count_bytes(transformer), settings)


def _describe_source(checkpoint: Checkpoint, component: str) -> str:
    if pin := checkpoint.get_pin(component):
        return f", from {pin.repo} on the Hub"
    if single_file := checkpoint.files.get(component):
        return f", from {single_file.file.location}/{single_file.file.path}"
    return ""


def _describe_capacity(checkpoint: Checkpoint, transformer_bytes: int, settings: Settings) -> Iterator[str]:
    is_gpu = settings.device == "cuda"
    backend = select_backend(settings.device)
    free_bytes = torch.cuda.mem_get_info()[0] if is_gpu else psutil.virtual_memory().available
    free_bytes = min(free_bytes, get_gpu_capacity(settings) or get_host_memory_bytes())
    loras = make_typical_lora_set(checkpoint.transformer_config, settings.quant)
    sampling = SamplingParams(preset="turbo", steps=1, video_shift=1, audio_shift=1, sparse=False, loras=loras)

    def describe_clip(width: int, height: int, seconds: int) -> str:
        workload = ClipWorkload(
            mode="t2va",
            width=width,
            height=height,
            window=geometry.Window.from_length(geometry.round_frames_up(seconds * geometry.FPS)),
            sampling=sampling,
            num_prompt_tokens=_NUM_PROMPT_TOKENS,
        )
        denoising_bytes = memory_budget.get_denoising_bytes(workload.seq_len, settings.quant, backend)
        if get_min_gpu_bytes(workload, settings.quant, backend) > free_bytes:
            return f"{seconds} s does not fit"
        resident_peak_bytes = MARGIN_BYTES + transformer_bytes + loras.get_peak_bytes(workload.seq_len, denoising_bytes)
        return f"{seconds} s fits" + (" with offloading" if resident_peak_bytes > free_bytes else "")

    memory_name = "GPU memory" if is_gpu else "memory"
    yield f"Clips from text, with a LoRA as large as turbo's, in {_format_bytes(free_bytes)} of {memory_name}:"
    for width, height in _CANVASES:
        yield f"  {width}x{height}: " + ", ".join(describe_clip(width, height, seconds) for seconds in _DURATIONS)


def _count_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def _format_bytes(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.1f} MB"
