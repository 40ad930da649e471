"""What a compiled package must know of each stack of blocks: its inputs, their ranges, and a digest of its code."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from h3_engine import geometry
from h3_engine.compilation import example_inputs
from h3_engine.compilation.source_digest import compute_source_digest
from h3_engine.kernels.operands import EMPTY_LORA_RANK
from h3_engine.kernels.reference.attention import KEY_BLOCK_SIZE
from h3_engine.kernels.reference.kv_cache import MAX_VISIBLE_SLOTS
from h3_engine.model.block import MAX_LORA_RANK
from h3_engine.settings import Precision

# Stack and dimension names are stored in packages. The dimension "rows" is a stack's length, as `h3_aoti` requires.
TRANSFORMER_STACK = "transformer_blocks"
DECODER_STACK = "decoder_blocks"
TEXT_ENCODER_STACK = "conditioner_layers"
STREAM_STACK = "stream_blocks"  # the transformer's blocks, called with a KV cache
LIGHT_DECODER_STACK = "light_decoder_blocks"  # and the pixel head's

_STATIC_PROMPT_TOKENS = 2048
# Compiled and uncompiled blocks round at different points, and one rounding error grows as the precision falls.
_TOLERANCES = {
    Precision.FP32: 1e-3,
    Precision.BF16: 0.03,
    Precision.INT8: 0.05,
    Precision.FP8: 0.1,
    Precision.NVFP4: 0.3,
}

Dims = tuple[dict[int, str], ...]
Ranges = dict[str, tuple[int, int]]

_PER_TOKEN = {0: "rows"}
_RANK_RANGE = (EMPTY_LORA_RANK, MAX_LORA_RANK)
# hidden, modulation, modulation_index, cos, sin, lora_a, lora_b, lora_rank
_BLOCK_DIMS: Dims = ({0: "rows"}, {}, {0: "rows"}, {0: "rows"}, {0: "rows"}, {0: "rank"}, {0: "rank"}, {})


@dataclass(frozen=True)
class StackSpec:
    """The fields of `h3_aoti.Stack`, which the engine cannot import. Kernels are tuned at `check_lengths[0]`."""

    name: str
    blocks: list[Any]
    signature: str
    inputs: Callable[[int, int, torch.device], tuple[Any, ...]]
    dims: Dims
    ranges: Ranges
    export_length: int
    check_lengths: tuple[int, ...]
    tolerance: float


def get_static_length(shape: str) -> int | None:
    """Return the length of an `HxWxF` package: that clip, two keyframes (latents and vision tokens), a long prompt."""
    if shape == "dynamic":
        return None
    height, width, num_frames = map(int, shape.split("x"))
    seq_len = geometry.count_clip_tokens(geometry.round_frames_up(num_frames), height, width)
    seq_len += 4 * geometry.count_video_tokens(1, height, width) + _STATIC_PROMPT_TOKENS
    return seq_len + -seq_len % 64


def make_stack_specs(
    components: Mapping[str, Any], precision: Precision, on_gpu: bool, static_length: int | None = None
) -> list[StackSpec]:
    """Describe the transformer, decoder, text encoder and stream stacks, then any light decoder's, in that order."""

    transformers = [component for name, component in components.items() if name.startswith("transformer")]
    specs = [
        make_transformer_spec(transformers, precision, on_gpu, static_length),
        _make_decoder_spec(components["vae"], precision, on_gpu),
        _make_text_encoder_spec(components["text_encoder"], precision, on_gpu),
        _make_stream_spec(transformers, precision, on_gpu),
    ]
    if "light_decoder" in components:
        window_blocks = [*components["light_decoder"].blocks, *components["pixel_head"].blocks]
        specs.append(_make_light_decoder_spec(window_blocks, precision, on_gpu))
    return specs


def make_transformer_spec(
    transformers: Sequence[Any], precision: Precision, on_gpu: bool, static_length: int | None = None
) -> StackSpec:
    """Describe the blocks of all `transformers`, as a clip calls them."""
    clip_lengths = (37_726, 19_302, 104_000, 3001) if on_gpu else (333, 1301, 8, 700)
    return _make_spec(
        precision,
        TRANSFORMER_STACK,
        [block for transformer in transformers for block in transformer.blocks],
        dims=(*_BLOCK_DIMS, {}),
        ranges={"rows": (static_length or 2, static_length or geometry.MAX_SEQ_LEN), "rank": _RANK_RANGE},
        inputs=partial(example_inputs.make_block_inputs, _get_block_sizes(transformers[0])),
        export_length=static_length or (9001 if on_gpu else 301),
        check_lengths=(static_length,) if static_length else clip_lengths,
    )


