"""Translates a task into the arguments of `packing`, which assigns each token its position."""

from typing import Any

from h3_engine.geometry import OVERLAP_LATENTS, PIXELS_PER_LATENT, count_video_latents
from h3_engine.plan.conditions import ReferenceCondition
from h3_engine.plan.tasks import ClipTask
from packing import minimax_h3_packed_sequence, minimax_h3_packed_sequence_ref2va_blocks


def pack_task(task: ClipTask, padded_length: int | None = None) -> dict[str, Any]:
    """Return the task's packed sequence, in the format of `packing`."""
    window = task.window
    num_latents, height, width = task.latent_shape
    size: dict[str, Any] = {"latent_h": height, "latent_w": width}
    target: dict[str, Any] = size | {
        "text_len": len(task.prompt_inputs.token_ids),
        "latent_t": num_latents,
        "audio_t": len(window.audio_range),
        "seq_len": padded_length,
    }
    anchors = [keyframe.anchor for keyframe in task.keyframes if keyframe.anchor is not None]
    if anchors and len(anchors) == len(task.keyframes) and not task.references:
        return minimax_h3_packed_sequence(
            **target, include_keyframe_cond=True, keyframe_frame_indices=anchors, frame_count=task.num_frames
        )
    blocks = [_make_reference_block(reference) for reference in task.references]
    if (overlap := task.overlap) is not None:
        blocks.append(
            {"kind": "latent_guide", "latent_t": OVERLAP_LATENTS, "ref_audio_t": overlap.num_audio_latents, **size}
        )
    # `temporal_offset` does not apply to guide images, so their indices count from the start of the whole video.
    frame_indices = [window.start + keyframe.frame_index for keyframe in task.keyframes]
    return minimax_h3_packed_sequence_ref2va_blocks(
        **target,
        ref_blocks=blocks,
        guide_blocks=[{"kind": "image", "frame_index": index, **size} for index in frame_indices],
        temporal_offset=window.start * (5 / 3),
        media_time_origin=window.max_text_tokens,
    )


def _make_reference_block(reference: ReferenceCondition) -> dict[str, Any]:
    block: dict[str, Any] = {"kind": reference.kind}
    if reference.frames is not None:
        _, height, width, _ = reference.frames.shape
        block |= {"latent_h": height // PIXELS_PER_LATENT, "latent_w": width // PIXELS_PER_LATENT}
    if reference.kind == "video":
        block["latent_t"] = count_video_latents(reference.shape.num_frames)
    if reference.kind != "image":
        block["ref_audio_t"] = reference.num_audio_latents
    return block
