"""Launch configurations of the Triton kernels for each GPU architecture."""

import importlib.util
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class GemmConfig:
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    use_tma: bool = True  # load tiles through tensor descriptors, which need Hopper or later


@dataclass(frozen=True)
class AttentionConfig:
    num_stages: int
    max_registers: int  # per thread; at 168, three programs of four warps fit on one SM
    feature_stages: int  # pipeline stages of the kernel that computes the keys' features for regrouping
    # Rows of a K or V tile per matmul. With `mma.sync` it must be 64: at 128 Triton divides the keys among the warps,
    # not the queries, and the softmax then crosses warps and spills registers.
    tile_rows: int = 128
    use_tma: bool = True


@dataclass(frozen=True)
class KernelConfig:
    gemm: GemmConfig
    attention: AttentionConfig


@dataclass(frozen=True)
class GpuArch:
    """The candidate configurations of one architecture. `compilation.autotune` times them and keeps the fastest."""

    shared_memory_bytes: int  # the limit for one thread block
    gemm_configs: tuple[GemmConfig, ...]
    attention_configs: tuple[AttentionConfig, ...]

    @property
    def default_config(self) -> KernelConfig:
        return KernelConfig(self.gemm_configs[0], self.attention_configs[0])


def _disable_tma(arch: GpuArch, shared_memory_bytes: int) -> GpuArch:
    gemm_configs = tuple(replace(config, use_tma=False) for config in arch.gemm_configs)
    attention_configs = tuple(replace(config, use_tma=False) for config in arch.attention_configs)
    return GpuArch(shared_memory_bytes, gemm_configs, attention_configs)


_HOPPER = GpuArch(
    232_448,
    (GemmConfig(128, 256, 128, 8, 4), GemmConfig(256, 128, 128, 8, 4), GemmConfig(128, 128, 128, 4, 3)),
    (AttentionConfig(2, 168, 3), AttentionConfig(3, 255, 3)),
)
# These multiply with `mma.sync`. The candidates fit one or two programs in an SM's 100 KB of shared memory.
_RTX_BLACKWELL = GpuArch(
    101_376,
    (GemmConfig(128, 128, 128, 4, 3), GemmConfig(128, 128, 128, 4, 2), GemmConfig(128, 256, 128, 8, 3)),
    (AttentionConfig(2, 255, 2, tile_rows=64), AttentionConfig(3, 255, 2, tile_rows=64)),
)
GPU_ARCHS = {  # by compute capability
    80: _disable_tma(_RTX_BLACKWELL, 166_912),  # A100
    86: _disable_tma(_RTX_BLACKWELL, 101_376),  # RTX 30, A10, A40
    89: _disable_tma(_RTX_BLACKWELL, 101_376),  # RTX 40, L4, L40
    90: _HOPPER,  # H100, H200
    100: replace(_HOPPER, attention_configs=(AttentionConfig(2, 255, 3), AttentionConfig(3, 255, 3))),  # B200
    120: _RTX_BLACKWELL,  # RTX 50, RTX PRO 6000
}


def get_gpu_arch(device: str | torch.device) -> GpuArch | None:
    """Return the architecture of `device`, or None if the Triton kernels cannot run on it."""
    if torch.device(device).type != "cuda" or importlib.util.find_spec("triton") is None:  # no Triton on Windows
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return GPU_ARCHS.get(10 * major + minor)
