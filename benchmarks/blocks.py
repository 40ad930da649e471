"""One transformer block against the baseline and comfy-kitchen's, its kernel profile, and the GPU's peak rates."""

import copy
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import h3_aoti
import h3_core
from benchmarks import baseline
from benchmarks.mma_sync import MMA_SYNC_CAPABILITIES, force_mma_sync
from h3_engine.compilation.autotune import copy_with_config, find_fastest_config
from h3_engine.compilation.example_inputs import copy_with_random_weights
from h3_engine.kernels.configs import GPU_ARCHS
from h3_engine.kernels.reference.attention import make_attention_metadata
from h3_engine.model.block import DIFFUSERS_LINEARS, Block
from h3_engine.sampling.params import DEFAULT_KEEP_RATIO
from h3_engine.settings import Precision
from h3_engine.utils.timers import benchmark_interleaved


class BlockCase(NamedTuple):
    name: str
    seq_len: int
    num_dense_tokens: int
    is_profiled: bool = False


CASES = (
    BlockCase("t2va", 19_302, 432),  # 960x544 for 5 s
    BlockCase("t2va", 37_726, 430, is_profiled=True),  # 1344x768 for 5 s
    BlockCase("t2va", 104_000, 1184),  # 1344x768 for 345 frames
    BlockCase("t2va, an untuned length", 54_611, 851),
    BlockCase("fl2va, two keyframes", 41_790, 4494),
    BlockCase("ref2va, an image and a video", 46_350, 4504),
)
MINIATURE_CASES = (BlockCase("t2va", 1201, 190, is_profiled=True),)
LORA_RANK = 128


def measure_blocks(model: h3_core.Model, min_seconds: float, is_quick: bool) -> Iterator[dict[str, Any]]:
    """Yield each case's milliseconds by implementation. `is_quick` times only our uncompiled block, at one length."""
    device, is_miniature = model.engine.device, model.checkpoint.kind == "miniature"
    block: Any = copy_with_random_weights(model.stacks[0].blocks[0], device)
    stack = replace(model.stacks[0], blocks=[block])
    lora = block.pack_lora(_sample_lora_pairs(block), device)
    reference = bf16_block = None
    if not is_quick:
        h3_aoti.patch_blocks([stack], model.package_dir)
        reference = baseline.create_compiled_transformer(model, num_layers=1)
        bf16_block = _create_bf16_block(model) if device.type == "cuda" and not is_miniature else None

    for case in MINIATURE_CASES if is_miniature else CASES:
        if is_quick and not case.is_profiled:
            continue
        inputs = stack.inputs(case.seq_len, 0, device)
        common, no_lora = inputs[:5], inputs[5:8]
        hidden, _, _, cos, sin = common
        dense = make_attention_metadata(case.seq_len, case.seq_len, 1, device)
        sparse = make_attention_metadata(case.seq_len, case.num_dense_tokens, DEFAULT_KEEP_RATIO, device)
        calls: dict[str, Callable[[], Any]] = {}
        if reference is not None:
            calls["baseline"] = baseline.make_block_call(reference, hidden, cos, sin)
        calls["dense"] = partial(block, *common, *no_lora, (), dense)
        calls["sparse"] = partial(block, *common, *no_lora, (), sparse)
        if case.is_profiled:
            calls["sparse_lora"] = partial(block, *common, *lora, (), sparse)
            if bf16_block is not None:
                calls["bf16"] = partial(bf16_block, *common, *no_lora, (), dense)
        if bf16_block is not None and importlib.util.find_spec("comfy_kitchen"):
            calls |= make_comfy_calls(bf16_block, common, case)
        seconds = benchmark_interleaved(calls, device, min_seconds=min_seconds)
        result: dict[str, Any] = {"case": case.name, "rows": case.seq_len, "protected": case.num_dense_tokens}
        result["ms"] = {name: round(1000 * value, 2) for name, value in seconds.items()}
        if case.is_profiled and device.type == "cuda":
            result["kernels"] = {name: profile_kernels(call) for name, call in calls.items()}
            if "comfy" in calls and torch.cuda.get_device_capability(device) == (9, 0):
                result["mma_sync_ms"] = measure_mma_sync(
                    block, (*common, *no_lora, (), sparse), calls["comfy"], min_seconds
                )
        yield result
    if reference is not None:
        baseline.require_compiled(reference)
        baseline.require_compiled([stack])


