"""The Triton kernels against their PyTorch reference on a GPU."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.mma_sync import MMA_SYNC_CAPABILITIES, force_mma_sync
from h3_engine.compilation.example_inputs import copy_with_random_weights
from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend, select_backend
from h3_engine.kernels.configs import GPU_ARCHS, get_gpu_arch
from h3_engine.kernels.reference.attention import make_attention_metadata
from h3_engine.model.registry import copy_with_backend
from h3_engine.pipeline.memory_budget import get_denoising_bytes
from h3_engine.settings import Precision
from tests.support import kernel_checks
from tests.support.measures import compute_relative_error

CUDA = torch.device("cuda")


@pytest.fixture(params=["native", *MMA_SYNC_CAPABILITIES])
def arch(request):
    """This GPU's variant and, on Hopper, those of the architectures that multiply with `mma.sync`."""
    if request.param == "native":
        yield get_gpu_arch(CUDA)
        return
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper runs the variants of other architectures")
    with force_mma_sync():
        yield GPU_ARCHS[request.param]


def make_block(stack, backend):
    return copy_with_backend(copy_with_random_weights(stack.blocks[0], CUDA), backend)


def test_quantize_rows_matches_reference():
    kernel_checks.check_quantize_rows("cuda")


def test_gemm_matches_reference(arch):
    for config in arch.gemm_configs:
        kernel_checks.check_gemm("cuda", config)


def test_lora_down_matches_reference(arch):
    kernel_checks.check_lora_down("cuda", arch.default_config.gemm)


def test_attention_matches_reference(arch):
    for config in arch.attention_configs:
        kernel_checks.check_attention("cuda", config)


def test_cached_attention_matches_reference(arch):
    for config in arch.attention_configs:
        kernel_checks.check_cached_attention("cuda", config)


@pytest.mark.parametrize(("seq_len", "has_outliers"), [(1100, False), (37_726, False), (37_726, True)])
def test_regrouping_matches_reference_quality(arch, seq_len, has_outliers):
    kernel_checks.check_regrouping("cuda", arch.default_config.attention, seq_len, has_outliers)


def test_window_attention_matches_reference(arch):
    kernel_checks.check_window_attention("cuda")


def test_tile_attention_matches_reference(arch):
    kernel_checks.check_tile_attention("cuda")


def test_attention_at_scale_limits(arch):
    kernel_checks.check_attention_scale_limits("cuda", arch.default_config.attention)


@pytest.mark.parametrize("seq_len", [32_767, 32_769, 70_001, 140_000])
def test_block_selection_among_hundreds_of_blocks(arch, seq_len):
    qkv = kernel_checks.make_randn("cuda", 5)(seq_len, 384)
    qkv[:, :256] += torch.randn(seq_len // 100 + 1, 256, device=CUDA).repeat_interleave(100, 0)[:seq_len] / 2
    metadata = make_attention_metadata(seq_len, 700, 0.2, CUDA)
    actual, reference, _ = kernel_checks.run_attention_variants(qkv, metadata, arch.default_config.attention)
    assert compute_relative_error(actual, reference) < 0.07  # nearly tied scores select other blocks


@pytest.mark.parametrize(("stack_index", "length"), [(0, 1500), (1, 3), (2, 300)])
def test_released_size_block_matches_reference(released_size_stacks, stack_index, length):
    stack = released_size_stacks[stack_index]
    block, inputs = make_block(stack, REFERENCE_BACKEND), stack.inputs(length, 2, CUDA)
    expected, actual = block(*inputs), copy_with_backend(block, select_backend(CUDA))(*inputs)
    assert compute_relative_error(actual - inputs[0], expected - inputs[0]) < stack.tolerance


def test_offsets_beyond_int32(released_size_stacks):
    """Attention over many copies of a sequence equals attention over one copy."""
    stack = released_size_stacks[0]
    block = make_block(stack, select_backend(CUDA))
    hidden, modulation, modulation_index, cos, sin, *lora, _, _ = stack.inputs(1024, 2, CUDA)

    def run_on_copies(num_copies):
        tokens, *per_token = (torch.cat([x] * num_copies) for x in (hidden, modulation_index, cos, sin))
        metadata = make_attention_metadata(len(tokens), len(tokens), 1, CUDA)
        return block(tokens, modulation, *per_token, *lora, attention_metadata=metadata)[-1024:] - hidden

    assert compute_relative_error(run_on_copies(1), run_on_copies(160)) < stack.tolerance


def test_fallback_backend_fits_memory_budget(released_size_stacks):
    stack, seq_len, backend = released_size_stacks[0], 19_302, KernelBackend(is_gpu_fallback=True)
    block, inputs = make_block(stack, backend), stack.inputs(seq_len, 2, CUDA)
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    assert block(*inputs).isfinite().all()
    assert torch.cuda.max_memory_allocated() - baseline_bytes < get_denoising_bytes(seq_len, Precision.INT8, backend)
