"""The baseline: diffusers in bf16 on random weights, its blocks compiled ahead of time with cuDNN attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import h3_aoti
import h3_core
from h3_engine.pipeline.layout import pack_task
from h3_engine.plan.tasks import ClipTask
from h3_engine.weights.configs import create_empty_reference_model
from h3_engine.weights.random_init import get_mean_and_std

_AUDIO_MODALITY = 2


def create_reference_model(model: h3_core.Model, component: str, gpu_dtype: torch.dtype, **overrides: Any) -> Any:
    """Create the upstream `component`, with the mixed precision of `from_pretrained`. On a CPU it is float32."""
    config = {**model.checkpoint.configs[component], **overrides}
    return create_reference_from_config(component, config, model.engine.device, gpu_dtype)


def create_reference_from_config(
    component: str, config: dict[str, Any], device: torch.device, gpu_dtype: torch.dtype
) -> Any:
    reference = create_empty_reference_model(component, config)
    fp32_modules = getattr(reference, "_keep_in_fp32_modules", None) or ()
    generator, tensors = torch.Generator(device).manual_seed(0), {}
    for name, parameter in reference.named_parameters():
        is_fp32 = device.type != "cuda" or any(module in name.split(".") for module in fp32_modules)
        tensors[name] = torch.empty(parameter.shape, dtype=torch.float32 if is_fp32 else gpu_dtype, device=device)
        tensors[name].normal_(*get_mean_and_std(name, parameter.shape), generator=generator)
    reference.load_state_dict(reference.state_dict() | tensors, assign=True)
    return nn.Module.to(reference, device).eval().requires_grad_(False)


def make_task_forward(transformer: Any, task: ClipTask) -> Callable[[], object]:
    """Return a call of diffusers' transformer on the task's packed sequence."""
    packed = pack_task(task)
    positions, modalities = (packed[name][: task.seq_len] for name in ("img_position_ids", "token_tags"))
    return make_forward(transformer, positions, modalities, packed["img_pos"], packed["audio_pos"], packed["text_pos"])


def make_forward(transformer: Any, *layout: Tensor) -> Callable[[], Any]:
    """`layout` is the tokens' positions and modalities, then the indices of the video, audio and text tokens."""
    config, device = transformer.config, transformer.device
    positions, modalities, video_indices, audio_indices, text_indices = (tensor.to(device) for tensor in layout)
    arguments = {
        "hidden_states": torch.randn(1, len(video_indices), 4 * config.in_channels, device=device),
        "audio_hidden_states": torch.randn(1, len(audio_indices), config.audio_in_channels, device=device),
        "encoder_hidden_states": torch.randn(1, len(text_indices), config.text_dim, device=device),
        "timestep": torch.tensor([0.1, 0.3], device=device),
        "timestep_indices": (modalities == _AUDIO_MODALITY).long(),
        "token_tags": modalities,
        "position_ids": positions,
        "video_indices": video_indices,
        "audio_indices": audio_indices,
        "text_indices": text_indices,
    }
    return lambda: transformer(**arguments)


@dataclass(frozen=True)
class _TransformerOnlyPipeline:
    """What `h3_aoti.export_block` needs of a pipeline. The components of diffusers' do not fit one GPU together."""

    transformer: Any
    task: Any

    def __call__(self, **_: Any) -> None:
        make_task_forward(self.transformer, self.task)()


def get_cache_directory(model: h3_core.Model, precision: str) -> Path:
    """Return where a package for benchmarks only is kept, apart from the product's packages."""
    return model.settings.cache / "baseline" / model.checkpoint.kind / h3_aoti.artifact_key(precision)


def create_compiled_transformer(model: h3_core.Model, num_layers: int) -> Any:
    """Create diffusers' transformer with compiled blocks. Their package is built on first use and cached."""
    transformer = create_reference_model(model, "transformer", torch.bfloat16, num_layers=num_layers)
    directory = get_cache_directory(model, "bf16")
    try:
        h3_aoti.patch_blocks(transformer, directory / "package")
    except h3_aoti.PackageError:
        task = model.plan(h3_core.Request("A baseline.", canvas="256x256", duration=2, preset="quality")).tasks[0]
        with prefer_cudnn_attention():
            pipeline = _TransformerOnlyPipeline(transformer, task)
            exported = h3_aoti.export_block(pipeline, task.height, task.width, task.num_frames, "")
            h3_aoti.patch_blocks(transformer, h3_aoti.compile_and_save(exported, directory))
    return transformer


def prefer_cudnn_attention() -> AbstractContextManager[object]:
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True)


def repeat_blocks(transformer: Any, num_layers: int) -> None:
    """Cycle through the existing blocks up to `num_layers`, for a model whose weights do not all fit the GPU."""
    blocks = transformer.transformer_blocks
    blocks.extend([blocks[index % len(blocks)] for index in range(len(blocks), num_layers)])


def make_block_call(transformer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> Callable[[], Tensor]:
    """Return a call of the transformer's first block, on inputs in the form that our block takes."""
    temb = torch.randn(2, transformer.config.time_embed_dim, device=hidden.device)
    modulation_index = torch.arange(len(hidden), device=hidden.device) * 6 // len(hidden)
    rotary = (cos.float().repeat(1, 2), sin.float().repeat(1, 2))
    batch = hidden[None].to(transformer.context_embedder.weight.dtype)
    return lambda: transformer.transformer_blocks[0](batch, temb, modulation_index, rotary)


def require_compiled(target: h3_aoti.Target) -> None:
    """Raise if any call fell back to uncompiled blocks, which would distort the comparison."""
    usage = h3_aoti.state(target).usage()
    if not usage.compiled:
        raise h3_core.H3Error(f"The benchmark stopped, because blocks ran uncompiled ({'; '.join(usage.reasons)}).")
