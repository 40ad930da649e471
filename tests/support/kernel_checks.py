"""Compares each Triton kernel with its PyTorch reference: on a GPU, or as a script in Triton's interpreter."""

import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from h3_engine.kernels.backend import REFERENCE_BACKEND
from h3_engine.kernels.configs import GPU_ARCHS
from h3_engine.kernels.operands import LoraColumns, LoraGains, LoraOperand, Norm, QKNorm, Residual
from h3_engine.kernels.reference import attention, kv_cache, linear, regroup, window_attention
from h3_engine.kernels.reference.attention import make_attention_metadata
from h3_engine.kernels.reference.kv_cache import CacheSlot, allocate_cache, make_cache_address
from h3_engine.kernels.reference.sdpa import compute_sdpa, split_heads
from h3_engine.kernels.triton import attention as triton_attention
from h3_engine.kernels.triton import cached_attention as triton_cached_attention
from h3_engine.kernels.triton import linear as triton_linear
from h3_engine.kernels.triton import regroup as triton_regroup
from h3_engine.kernels.triton import window_attention as triton_window_attention
from h3_engine.kernels.triton.weight_only import weight_only_gemm
from h3_engine.model.window_layout import count_tokens, make_window_layout
from tests.support.measures import compute_relative_error

SUCCESS_MESSAGE = "all kernels match"


def make_randn(device, seed):
    generator = torch.Generator(device).manual_seed(seed)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32  # the interpreter has no bfloat16
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


def check_quantize_rows(device):
    randn = make_randn(device, 0)
    for num_rows, in_features, norm_kind in (
        (1, 256, None),
        (19, 768, "modulated"),
        (9, 5376, "gain"),
        (3, 14336, None),
        (2, 1024, "gain"),
    ):
        x = randn(num_rows, in_features) * 1e4
        modulation_index = torch.arange(num_rows, dtype=torch.int32, device=device) % 3
        norm = {
            "gain": Norm(1e-5, randn(1, in_features)),
            "modulated": Norm(1e-5, randn(3, in_features), randn(3, in_features), modulation_index),
        }.get(norm_kind)
        values, scale = triton_linear.quantize_rows(x, norm)
        expected_values, expected_scale = linear.quantize_rows(x, norm)
        assert (values.int() - expected_values).abs().max() <= 1
        assert compute_relative_error(scale, expected_scale) < 0.005
    values, scale = triton_linear.quantize_rows(randn(2, 256) * 0)
    assert not values.any()
    assert scale.isfinite().all()


def check_gemm(device, config):
    randn = make_randn(device, 1)
    for num_rows, num_halves, has_bias, residual_kind, lora_splits, lora_rank in (
        (1, 1, False, "ungated", 0, 0),
        (150, 1, False, "modulated", 3, 100),
        (129, 2, True, None, 1, 128),
        (70, 1, False, None, 1, 20),
        (2177, 2, False, None, 1, 0),
        (77, 1, True, "gated", 0, 0),
    ):
        in_features, out_features = 256, 768 if lora_splits == 3 else 256
        weight, weight_scale = linear.quantize_rows(randn(out_features, in_features) / 16)
        hidden = randn(num_rows, out_features)
        modulation_index = torch.arange(num_rows, dtype=torch.int32, device=device) % 3
        gates = {
            "ungated": (),
            "gated": (randn(1, out_features),),
            "modulated": (randn(3, out_features), modulation_index),
        }
        is_active = (torch.arange(128, device=device) < lora_rank)[:, None]
        rank = torch.tensor([lora_rank], dtype=torch.int32, device=device)
        lora_a = (30 * randn(128, 32 + lora_splits * in_features) * is_active).clamp(-127, 127).to(torch.int8)
        columns = LoraColumns(16, 48, lora_splits)
        lora_b = torch.cat([randn(128, 48 + out_features) / 5000, randn(128, 16)], dim=1)
        lora_gains = LoraGains(48 + out_features + 2, modulation_index % 2)
        arguments = (
            *linear.quantize_rows(randn(num_rows, in_features)),
            weight.unflatten(0, (num_halves, -1)),
            weight_scale,
            randn(out_features) if has_bias else None,
            Residual(hidden, *gates[residual_kind]) if residual_kind else None,
            LoraOperand(lora_a, lora_b, rank, columns, lora_gains) if lora_splits else None,
        )
        actual = triton_linear.int8_gemm(*arguments, hidden.dtype, config)
        expected = linear.int8_gemm(*arguments, torch.float32)
        assert compute_relative_error(actual, expected) < (0.006 if device == "cuda" else 1e-5)


