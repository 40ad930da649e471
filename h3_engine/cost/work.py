"""Counts a workload's units of work. The time of each pipeline stage is linear in its counters."""

import math
from dataclasses import replace

from h3_engine.geometry import CHUNK_FRAMES, FPS, count_video_tokens, get_latent_shape
from h3_engine.kernels.reference.attention import KEY_BLOCK_SIZE
from h3_engine.kernels.reference.regroup import POOL_SIZE
from h3_engine.model import window_layout
from h3_engine.model.addons import RELEASED_VAE_LAYERS, RELEASED_WINDOW_LAYERS
from h3_engine.pipeline.preview import get_preview_shape
from h3_engine.plan.workload import ClipWorkload, StreamWorkload, Workload
from h3_engine.sampling.chunks import get_context_chunks
from h3_engine.sampling.denoise import get_sparse_steps
from h3_engine.sampling.params import SamplingParams

# The counters' names are keys of stored rates. "row_steps" is tokens times steps, "clips" the inputs to encode, and
# "sound" and "video" the calls of each decoder.
STAGE_COUNTERS = {
    "prompt": ("request", "tokens", "vision_tokens"),
    "encode": ("clips", "encoded_tiles"),
    "sample": ("steps", "row_steps", "attended_pairs"),
    "decode_audio": ("sound", "frames"),
    "decode_video": ("video", "decoded_tiles"),
}

_LORA_OVERHEAD_PER_RANK = 0.1 / 128  # as a fraction of the GEMMs' time
_PENDING_LORA_RANK = 128  # the highest of the built-in presets
_CACHED_STEP_FRACTION = 1 / 50  # a cached step runs one block
_REGROUPING_COST_IN_KEYS = 1000  # regrouping a token takes as long as attending to this many more keys
_VAE_TILE_SIZE, _VAE_MIN_TILE_OVERLAP = 256, 64  # pixels
# A stream decodes audio during its video decoding and its clean pass. Either amount of work hides one decoding.
_TILES_TO_HIDE_AUDIO, _TOKENS_TO_HIDE_AUDIO = 8, 2500
# The add-ons are counted in tiles of the released decoder, which has a calibrated rate. A tile has this many tokens.
_TILE_TOKENS = 1797
_TINY_DECODER_TILES_PER_LATENT, _UPSCALER_TILES_PER_LATENT = 4e-5, 1.2e-4  # the upscaler's by its output
# Kernel launches and resizing. A preview of 37 latent frames takes 2.82 tiles' time, and its latents account for 0.85.
_PREVIEW_TILES_PER_LATENT_FRAME = 0.054
_PIXEL_PROJECTION_LAYERS = 1.5  # the work around a window decoder's blocks, in blocks


def count_work(workload: Workload, min_seq_len: int = 0) -> dict[str, float]:
    """Return every counter of `STAGE_COUNTERS`. A clip's sequence is padded to `min_seq_len`."""
    if isinstance(workload, StreamWorkload):
        return _count_stream_work(workload)
    work = _count_clip_work(workload, max(workload.seq_len, min_seq_len))
    if (base := workload.base) is not None:  # it shares the prompt and the references, and is not decoded
        base_work = count_work(base, min_seq_len)
        keyframes = tuple(shape for shape in base.conditions if shape.encodes_images and shape.follows_resolution)
        keyframe_work = count_work(replace(base, conditions=keyframes))
        for stage, added_work in (("sample", base_work), ("encode", keyframe_work)):
            work |= {counter: work[counter] + added_work[counter] for counter in STAGE_COUNTERS[stage]}
    if workload.decodes_previews:
        shape = get_preview_shape(workload.latent_shape)
        num_tiles = _PREVIEW_TILES_PER_LATENT_FRAME * shape[0] + _TINY_DECODER_TILES_PER_LATENT * math.prod(shape)
        work["decoded_tiles"] += work["steps"] * num_tiles
    return work


def _count_clip_work(workload: ClipWorkload, seq_len: int) -> dict[str, float]:
    encodes_inputs = not workload.inputs_cached
    steps = len(workload.sampling.step_range)
    encoded_videos = [shape for shape in workload.conditions if shape.encodes_images]
    num_encoded_waveforms = sum(shape.needs_encoding and shape.num_audio_latents > 0 for shape in workload.conditions)
    # The extra frame: a single image runs the same three-frame convolutions as a video, in smaller batches.
    num_encoded_tiles = sum((shape.num_frames + 1) * _count_tiles(*shape.size) for shape in encoded_videos)
    num_decoded_frames = workload.num_frames + (workload.window.start if workload.extends_latents else 0)
    num_decoded_tiles = _count_decoder_tiles(workload, num_decoded_frames) if workload.decodes_video else 0
    if workload.upscales:
        num_decoded_tiles += _UPSCALER_TILES_PER_LATENT * math.prod(workload.latent_shape)
    return {
        "request": 1,
        "tokens": encodes_inputs * workload.num_prompt_tokens,
        "vision_tokens": encodes_inputs * workload.num_vision_tokens,
        "clips": encodes_inputs * (len(encoded_videos) + num_encoded_waveforms),
        "encoded_tiles": encodes_inputs * num_encoded_tiles,
        "steps": steps,
        "row_steps": _count_forwards(workload.sampling, workload.sampling.step_range)
        * seq_len
        * _get_lora_factor(workload.sampling),
        "attended_pairs": _count_forwards(workload.sampling, workload.sampling.step_range) * seq_len**2
        - _count_skipped_pairs(workload, seq_len),
        "sound": 1,
        "frames": num_decoded_frames,
        "video": 1,
        "decoded_tiles": num_decoded_tiles,
    }