def _create_bf16_block(model: h3_core.Model) -> nn.Module:
    """Create our block in bf16, compiled. Its one-stack package is built on first use and cached."""
    device, stack = model.engine.device, model.stacks[0]
    template = Block(model.checkpoint.configs["transformer"], Precision.BF16, model.engine.backend)
    block = copy_with_random_weights(template, device)
    stacks = [replace(stack, blocks=[block], signature=f"bf16 {stack.signature}", check_lengths=(3001,))]
    directory = baseline.get_cache_directory(model, "fused-bf16")
    list(h3_aoti.build(stacks, directory, device, reuse=True))
    h3_aoti.patch_blocks(stacks, directory / "package")
    return block


def _sample_lora_pairs(block: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    pairs = {}
    for fused_name, names in DIFFUSERS_LINEARS.items():
        linear = getattr(block, fused_name)
        for name in names:
            a, b = torch.randn(LORA_RANK, linear.in_features), torch.randn(linear.out_features // len(names), LORA_RANK)
            pairs[name] = (0.01 * a, 0.01 * b)
    return pairs


def make_comfy_calls(bf16_block: nn.Module, inputs: Sequence[Tensor], case: BlockCase) -> dict[str, Callable[[], Any]]:
    """Return comfy-kitchen's sparse block with each of its GEMMs and, for a profiled case, its dense block too."""
    from benchmarks.comfy_block import make_block_call, run_dense_attention, run_sparse_attention

    hidden, modulation, _, cos, sin = inputs
    weights = {name.removesuffix(".weight"): tensor for name, tensor in bf16_block.state_dict().items()}
    attentions: dict[str, Callable[..., Tensor]] = {
        "comfy": partial(run_sparse_attention, num_dense_tokens=case.num_dense_tokens, keep_ratio=DEFAULT_KEEP_RATIO)
    }
    if case.is_profiled:
        attentions["dense_comfy"] = run_dense_attention
    return {
        name + suffix: make_block_call(weights, hidden, modulation, cos, sin, attention, separate_scales=bool(suffix))
        for name, attention in attentions.items()
        for suffix in ("", "_scale_apart")
    }


def measure_mma_sync(
    block: nn.Module, inputs: Sequence[Any], comfy_call: Callable[[], object], min_seconds: float
) -> dict[str, float]:
    """Return the milliseconds of the uncompiled block with other architectures' best configurations, on Hopper.

    `comfy_call` is comfy-kitchen's block with its default GEMM, which uses `mma.sync` on Hopper, as its attention does.
    """
    block = copy.copy(block)
    vars(block).pop("forward", None)  # a package replaces it
    with force_mma_sync():
        calls: dict[str, Callable[[], object]] = {"comfy": comfy_call}
        for capability in MMA_SYNC_CAPABILITIES:
            config = find_fastest_config(block, inputs, GPU_ARCHS[capability])
            calls[f"sm{capability}"] = partial(copy_with_config(block, config), *inputs)
        seconds = benchmark_interleaved(calls, inputs[0].device, min_seconds=min_seconds)
    return {name: round(1000 * value, 2) for name, value in seconds.items()}


def profile_kernels(call: Callable[[], object], num_calls: int = 5) -> dict[str, float]:
    """Return the milliseconds per call of each CUDA kernel, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(num_calls):
            call()
        torch.cuda.synchronize()
    kernel_ms: dict[str, float] = defaultdict(float)
    for event in profile.key_averages():
        kernel_ms[event.key[:60]] += event.device_time_total / num_calls / 1000
    return {name: round(ms, 3) for name, ms in sorted(kernel_ms.items(), key=lambda item: -item[1]) if ms >= 0.001}


def measure_peak_throughput(device: torch.device, min_seconds: float) -> dict[str, float]:
    """Measure the vendor's GEMMs at the shape of the block's largest one, and a device-to-device copy."""
    x, weight = torch.randn(37_888, 5376, device=device), torch.randn(28_672, 5376, device=device)
    scale, source = torch.ones((), device=device), torch.empty(2**30, dtype=torch.uint8, device=device)
    calls: dict[str, Callable[[], object]] = {
        "bf16_tflops": partial(torch.mm, x.bfloat16(), weight.bfloat16().T),
        "copy_tb_per_s": partial(torch.empty_like(source).copy_, source),
    }
    if torch.cuda.get_device_capability(device) >= (8, 9):
        operands = (x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).T, scale, scale)
        calls["8bit_tops"] = partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16, use_fast_accum=True)
    work = dict.fromkeys(calls, 2 * x.numel() * len(weight)) | {"copy_tb_per_s": 2 * len(source)}
    seconds = benchmark_interleaved(calls, device, min_seconds=min_seconds)
    return {name: round(work[name] / 1e12 / seconds[name], 2) for name in calls}
