"""Device functions that the linear and attention kernels share.

Import these by name, not through the module: AOTInductor copies a kernel's source and the globals that it names, but
not its imports.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from h3_engine.kernels.triton.wgmma_schedule import install_compiler_hook

install_compiler_hook()  # here, because every kernel that it applies to imports this module

# Adding 1.5 * 2^23 to a small float leaves its rounded two's complement value in the low bits of the sum. An addition
# has several times the throughput of a conversion instruction.
ROUNDING_BIAS = tl.constexpr(12582912.0)
MIN_AMAX = tl.constexpr(1e-30)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter has no bfloat16 or inline assembly
ROTATION_DTYPE = torch.float32 if INTERPRETED else torch.bfloat16


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    return (x + ROUNDING_BIAS).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def load_hadamard_signs(signs_ptr: tl.tensor) -> tl.tensor:
    return tl.load(signs_ptr + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :])


@triton.jit
def _write_signs_kernel(signs_ptr: tl.tensor) -> None:
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    differing_bits = row ^ column
    is_negative = ((differing_bits & 3) == 0) ^ ((differing_bits & 12) == 0) ^ ((differing_bits & 48) == 0)
    tl.store(signs_ptr + row * 64 + column, tl.where(is_negative, -1.0, 1.0))


def make_tile_source(tensor: torch.Tensor, tile_shape: list[int], use_tma: bool) -> TensorDescriptor | torch.Tensor:
    """Return the kernel argument that tiles of the contiguous `tensor` are loaded from: a descriptor or a pointer.

    Without TMA, Triton would emulate a descriptor one byte at a time.
    """
    return TensorDescriptor.from_tensor(tensor, tile_shape) if use_tma else tensor


def make_hadamard_signs(device: torch.device) -> torch.Tensor:
    """Return `make_hadamard(64)` without its factor of 1/8, in `ROTATION_DTYPE`.

    One launch recomputes it at each use, so that a compiled package holds no constant.
    """
    signs = torch.empty(64, 64, dtype=ROTATION_DTYPE, device=device)
    _write_signs_kernel[(1,)](signs)
    return signs
