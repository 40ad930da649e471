"""GPU bytes that each stage needs besides the weights, at the released sizes. The offload manager frees this much."""

import math

from h3_engine.geometry import CHUNK_FRAMES, OVERLAP_FRAMES, PIXELS_PER_LATENT
from h3_engine.kernels.backend import KernelBackend
from h3_engine.model import window_layout
from h3_engine.model.chunked_block import CHUNK_TOKENS, NUM_HEAD_GROUPS
from h3_engine.model.window_layout import LatentShape
from h3_engine.offload.policy import OFFLOAD_SLOTS
from h3_engine.settings import Precision

GB = 2**30
VIDEO_ENCODER_BYTES = 8 * GB
AUDIO_VAE_BYTES = 3 * GB
STEP_CACHE_TOKEN_BYTES = 43_008  # two copies of the hidden states, at up to 4 bytes per value
_TEXT_TOKEN_BYTES = 500_000  # rotating the down-projection's input makes four float32 copies of it
_OVERHEAD_BYTES = 2 * GB  # kernel workspaces and allocator fragmentation
# A chunked block holds three copies of the hidden states and the QKV projection, in 16 bits; the heads need no more.
_CHUNKED_TOKEN_BYTES = 90_000
# By component: the bytes outside its blocks at a 16-bit or quantized precision, and the parameters of one block.
_WEIGHT_SIZES = {
    "transformer": (2.2e9, 386e6),
    "text_encoder": (2.8e9, 488e6),
    "vae": (0.4e9, 68e6),
    "audio_vae": (0.61e9, 0),
}


def get_min_weight_bytes(component: str, precision: Precision) -> int:
    """Return the size of the component's weights on the GPU when all of its blocks are offloaded."""
    outer_bytes, block_parameters = _WEIGHT_SIZES[component]
    factor = 2 if precision == Precision.FP32 else 1
    return int(factor * (outer_bytes + OFFLOAD_SLOTS * block_parameters * (1 if precision.is_quantized else 2)))


def get_text_encoder_bytes(num_tokens: int, precision: Precision, backend: KernelBackend) -> int:
    return _OVERHEAD_BYTES + max(_TEXT_TOKEN_BYTES, 2 * _get_bytes_per_token(precision, backend)) * num_tokens


def get_denoising_bytes(seq_len: int, precision: Precision, backend: KernelBackend) -> int:
    routing_bytes = seq_len * seq_len // 12  # 12 bytes per pair of query block and key block, in 56 heads
    return _OVERHEAD_BYTES + _get_bytes_per_token(precision, backend) * seq_len + routing_bytes


def get_chunked_denoising_bytes(seq_len: int, precision: Precision, backend: KernelBackend) -> int:
    """Return `get_denoising_bytes` for `run_chunked_block`."""
    chunk_bytes = _get_bytes_per_token(precision, backend) * min(seq_len, CHUNK_TOKENS)
    group_bytes = (get_denoising_bytes(seq_len, precision, backend) - _OVERHEAD_BYTES) // NUM_HEAD_GROUPS
    token_bytes = _CHUNKED_TOKEN_BYTES * (2 if precision == Precision.FP32 else 1)
    return _OVERHEAD_BYTES + token_bytes * seq_len + max(chunk_bytes, group_bytes // 2)  # half of it is the linears'


def get_decoder_bytes(num_pixels: int, precision: Precision, backend: KernelBackend) -> int:
    chunk_bytes = 100 * num_pixels * OVERLAP_FRAMES  # a chunk's tiles, their blend and its conversions
    return _OVERHEAD_BYTES + chunk_bytes + (8 if _computes_in_float32(precision, backend) else 4) * GB


def get_decoding_bytes(component: str, latent_shape: LatentShape, precision: Precision, backend: KernelBackend) -> int:
    """Return the bytes for decoding a clip with the video VAE or with an add-on."""
    if component != "vae":
        return get_addon_bytes(component, latent_shape, precision, backend)
    return get_decoder_bytes(math.prod(latent_shape[1:]) * PIXELS_PER_LATENT**2, precision, backend)


def get_addon_bytes(name: str, latent_shape: LatentShape, precision: Precision, backend: KernelBackend) -> int:
    """`latent_shape` is that of the add-on's input or, for the upscaler, of its output."""
    factor = 2 if precision == Precision.FP32 else 1
    if name == "upscaler":
        return _OVERHEAD_BYTES + factor * 8_000 * math.prod(latent_shape)
    chunk_bytes = 200 * CHUNK_FRAMES * math.prod(latent_shape[1:]) * PIXELS_PER_LATENT**2
    if name == "tiny_decoder":
        return _OVERHEAD_BYTES + factor * chunk_bytes
    slabs = window_layout.split_into_slabs(latent_shape, is_shifted=True)
    slab_tokens = max(window_layout.count_tokens(window_layout.get_slab_shape(latent_shape, slab)) for slab in slabs)
    has_fused_kernels = precision.is_quantized and not _computes_in_float32(precision, backend)
    block_bytes = (50_000 if has_fused_kernels else 200_000) * slab_tokens
    return _OVERHEAD_BYTES + 20_000 * window_layout.count_tokens(latent_shape) + max(block_bytes, chunk_bytes)


def get_stream_bytes(seq_len: int, num_pixels: int, precision: Precision, backend: KernelBackend) -> int:
    """Return the peak of a stream's stages, without its KV cache."""
    denoising_bytes = get_denoising_bytes(seq_len, precision, backend)
    return max(denoising_bytes, get_decoder_bytes(num_pixels, precision, backend), AUDIO_VAE_BYTES)


def _get_bytes_per_token(precision: Precision, backend: KernelBackend) -> int:
    if _computes_in_float32(precision, backend):
        return 520_000
    # The int8 kernels write each intermediate once; the other precisions keep float32 copies when uncompiled.
    return 150_000 if precision == Precision.INT8 else 360_000


def _computes_in_float32(precision: Precision, backend: KernelBackend) -> bool:
    # Without the Triton kernels, quantized matmuls are scaled in float32.
    return precision == Precision.FP32 or (precision.is_quantized and backend.is_gpu_fallback)
