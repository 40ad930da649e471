"""How a run differs from the released model at its released precision, for the report."""

from dataclasses import replace

from h3_engine.kernels.backend import KernelBackend
from h3_engine.plan.tasks import ClipTask, Task
from h3_engine.sampling.denoise import get_sparse_steps
from h3_engine.settings import Precision

_DECODER_APPROXIMATIONS = {
    "light_decoder": "light video decoder (Sol-H3-VAE)",
    "pixel_head": "pixel head in place of the video decoder",
    "tiny_decoder": "tiny video decoder (taeh3)",
}


def list_approximations(task: Task, precision: Precision, backend: KernelBackend) -> tuple[str, ...]:
    approximations = ["folded AdaLN"]
    if precision.is_quantized:
        approximations += [f"{precision} linears", "int8 text encoder weights"]
        approximations += [] if task.decoder_component == "tiny_decoder" else ["int8 video decoder"]
    if precision == Precision.INT8 and task.sampling.loras:
        approximations.append("int8 LoRA down-projections")
    if backend.quantizes_attention(precision):
        approximations.append("8-bit attention")
        if sparse_steps := get_sparse_steps(task.sampling, task.seq_len):
            step_counts = f"{len(sparse_steps)} of {len(task.sampling.step_range)} steps"
            approximations.append(f"sparse attention ({task.sampling.keep_ratio:.0%} of blocks, {step_counts})")
    if cached_steps := task.sampling.cached_steps:
        approximations.append(f"step cache ({len(cached_steps)} of {len(task.sampling.step_range)} steps reused)")
    for lora in task.sampling.active_loras:
        if lora.adapter.replacements:
            approximations.append(f"pruned AdaLN and replaced tensors of the {lora.preset} preset")
    if precision != Precision.FP32 and task.encodes_images:
        approximations.append("fp16 video encoder")
    if task.decoder is not None:
        approximations.append(_DECODER_APPROXIMATIONS[task.decoder.name])
    if isinstance(task, ClipTask) and task.upscaler is not None:
        step_counts = f"{len(task.sampling.step_range)} of {task.sampling.steps} steps"
        approximations.append(f"latent upscaling (the last {step_counts} at the full size)")
        if task.base_task is not None:
            approximations += list_approximations(replace(task.base_task, decoder=task.decoder), precision, backend)
    return tuple(dict.fromkeys(approximations))
