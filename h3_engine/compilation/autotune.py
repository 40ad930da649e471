"""Selects the fastest kernel configuration for one block on the current GPU."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from itertools import product, starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from h3_engine.compilation.example_inputs import copy_with_random_weights
from h3_engine.compilation.stack_specs import StackSpec
from h3_engine.kernels.configs import GpuArch, KernelConfig, get_gpu_arch
from h3_engine.kernels.linear_methods import Int8LinearMethod, UnquantizedLinearMethod
from h3_engine.model.block import Block
from h3_engine.model.registry import copy_with_backend
from h3_engine.utils.atomic_files import read_checked_json, write_checked_json
from h3_engine.utils.fingerprints import compute_digest
from h3_engine.utils.timers import benchmark_interleaved

_UNCOMPILED_TUNING_LENGTH = 12_288  # occupies every SM, and its activations fit a small GPU


@torch.no_grad()
def get_tuned_config(stack: Any, device: torch.device, cache_directory: Path) -> KernelConfig | None:
    """Return the fastest configuration for uncompiled blocks, or None if they launch no Triton kernel.

    `stack` has the fields of a `StackSpec`. The first call times the candidates, and saves its choice for this GPU
    model, Triton version and block code.
    """
    if (arch := _get_tunable_arch(stack.blocks[0], device)) is None:
        return None
    key = compute_digest([torch.cuda.get_device_name(device), metadata.version("triton"), stack.signature])
    path = cache_directory / "kernel-configs" / f"{key}.json"
    with suppress(OSError, ValueError):  # a missing or corrupt file is replaced
        saved = read_checked_json(path)
        for config in starmap(KernelConfig, product(arch.gemm_configs, arch.attention_configs)):
            if asdict(config) == saved:
                return config
    block = copy_with_random_weights(stack.blocks[0], device)
    config = find_fastest_config(block, stack.inputs(_UNCOMPILED_TUNING_LENGTH, 0, device), arch)
    with suppress(OSError):  # with a read-only cache, each process tunes once
        write_checked_json(path, asdict(config))
    return config


@torch.no_grad()
def prepare_block(stack: StackSpec, device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    """Return the block to export, with random weights, and its tuned kernel configuration (empty if it has none)."""
    block = copy_with_random_weights(stack.blocks[0], device)
    if (arch := _get_tunable_arch(block, device)) is None:
        return block, {}
    config = find_fastest_config(block, stack.inputs(stack.check_lengths[0], 0, device), arch)
    return copy_with_config(block, config), asdict(config)


def find_fastest_config(block: Any, inputs: Sequence[Tensor], arch: GpuArch) -> KernelConfig:
    """Tune the GEMM configuration, then the attention configuration with that GEMM."""

    def select_fastest(configs: list[KernelConfig]) -> KernelConfig:
        calls = {config: partial(copy_with_config(block, config), *inputs) for config in configs}
        seconds = benchmark_interleaved(calls, inputs[0].device, min_seconds=0.08)
        return min(configs, key=seconds.__getitem__)

    best = arch.default_config
    if type(block.qkv.method) is Int8LinearMethod:  # for any other method, the timings would differ only by noise
        best = select_fastest([replace(best, gemm=gemm) for gemm in arch.gemm_configs])
    if isinstance(block, Block):
        best = select_fastest([replace(best, attention=attention) for attention in arch.attention_configs])
    return best


def _get_tunable_arch(block: Any, device: torch.device) -> GpuArch | None:
    return None if isinstance(block.qkv.method, UnquantizedLinearMethod) else get_gpu_arch(device)


def copy_with_config(block: Any, config: KernelConfig) -> nn.Module:
    return copy_with_backend(block, replace(block.backend, config=config))