def _count_forwards(sampling: SamplingParams, steps: range) -> float:
    """Count `steps` in complete forward passes."""
    return len(steps) - (1 - _CACHED_STEP_FRACTION) * len(sampling.cached_steps.intersection(steps))


def _count_skipped_pairs(workload: ClipWorkload, seq_len: int) -> float:
    """Count the query-key pairs that sparse attention skips over all steps."""
    num_sparse_tokens = count_video_tokens(workload.num_frames, workload.height, workload.width)
    num_sparse_tokens += sum(
        shape.num_video_tokens for shape in workload.conditions if shape.is_context and shape.num_frames > 1
    )
    num_dense_tokens = max(0, seq_len - num_sparse_tokens)
    # A sparse query attends to the dense tokens, the selected blocks, its own block, the last one, and the summaries.
    num_keys = num_dense_tokens + workload.sampling.keep_ratio * num_sparse_tokens + 2 * KEY_BLOCK_SIZE
    num_keys += seq_len / POOL_SIZE + _REGROUPING_COST_IN_KEYS
    num_sparse_steps = _count_forwards(workload.sampling, get_sparse_steps(workload.sampling, seq_len))
    return num_sparse_steps * num_sparse_tokens * max(0, seq_len - num_keys)


def _count_stream_work(workload: StreamWorkload) -> dict[str, float]:
    config, chunk_lengths, prompt_lengths = workload.config, workload.chunk_lengths, workload.prompt_lengths
    forward_passes = [config.steps + (not config.noisy_context)] * len(chunk_lengths)
    if workload.num_prefix_frames:
        forward_passes[0] = 1  # the prefix is only prefilled
    num_queries = [passes * length for passes, length in zip(forward_passes, chunk_lengths, strict=True)]
    num_keys = [
        prompt_lengths[0] + length + sum(chunk_lengths[other] for other in get_context_chunks(index, config.window))
        for index, length in enumerate(chunk_lengths)
    ]
    num_segments = workload.num_frames // CHUNK_FRAMES
    num_tiles = _count_tiles(workload.width, workload.height)
    num_decoded_tiles = _count_decoder_tiles(workload, workload.num_frames)
    num_clean_tokens = 0 if config.noisy_context else sum(chunk_lengths[1:-1])
    num_hidden_decodes = num_decoded_tiles / _TILES_TO_HIDE_AUDIO + num_clean_tokens / _TOKENS_TO_HIDE_AUDIO
    num_audio_decodes = max(0, num_segments - num_hidden_decodes)
    return {
        "request": len(prompt_lengths),
        "tokens": sum(prompt_lengths),
        "vision_tokens": 0,
        "clips": 2 if workload.num_prefix_frames else 0,
        "encoded_tiles": workload.num_prefix_frames * num_tiles,
        "steps": len(prompt_lengths) + sum(forward_passes),
        "row_steps": (sum(prompt_lengths) + sum(num_queries)) * _get_lora_factor(workload.sampling),
        "attended_pairs": sum(queries * keys for queries, keys in zip(num_queries, num_keys, strict=True)),
        "sound": num_audio_decodes,
        "frames": num_audio_decodes * (CHUNK_FRAMES + FPS),  # each decode has one second of margins
        "video": num_segments,
        "decoded_tiles": num_decoded_tiles,
    }


def _count_decoder_tiles(workload: Workload, num_frames: int) -> float:
    """Count the released decoder's tiles that take as long as decoding `num_frames` with the workload's decoder."""
    if workload.decoder == "vae":
        return num_frames // CHUNK_FRAMES * _count_tiles(workload.width, workload.height)
    shape = get_latent_shape(num_frames, workload.height, workload.width)
    if workload.decoder == "tiny_decoder":
        return _TINY_DECODER_TILES_PER_LATENT * math.prod(shape)
    slabs = [slab for is_shifted in (False, True) for slab in window_layout.split_into_slabs(shape, is_shifted)]
    tokens_per_layer = sum(window_layout.count_tokens(window_layout.get_slab_shape(shape, slab)) for slab in slabs) / 2
    num_layers = RELEASED_WINDOW_LAYERS[workload.decoder] + _PIXEL_PROJECTION_LAYERS
    return num_layers * tokens_per_layer / (RELEASED_VAE_LAYERS * _TILE_TOKENS)


def _count_tiles(width: int, height: int) -> float:
    """Count the VAE's spatial tiles. A side shorter than one tile counts as a fraction."""
    stride = _VAE_TILE_SIZE - _VAE_MIN_TILE_OVERLAP
    return math.prod(
        side / _VAE_TILE_SIZE if side <= _VAE_TILE_SIZE else math.ceil((side - _VAE_MIN_TILE_OVERLAP) / stride)
        for side in (height, width)
    )


def _get_lora_factor(sampling: SamplingParams) -> float:
    """Return the factor by which the LoRAs slow down the GEMMs."""
    total_rank = sum(max(len(target.rank_range) for target in lora.adapter.targets) for lora in sampling.active_loras)
    return 1 + _LORA_OVERHEAD_PER_RANK * (total_rank + _PENDING_LORA_RANK * sampling.has_pending_lora)
