"""Whether a request fits the GPU's memory, and what would if it does not."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch

from h3_engine.errors import InputError
from h3_engine.geometry import UPSCALE_FACTOR
from h3_engine.kernels.backend import KernelBackend, select_backend
from h3_engine.limits import MAX_SECONDS, MIN_SECONDS
from h3_engine.offload.manager import MARGIN_BYTES
from h3_engine.pipeline import memory_budget
from h3_engine.plan.plans import ClipPlan, Plan
from h3_engine.plan.smaller_workloads import iter_smaller_canvases
from h3_engine.plan.tasks import StreamTask
from h3_engine.plan.workload import ClipWorkload
from h3_engine.schema.request import Request
from h3_engine.settings import Precision, Settings
from h3_engine.weights.checkpoint import Checkpoint

_CUDA_CONTEXT_BYTES = 2**29

RequestChanges = dict[str, Any]  # new values, by field name
_OTHER_CHANGES: list[RequestChanges] = [{"ref_size": Request.ref_size}, {"decoder": "tiny"}, {"preset": "quality"}]


def get_gpu_capacity(settings: Settings) -> int | None:
    """Return the GPU memory that this process may allocate, or None if it has no GPU to ask."""
    if settings.device != "cuda" or not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties()
    total_bytes = properties.total_memory
    if settings.is_space and not torch.cuda.is_initialized():
        # In ZeroGPU's web process, `spaces` reports half of an H200 or a whole RTX PRO 6000, whatever size is booked.
        xlarge_bytes = total_bytes * (2 if "H200" in properties.name else 1)
        total_bytes = xlarge_bytes if settings.gpu_size == "xlarge" else xlarge_bytes // 2
    # Reading the fraction initializes CUDA, which ZeroGPU's web process must not do.
    fraction = 1.0 if settings.is_space else torch.cuda.get_per_process_memory_fraction()
    return min(total_bytes - _CUDA_CONTEXT_BYTES, int(total_bytes * fraction))


def get_min_gpu_bytes(workload: ClipWorkload, precision: Precision, backend: KernelBackend, num_ranks: int = 1) -> int:
    """Return the peak of the task's stages with all blocks offloaded, and chunked where that needs less."""
    seq_len = workload.seq_len // num_ranks
    loras = workload.sampling.loras
    latent_shape = workload.latent_shape
    denoising_bytes = memory_budget.get_denoising_bytes(seq_len, precision, backend)
    if num_ranks == 1:  # a shard is never chunked
        denoising_bytes = min(denoising_bytes, memory_budget.get_chunked_denoising_bytes(seq_len, precision, backend))
    if workload.sampling.cached_steps:
        denoising_bytes += memory_budget.STEP_CACHE_TOKEN_BYTES * seq_len
    stages = [("text_encoder", memory_budget.get_text_encoder_bytes(workload.num_prompt_tokens, precision, backend))]
    if any(shape.encodes_images for shape in workload.conditions):
        stages.append(("vae", memory_budget.VIDEO_ENCODER_BYTES))
    if workload.upscales:
        stages.append(("vae", memory_budget.get_addon_bytes("upscaler", latent_shape, precision, backend)))
    if workload.decodes_video:  # an add-on's weights are about as large as the VAE's, at most
        stages.append(("vae", memory_budget.get_decoding_bytes(workload.decoder, latent_shape, precision, backend)))
    if loras is not None:  # they stay packed during the other stages, also those of the next task
        stages = [(name, size + loras.resident_bytes) for name, size in stages]
        denoising_bytes = loras.get_peak_bytes(seq_len, denoising_bytes)
    stages.append(("transformer", denoising_bytes))
    return MARGIN_BYTES + max(memory_budget.get_min_weight_bytes(name, precision) + size for name, size in stages)


def _get_min_stream_bytes(task: StreamTask, precision: Precision, backend: KernelBackend) -> int:
    """Return a stream's peak with all blocks offloaded. A new prompt loads the text encoder beside the other models."""
    prompt_bytes = memory_budget.get_min_weight_bytes("text_encoder", precision)
    prompt_bytes += memory_budget.get_text_encoder_bytes(task.max_text_tokens, precision, backend)
    chunk_bytes = memory_budget.get_stream_bytes(task.seq_len, task.num_pixels, precision, backend)
    working_bytes = task.cache_bytes + max(prompt_bytes, chunk_bytes)
    if (loras := task.sampling.loras) is not None:
        working_bytes = loras.get_peak_bytes(task.seq_len, working_bytes)
    weight_bytes = sum(
        memory_budget.get_min_weight_bytes(name, precision) for name in ("transformer", "vae", "audio_vae")
    )
    return MARGIN_BYTES + weight_bytes + working_bytes