def check_weight_only_gemm(device):
    randn = make_randn(device, 8)
    weight, weight_scale = linear.quantize_rows(randn(128, 192))
    for num_rows in (1, 131):
        x, operands = randn(num_rows, 192), (weight.unflatten(0, (2, -1)), weight_scale)
        expected = linear.weight_only_gemm(x.float(), *operands)
        assert compute_relative_error(weight_only_gemm(x, *operands), expected) < (0.003 if device == "cuda" else 1e-5)


def check_lora_down(device, config):
    randn = make_randn(device, 6)
    x = linear.quantize_rows(randn(300, 256))[0]
    for lora_rank, padded_rank in ((20, 64), (130, 192)):
        lora_a = linear.quantize_rows(randn(padded_rank, 512))[0]
        rank = torch.tensor([lora_rank], dtype=torch.int32, device=device)
        expected = torch.cat([x.float() @ split.float().T for split in lora_a.chunk(2, dim=1)], dim=1)
        lora = LoraOperand(lora_a, randn(padded_rank, 16), rank, LoraColumns(0, 0, 2))
        assert compute_relative_error(triton_linear.project_lora_down(x, lora, config), expected) < 0.004


def measure_row_error(actual, expected):
    """Return the RMS of the rows' relative errors or, on a GPU, their 80th percentile.

    There, block scores are bfloat16, so a pool with nearly tied scores may select another block than the reference.
    """
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.quantile(0.8) if actual.is_cuda else errors.square().mean().sqrt()


def compute_kernel_order(qkv, qk_norm, cos, sin, metadata, config):
    """Return the kernels' order (heads, tokens) of the tokens before the padding, after checking that it is one."""
    (num_tokens, num_dense, _), num_blocks = metadata.tolist(), len(qkv) // 128 + 2
    order, _ = triton_regroup.compute_token_order(qkv, qk_norm, cos, sin, metadata, num_blocks, config.feature_stages)
    order, tokens = order.view(-1, num_blocks * 128)[:, :num_tokens].long(), torch.arange(num_tokens, device=qkv.device)
    order[:, :num_dense] = tokens[:num_dense]
    assert (order.sort().values == tokens).all()
    return order


def run_attention_variants(qkv, metadata, config):
    """Return the outputs of the kernel, of its reference in the same token order, and of float32 SDPA.

    The last two cover only the tokens before the padding.
    """
    randn, (num_tokens, num_dense, top_k) = make_randn(qkv.device.type, 2), metadata.tolist()
    qk_norm, angles = QKNorm(*(1 + randn(2, 128) / 10), 1e-5), 3 * randn(len(qkv), 48)
    inputs = (qkv, qk_norm, angles.cos(), angles.sin())
    heads = [x[:num_tokens].float() for x in split_heads(*inputs)]
    reference = [
        attention.attend_in_order(*(x[:, head] for x in heads), order, num_dense, top_k)
        for head, order in enumerate(compute_kernel_order(*inputs, metadata, config))
    ]
    unquantized = compute_sdpa(*(x[None] for x in heads))
    return triton_attention.attend(*inputs, metadata, config), torch.cat(reference, dim=1), unquantized