def _make_decoder_spec(vae: Any, precision: Precision, on_gpu: bool) -> StackSpec:
    block = vae.blocks[0]
    tile_tokens = 1797 if on_gpu else 229
    num_rotary_pairs = int(block.head_dim * vae.config["decoder_rope_dim_ratio"]) // 2
    return _make_spec(
        precision,
        DECODER_STACK,
        list(vae.blocks),
        dims=({0: "rows", 1: "tokens"}, {0: "tokens"}, {0: "tokens"}),  # its length is the number of tiles
        ranges={"rows": (1, 64), "tokens": (2, 2048)},
        inputs=partial(example_inputs.make_decoder_inputs, len(block.norm1), num_rotary_pairs, tile_tokens),
        export_length=3,
        check_lengths=(28, 1, 15, 2) if on_gpu else (3, 1),
    )


def _make_text_encoder_spec(text_encoder: Any, precision: Precision, on_gpu: bool) -> StackSpec:
    layer = text_encoder.blocks[0]
    return _make_spec(
        precision,
        TEXT_ENCODER_STACK,
        list(text_encoder.blocks),
        dims=(_PER_TOKEN, _PER_TOKEN, _PER_TOKEN),
        ranges={"rows": (1, geometry.MAX_SEQ_LEN)},
        inputs=partial(example_inputs.make_text_encoder_inputs, len(layer.norm1), layer.head_dim // 2, layer.dtype),
        export_length=301,
        check_lengths=(1100, 1, 77, 9000) if on_gpu else (77, 1),
    )


def _make_stream_spec(transformers: Sequence[Any], precision: Precision, on_gpu: bool) -> StackSpec:
    sizes = _get_block_sizes(transformers[0])
    max_seq_len = geometry.MAX_SEQ_LEN
    cached = {0: "cached"}
    # write_address, read_address, keys, values, and for an int8 cache its scales and statistics
    cache_dims: Dims = (_PER_TOKEN, {0: "seen"}, cached, cached)
    cache_ranges = {"seen": (1, max_seq_len), "cached": (2, max_seq_len)}
    if sizes.cache_dtype == torch.int8:
        cache_dims = ({}, {}, cached, cached, {1: "tiles"}, {0: "slots"})
        cache_ranges = {
            "cached": (2, sizes.num_heads * max_seq_len),
            "tiles": (2, max_seq_len // KEY_BLOCK_SIZE),
            "slots": (2, MAX_VISIBLE_SLOTS),
        }
    return _make_spec(
        precision,
        STREAM_STACK,
        [block for transformer in transformers for block in transformer.blocks],
        dims=(*_BLOCK_DIMS, *cache_dims),
        ranges={"rows": (1, max_seq_len), "rank": _RANK_RANGE, **cache_ranges},
        inputs=partial(example_inputs.make_stream_inputs, sizes),
        export_length=2083 if on_gpu else 301,
        check_lengths=(1878, 1, 5098, 128) if on_gpu else (198, 1, 128),
    )


def _make_light_decoder_spec(blocks: list[Any], precision: Precision, on_gpu: bool) -> StackSpec:
    latent_size = (48, 84) if on_gpu else (18, 20)
    segment_dims = {0: "windows", 1: "window_keys"}, {0: "windows"}, {0: "groups", 1: "group_keys"}, {0: "groups"}
    segment_ranges = {"windows": (1, 2**15), "window_keys": (8, 2048), "groups": (1, 256), "group_keys": (8, 2**20)}
    return _make_spec(
        precision,
        LIGHT_DECODER_STACK,
        blocks,
        dims=(_PER_TOKEN, _PER_TOKEN, _PER_TOKEN, *segment_dims),
        ranges={"rows": (2, 2**20), **segment_ranges},
        inputs=partial(example_inputs.make_window_block_inputs, len(blocks[0].norm1), blocks[0].head_dim, latent_size),
        export_length=12,  # this stack's lengths are in latent frames
        check_lengths=(37, 2, 7, 37) if on_gpu else (7, 2),
    )


def _get_block_sizes(transformer: Any) -> example_inputs.BlockSizes:
    return example_inputs.BlockSizes.from_block(transformer.blocks[0], 3 * transformer.config["rope_freq_dim"])


def _make_spec(
    precision: Precision, name: str, blocks: list[Any], dims: Dims, ranges: Ranges, **fields: Any
) -> StackSpec:
    signature = _compute_signature(blocks[0], dims, ranges)
    return StackSpec(name, blocks, signature, dims=dims, ranges=ranges, tolerance=_TOLERANCES[precision], **fields)


def _compute_signature(block: nn.Module, dims: Dims, ranges: Ranges) -> str:
    """Hash everything that the compiled code depends on: source, parameter shapes, scalar attributes and ranges."""
    parameters = [(name, tuple(tensor.shape), str(tensor.dtype)) for name, tensor in block.named_parameters()]
    scalars = [getattr(block, name, None) for name in ("num_heads", "qkv_head_counts", "eps", "qk_eps")]
    return hashlib.sha256(repr((compute_source_digest(block), parameters, scalars, dims, ranges)).encode()).hexdigest()