def check_gpu_memory(
    plan: Plan,
    plan_with_changes: Callable[[RequestChanges], Plan],
    checkpoint: Checkpoint,
    settings: Settings,
    num_ranks: int = 1,
) -> None:
    """Raise InputError if a task cannot fit. Each suggested change is verified with `plan_with_changes`."""
    if checkpoint.kind == "miniature" or (capacity := get_gpu_capacity(settings)) is None:
        return
    backend = select_backend(settings.device)

    def count_peak_bytes(candidate: Plan) -> int:
        return max(
            _get_min_stream_bytes(task, settings.quant, backend)
            if isinstance(task, StreamTask)
            else get_min_gpu_bytes(task.workload, settings.quant, backend, num_ranks)
            for task in candidate.tasks
        )

    def fits_with_changes(changes: RequestChanges) -> bool | None:
        try:
            return count_peak_bytes(plan_with_changes(changes)) <= capacity
        except InputError:
            return None

    if (required_bytes := count_peak_bytes(plan)) <= capacity:
        return
    if options := _find_fitting_changes(plan, fits_with_changes):
        phrases = (" with ".join(f"{name} {value}" for name, value in changes.items()) for changes in options)
        hint = f"what fits: {', or '.join(phrases)}"
    else:
        hint = _get_general_hint(plan, settings.quant)
    raise InputError(
        f"The request needs {required_bytes / 1e9:.1f} GB of GPU memory "
        f"and this GPU has {capacity / 1e9:.1f} GB; {hint}.",
        code="insufficient_memory",
    )


def _find_fitting_changes(
    plan: Plan, fits_with_changes: Callable[[RequestChanges], bool | None]
) -> list[RequestChanges]:
    """Return the largest canvas, the longest duration and other changes that each suffice alone, or else a combination.

    `fits_with_changes` returns None for an invalid request, such as one that ends before its keyframe.
    """

    def find_first_fit(candidates: Sequence[RequestChanges]) -> list[RequestChanges]:
        index = bisect_left(candidates, True, key=lambda changes: fits_with_changes(changes) is not False)
        return [changes for changes in candidates[index : index + 1] if fits_with_changes(changes)]

    factor = UPSCALE_FACTOR if _is_upscaled(plan) else 1
    sizes = iter_smaller_canvases(plan.output.width // factor, plan.output.height // factor)
    canvases = [{"canvas": f"{width}x{height}"} for width, height in sizes]
    if not isinstance(plan, ClipPlan):  # a stream's memory does not depend on its duration
        return find_first_fit(canvases)
    max_seconds = min(math.ceil(plan.request.duration) - 1, MAX_SECONDS)
    durations = [{"duration": seconds} for seconds in range(max_seconds, MIN_SECONDS - 1, -1)]
    options = find_first_fit(canvases) + find_first_fit(durations) + list(filter(fits_with_changes, _OTHER_CHANGES))
    return options or find_first_fit([{"duration": MIN_SECONDS, **canvas} for canvas in canvases])


def _is_upscaled(plan: Plan) -> bool:
    return isinstance(plan, ClipPlan) and plan.request.upscale


def _get_general_hint(plan: Plan, precision: Precision) -> str:
    """Name what else lowers the peak, for a request that no single change makes fit."""
    is_clip = isinstance(plan, ClipPlan)
    loras = (lora for task in plan.tasks for lora in task.sampling.active_loras)
    is_applicable = {
        "a smaller or shorter clip to upscale": _is_upscaled(plan),
        "fewer or smaller input images and videos": is_clip and any(task.encodes_images for task in plan.tasks),
        "fewer LoRAs": any(lora.preset is None for lora in loras),
        "a smaller chunk or window": not is_clip,
        "H3_QUANT=int8": precision != Precision.INT8,
        "a larger GPU": True,
    }
    return "use " + ", or ".join(option for option, applies in is_applicable.items() if applies)