def check_regrouping(device, config, seq_len=1100, has_outliers=False):
    """The kernels' pools are as compact as the reference's, on keys that vary in six dimensions."""
    randn, num_dense = make_randn(device, 7), 70
    qkv = randn(seq_len, 6) @ randn(6, 384) + randn(seq_len, 384) / 4
    gains = 1 + randn(2, 128) / 10
    if has_outliers:  # as in H3's last block
        gains[:, 82], gains[:, 19], gains[:, 48] = 37, 31, 13
    inputs = (qkv, QKNorm(*gains, 1e-5), 1 + 0 * randn(seq_len, 48), 0 * randn(seq_len, 48))
    q, k, _ = (x[:, 0].float() for x in split_heads(*inputs))
    metadata = make_attention_metadata(seq_len, num_dense, 0.2, qkv.device)

    def measure_pool_variance(order):
        return k[order][128 : seq_len // 64 * 64].view(-1, 64, 128).var(1).mean()

    expected = measure_pool_variance(regroup.compute_token_order(q, k, num_dense))
    assert measure_pool_variance(compute_kernel_order(*inputs, metadata, config)[0]) < 1.1 * expected < 0.8 * k.var()


def check_attention(device, config):
    randn = make_randn(device, 3)
    for seq_len, num_tokens, num_dense, num_heads in (
        (2, 2, 2, 1),
        (300, 300, 300, 2),
        (256, 256, 0, 1),
        (1500, 1290, 130, 1),
    ):
        qkv, qk_size = randn(seq_len, 3 * num_heads * 128), 2 * num_heads * 128
        qkv[:, :qk_size] += randn(seq_len // 100 + 1, qk_size).repeat_interleave(100, 0)[:seq_len] / 2
        qkv[num_tokens:] = float("nan")
        metadata = make_attention_metadata(num_tokens, num_dense, 0.2, qkv.device)
        actual, reference, unquantized = run_attention_variants(qkv, metadata, config)
        # The two round to 8 bits independently. A wrong block or summary gives ten times this error.
        assert measure_row_error(actual[:num_tokens], reference) < 0.04
        assert not actual[num_tokens:].any()
        if num_dense:
            assert compute_relative_error(actual[:num_dense], unquantized[:num_dense]) < 0.025
        if num_tokens - num_dense > 1000:
            assert compute_relative_error(actual[:num_tokens], unquantized) > 0.1


def check_attention_scale_limits(device, config):
    """All-zero queries and keys, and value tiles of very different magnitudes."""
    qkv = make_randn(device, 4)(260, 384)
    qkv[:, :256] = 0
    qkv[:128, 256:] *= 1e5
    qkv[128:256, 256:] = 0
    actual, _, unquantized = run_attention_variants(qkv, make_attention_metadata(260, 260, 1, qkv.device), config)
    assert compute_relative_error(actual, unquantized) < 0.025


def check_cached_attention(device, config):
    """A prompt, an attention sink and chunks that reuse two slots, each with its own offsets, scale and length."""
    randn, num_heads, device = make_randn(device, 5), 2, torch.device(device)
    qk_norm = QKNorm(*(1 + randn(2, 128) / 10), 1e-5)
    slots = [CacheSlot(num_tokens, 3 * index, index) for index, num_tokens in enumerate((1, 300, 128, 257))]
    int8_cache, fp32_cache = (allocate_cache(12, 4, num_heads, 128, d, device) for d in (torch.int8, torch.float32))
    reused_slot = slots[2]._replace(num_tokens=70)
    for index, visible in enumerate([slots[:1], slots[:2], slots[:3], slots, [*slots[:2], slots[3], reused_slot]]):
        num_tokens = visible[-1].num_tokens
        qkv = randn(num_tokens, 3 * num_heads * 128) + randn(1, 3 * num_heads * 128) / 2
        angles = 0.3 * randn(num_tokens, 48)
        qkv[:, 2 * num_heads * 128 :] *= 1 + index * randn(1, num_heads * 128).abs()
        cos, sin = angles.cos(), angles.sin()
        cache = (*make_cache_address(visible, torch.int8, device), *int8_cache)
        actual = triton_cached_attention.attend_cached(qkv, qk_norm, cos, sin, cache, config)
        with torch.no_grad():
            cache = (*make_cache_address(visible, torch.float32, device), *fp32_cache)
            expected = kv_cache.attend_cached(*split_heads(qkv.float(), qk_norm, cos, sin), *cache)
        assert compute_relative_error(actual, expected) < 0.025
        # The offsets of the values dominate the output, and would hide a slot that has the wrong weight.
        mean = expected.mean(0) * (num_tokens > 1)
        assert compute_relative_error(actual - mean, expected - mean) < 0.06


def check_window_attention(device):
    """Windows of several tiles, partial windows, and scores at the bound that replaces the running maximum."""
    randn, dtype = make_randn(device, 6), torch.bfloat16 if device == "cuda" else torch.float16
    for shape, is_shifted in (((7, 2, 14), False), ((7, 1, 10), True)):
        qkv = (3 * randn(count_tokens(shape), 3, 2, 64)).to(dtype)
        qkv[:, 1, 0] = qkv[:, 0, 0]
        cos, sin, *tables = make_window_layout(shape, is_shifted, 64, qkv.device)
        arguments = cos, sin, 1e-5, window_attention.Segments(*tables[:2]), window_attention.Segments(*tables[2:])
        actual = triton_window_attention.attend_windows(qkv, *arguments).float()
        expected = window_attention.attend_windows(qkv.float(), *arguments)
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < (0.03 if device == "cuda" else 0.003)


def check_tile_attention(device):
    """The full decoder's float16 tiles, which end within a tile of queries and of keys."""
    randn = make_randn(device, 7)
    qkv, angles = (3 * randn(2, 133, 3, 2, 64)).half(), 3 * randn(133, 24)
    qkv[:, :, 1, 0] = qkv[:, :, 0, 0]
    actual = triton_window_attention.attend_tiles(qkv, angles.cos(), angles.sin(), 1e-5).float()
    expected = REFERENCE_BACKEND.attend_tiles(qkv.float(), angles.cos(), angles.sin(), 1e-5)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.003


def patch_interpreter_masks():
    """The interpreter gives a comparison its operands' dtype, and from Triton 3.9 rejects the resulting masks."""
    create_splat = InterpreterBuilder.create_splat

    def create_boolean_splat(builder, shape, value):
        return create_splat(builder, shape, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)

    InterpreterBuilder.create_splat = create_boolean_splat


def remove_interpreter_overhead():
    """Skip two steps that take 40% of the interpreter's time and do not affect its results."""
    # Outside debug mode, it computes an overflow check for each integer operation and then discards it.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches `triton.language` at each call of a JIT function. This process can keep the first call's patches.
    patch_language_once = cache(interpreter._patch_lang)

    def patch_language(function):
        patch_language_once(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_language


if __name__ == "__main__":
    patch_interpreter_masks()
    remove_interpreter_overhead()
    hopper_config = GPU_ARCHS[90].default_config
    check_quantize_rows("cpu")
    for gemm_config in (hopper_config.gemm, GPU_ARCHS[86].default_config.gemm):
        check_gemm("cpu", gemm_config)
        check_lora_down("cpu", gemm_config)
    check_attention("cpu", hopper_config.attention)
    check_regrouping("cpu", hopper_config.attention)
    check_attention_scale_limits("cpu", GPU_ARCHS[86].default_config.attention)
    check_cached_attention("cpu", GPU_ARCHS[86].default_config.attention)
    check_window_attention("cpu")
    check_tile_attention("cpu")
    check_weight_only_gemm("cpu")
    sys.stdout.write(SUCCESS_MESSAGE)
