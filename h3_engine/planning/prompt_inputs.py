"""Builds the text encoder's input with diffusers' own code, so that it equals the upstream pipeline's.

This is the only module of planning that calls private methods of diffusers.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image

from h3_engine.geometry import FPS, SAMPLE_RATE
from h3_engine.model.text_encoder import PromptInputs
from h3_engine.plan.conditions import ReferenceCondition

_PATCHES_PER_BATCH = 1024


def tokenize_prompt(prompt: str, references: Sequence[ReferenceCondition], processor: Any) -> PromptInputs:
    """Return labels and vision tokens for `references`, then the prompt. Pass keyframes as image references."""
    step = _create_upstream_step()
    upstream_references = [_to_upstream_reference(reference) for reference in references]
    low_memory_processor = SimpleNamespace(
        image_processor=processor.image_processor, video_processor=_LowMemoryVideoProcessor(processor.video_processor)
    )
    vision_inputs, *token_counts = step._gather_vision_features(low_memory_processor, upstream_references, FPS)
    return _build_prompt_inputs(step, prompt, references, processor, token_counts, vision_inputs)


def tokenize_prompt_from_shapes(prompt: str, references: Sequence[ReferenceCondition], processor: Any) -> PromptInputs:
    """Return the tokens of `tokenize_prompt` without reading any pixel. `vision_inputs` is empty."""
    step = _create_upstream_step()
    image_processor = processor.image_processor
    video_processor = processor.video_processor
    patches_per_token = image_processor.merge_size**2
    image_token_counts, block_token_counts, block_timestamps = [], [], []
    for reference in references:
        width, height = reference.shape.size
        if reference.kind == "image":
            image_token_counts.append(
                image_processor.get_number_of_image_patches(height, width, {}) // patches_per_token
            )
        elif reference.kind == "video":
            sampled_frames, timestamps = step._sample_video_condition_frames(
                reference.frames, FPS, step.video_sample_fps, video_processor.temporal_patch_size
            )
            num_patches = video_processor.get_num_of_video_patches(len(sampled_frames), height, width, {})
            block_token_counts.append(num_patches // len(timestamps) // patches_per_token)
            block_timestamps.append(timestamps)
    token_counts = [image_token_counts, block_token_counts, block_timestamps]
    return _build_prompt_inputs(step, prompt, references, processor, token_counts, {})


def _create_upstream_step() -> Any:
    from diffusers.modular_pipelines.minimax_h3.encoders import MiniMaxH3Ref2VATextEncoderStep  # takes seconds

    return MiniMaxH3Ref2VATextEncoderStep()


def _build_prompt_inputs(
    step: Any,
    prompt: str,
    references: Sequence[ReferenceCondition],
    processor: Any,
    token_counts: Sequence[object],
    vision_inputs: dict[str, torch.Tensor],
) -> PromptInputs:
    kinds = [SimpleNamespace(kind=reference.kind, has_audio=reference.waveform is not None) for reference in references]
    token_ids, modalities = step._build_presentation(processor.tokenizer, prompt, kinds, *token_counts)
    token_types = processor.create_mm_token_type_ids([token_ids])[0]
    return PromptInputs(torch.tensor(token_ids), torch.tensor(token_types), torch.tensor(modalities), vision_inputs)


class _LowMemoryVideoProcessor:
    """Splits frames into patches while they are uint8. Upstream normalizes first, and holds four float32 copies."""

    def __init__(self, upstream: Any) -> None:
        self._upstream = upstream
        self.temporal_patch_size = upstream.temporal_patch_size

    def __call__(self, **kwargs: Any) -> Any:
        upstream = self._upstream
        if getattr(upstream, "cap_pixels_per_frame", False) is None:
            kwargs["cap_pixels_per_frame"] = False  # the meaning of None, without its warning
        features = upstream(**kwargs, do_rescale=False, do_normalize=False)
        patches = features["pixel_values_videos"]  # (patches, channels * time * height * width)
        normalized = features["pixel_values_videos"] = torch.empty(patches.shape, dtype=torch.float32)
        mean, std = tuple(upstream.image_mean), tuple(upstream.image_std)
        options = (upstream.do_rescale, upstream.rescale_factor, upstream.do_normalize, mean, std)
        for batch, output in zip(patches.split(_PATCHES_PER_BATCH), normalized.split(_PATCHES_PER_BATCH), strict=True):
            output.copy_(upstream.rescale_and_normalize(batch.view(len(batch), 3, 1, -1), *options).flatten(1))
        return features


def _to_upstream_reference(reference: ReferenceCondition) -> Any:
    from diffusers.modular_pipelines.minimax_h3 import references as upstream

    waveform = None if reference.waveform is None else torch.from_numpy(reference.waveform)
    if reference.frames is None:
        return upstream.MiniMaxH3AudioReference(waveform, SAMPLE_RATE)
    if reference.kind == "image":
        return upstream.MiniMaxH3ImageReference(Image.fromarray(reference.frames[0]))
    return upstream.MiniMaxH3VideoReference(reference.frames, FPS, waveform, SAMPLE_RATE)
