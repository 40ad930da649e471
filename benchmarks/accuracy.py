"""The error of each fast setting against bf16 with dense attention, on a real forward of the loaded checkpoint.

Blocks at another precision are created one at a time, so this needs no second store. Their weights come from the
released tensors if those are on this machine. Otherwise they come from the loaded weights, whose own quantization error
is then on both sides of the comparison.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

import h3_core
from benchmarks.decoder_accuracy import compare_decoders, compute_psnr
from h3_engine.geometry import get_latent_shape
from h3_engine.kernels.linear_methods import is_precision_supported
from h3_engine.media.mp4 import Mp4Writer
from h3_engine.model.forward_context import ForwardContext
from h3_engine.model.linear import FusedLinear
from h3_engine.model.registry import create_empty_component
from h3_engine.model.transformer import VIDEO, LoraState
from h3_engine.pipeline.memory_budget import VIDEO_ENCODER_BYTES
from h3_engine.plan.plans import ClipPlan
from h3_engine.plan.tasks import Task
from h3_engine.sampling.params import DEFAULT_KEEP_RATIO
from h3_engine.sampling.sequence_layout import unpatchify_video
from h3_engine.schema.events import DecodedAudio, DecodedFrames, Progress
from h3_engine.settings import Precision
from h3_engine.vae.decoder import FullDecoder
from h3_engine.weights.conversion.rules import get_conversion_rules
from h3_engine.weights.conversion.shards import open_shard, read_shard_map
from h3_engine.weights.manifest import read_manifest

PROMPT = "A street musician plays a violin in the rain at night while a tram passes behind her."
NUM_STEPS, COMPARED_STEP = 8, 4
_ACTIVATION_BYTES = 2 * VIDEO_ENCODER_BYTES


def iter_report_lines(model: h3_core.Model) -> Iterator[str]:
    source = "the checkpoint's own" if _has_released_tensors(model) else f"the loaded {model.settings.quant}"
    yield f"{model.checkpoint.name}: relative L2 against bf16 and dense attention, on {source} weights."
    for result in measure_errors(model):
        setting, frame_errors = result.pop("setting"), result.pop("frames", ())
        values = ", ".join(f"{name} {value:.3g}" for name, value in result.items())
        yield f"{setting}: {values}" if values else setting
        if frame_errors:  # pulsing shows as a period of five
            yield f"Error of each latent frame with {setting} = " + " ".join(f"{error:.3g}" for error in frame_errors)


@torch.no_grad()
def measure_errors(model: h3_core.Model) -> Iterator[dict[str, Any]]:
    if "transformer" not in model.checkpoint.configs:
        raise h3_core.InputError(f"{model.checkpoint.name} has no text-to-video transformer to verify.")
    plan = _plan_clip(model)
    latent_shape = get_latent_shape(plan.output.num_frames, plan.output.height, plan.output.width)
    transformer, calls = model.engine.weights.components["transformer"], []
    with closing(model.run(plan)) as events:  # the suspended run keeps the transformer on the device
        with transformer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
            next(event for event in events if event == Progress("sample", COMPARED_STEP, NUM_STEPS))
        sequence, video, audio, conditioning = calls[-1][:4]
        assert sequence.lora == LoraState(), "LoRA weights are packed for one precision"
        forward = partial(transformer, sequence, video, audio, conditioning)
        with _override_precision(model, "transformer", Precision.BF16):
            expected = forward()
        for precision in _list_quantized_precisions(model):
            for attention, keep_ratio in (("dense", None), ("sparse", DEFAULT_KEEP_RATIO)):
                with _override_precision(model, "transformer", precision):
                    actual = forward(ForwardContext(keep_ratio))
                errors = dict(zip(("video", "audio"), map(_compute_relative_error, actual, expected), strict=True))
                frame_errors = map(_compute_relative_error, *(x[0].chunk(latent_shape[0]) for x in (actual, expected)))
                yield {"setting": f"{precision}, {attention} attention", **errors, "frames": list(frame_errors)}
    yield _measure_text_encoder(model, plan.tasks[0])
    latents = unpatchify_video(video + (1 - conditioning.timesteps[VIDEO]) * expected[0], *latent_shape)
    yield _measure_decoder(model, latents)
    yield from compare_decoders(model, latents, PROMPT)


def write_comparison_clip(model: h3_core.Model, path: Path) -> None:
    """Write one seed's clip twice: quantized and sparse on the left, with its audio, and in bf16 and dense."""
    plan, loaded_precision = _plan_clip(model), model.settings.quant
    fast_task = replace(plan.tasks[0], sampling=replace(plan.sampling, sparse=True))
    with _override_precision(
        model, "transformer", loaded_precision if loaded_precision.is_quantized else Precision.INT8
    ):
        fast_events = list(model.run(replace(plan, tasks=(fast_task,))))
    with _override_precision(model, "transformer", Precision.BF16):
        exact_events = list(model.run(plan))
    width, height, num_frames = plan.output.width, plan.output.height, plan.output.num_frames
    with Mp4Writer(path, 2 * width, height, num_frames, {}) as writer:
        for fast, exact in zip(fast_events, exact_events, strict=True):
            if isinstance(fast, DecodedAudio):
                writer.add_audio(fast.waveform)
            elif isinstance(fast, DecodedFrames) and isinstance(exact, DecodedFrames):
                writer.add_frames(join_frames(fast.yuv, exact.yuv))


def join_frames(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Put planar 4:2:0 frames (frames, height * 3 / 2, width) side by side."""
    num_frames, height, width = len(left), left.shape[1] * 2 // 3, left.shape[2]
    luma = np.concatenate([left[:, :height], right[:, :height]], axis=2)
    chroma = np.concatenate([yuv[:, height:].reshape(num_frames, height, -1) for yuv in (left, right)], axis=2)
    return np.concatenate([luma, chroma.reshape(num_frames, -1, 2 * width)], axis=1)


def _plan_clip(model: h3_core.Model) -> ClipPlan:
    # At the miniature's default canvas, sparse attention would keep every key block.
    canvas = "224x128" if model.checkpoint.kind == "miniature" else None
    return model.plan(h3_core.Request(PROMPT, canvas=canvas, preset="quality", steps=NUM_STEPS, seed=0))


def _measure_text_encoder(model: h3_core.Model, task: Task) -> dict[str, Any]:
    outputs = []
    with model.engine.weights.on_device("text_encoder", _ACTIVATION_BYTES) as text_encoder:
        for precision in (Precision.INT8, Precision.BF16):
            with _override_precision(model, "text_encoder", precision):
                outputs.append(text_encoder(task.prompt_inputs, model.engine.device))
    return {"setting": "int8 text encoder", "embeddings": _compute_relative_error(*outputs)}


def _measure_decoder(model: h3_core.Model, latents: Tensor) -> dict[str, Any]:
    outputs = []
    with model.engine.weights.on_device("vae", _ACTIVATION_BYTES) as vae:
        for precision in (Precision.INT8, Precision.BF16):
            with _override_precision(model, "vae", precision):
                outputs.append(next(FullDecoder(vae).iter_frames(latents)).clamp(0, 1))
    return {"setting": "int8 video decoder", "dB from fp16": compute_psnr(*outputs)}


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def _has_released_tensors(model: h3_core.Model) -> bool:
    checkpoint = model.checkpoint
    is_local = checkpoint.pin is None and checkpoint.kind != "random" and not checkpoint.files
    return is_local and read_manifest(checkpoint.directory, checkpoint.name) is None


def _list_quantized_precisions(model: h3_core.Model) -> list[Precision]:
    if model.settings.quant.is_quantized and not _has_released_tensors(model):
        return [model.settings.quant]  # any other would be quantized twice
    precisions = [Precision.INT8, Precision.FP8, Precision.NVFP4]
    if model.engine.device.type != "cuda":
        return precisions
    return [
        precision for precision in precisions if is_precision_supported(precision, torch.cuda.get_device_capability())
    ]


@contextmanager
def _override_precision(model: h3_core.Model, name: str, precision: Precision) -> Iterator[None]:
    """Run the blocks of the component `name` at `precision`. At the loaded precision they stay as they are."""
    loaded: Any = model.engine.weights.components[name]
    with ExitStack() as patches:
        if precision != model.settings.quant:
            template = create_empty_component(name, model.checkpoint.configs[name], precision, model.engine.backend)
            for index, block in enumerate(loaded.blocks):
                forward = partial(_run_template_block, model, name, template, index)
                patches.enter_context(mock.patch.object(block, "forward", forward))
        yield


def _run_template_block(model: h3_core.Model, name: str, template: Any, index: int, *arguments: Any) -> Tensor:
    """Run block `index` of the weightless component `template`, on weights converted to its precision."""
    loaded: Any = model.engine.weights.components[name]
    block = template.blocks[index]
    if _has_released_tensors(model):
        weights = _convert_released_weights(model, name, template, index)
    else:
        weights = _requantize_weights(loaded.blocks[index], block)
    if name == "transformer":  # the LoRA placeholder's dtype depends on the precision, and the kernels do not cast it
        arguments = (*arguments[:5], *block.pack_lora({}, model.engine.device), *arguments[8:])
    needs_cast = (name != "vae" and isinstance(x, Tensor) and x.dtype == loaded.dtype for x in arguments)
    inputs = tuple(x.to(template.dtype) if cast else x for x, cast in zip(arguments, needs_cast, strict=True))
    return torch.func.functional_call(block, weights, inputs, strict=True).to(arguments[0].dtype)


def _convert_released_weights(model: h3_core.Model, name: str, template: nn.Module, index: int) -> dict[str, Tensor]:
    checkpoint, prefix, weights = model.checkpoint, f"blocks.{index}.", dict[str, Tensor]()
    rules = [rule for rule in get_conversion_rules(template) if rule.output_names[0].startswith(prefix)]
    shards = read_shard_map(checkpoint, name, [source for rule in rules for source in rule.source_names])

    def read_tensor(tensor_name: str) -> Tensor:
        with open_shard(checkpoint.directory, shards[tensor_name], checkpoint) as file:
            return file.get_tensor(tensor_name).to(model.engine.device)

    for rule in rules:
        outputs = rule.convert(*map(read_tensor, rule.source_names))
        weights |= {key.removeprefix(prefix): tensor for key, tensor in zip(rule.output_names, outputs, strict=True)}
    return weights


def _requantize_weights(source: nn.Module, target: nn.Module) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = dict(source.named_parameters())
    for name, linear in target.named_children():
        assert isinstance(linear, FusedLinear)
        packed = linear.pack_weight(getattr(source, name).unpack_weight())
        weights |= {f"{name}.{key}": tensor for key, tensor in packed.items()}
    return {name: weights[name].to(parameter.dtype) for name, parameter in target.named_parameters()}
