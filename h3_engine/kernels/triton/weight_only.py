"""A matmul of floating-point activations by an int8 weight, which is converted in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

FEATURE_BLOCK_SIZE = 64  # both of the weight's dimensions must be multiples of it
_ROW_BLOCK_SIZE = 128


@triton.jit
def _weight_only_gemm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: int,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    column, feature = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE), tl.arange(0, BLOCK_SIZE)
    x_ptrs = x_ptr + tl.minimum(row, num_rows - 1)[:, None] * IN_FEATURES + feature[None, :]
    weight_ptrs = weight_ptr + column[:, None] * IN_FEATURES + feature[None, :]
    # The product is transposed, since only the left operand of wgmma can be in registers.
    accumulator = tl.zeros((BLOCK_SIZE, BLOCK_M), tl.float32)
    for start in range(0, IN_FEATURES, BLOCK_SIZE):
        weight = tl.load(weight_ptrs + start).to(x_ptr.dtype.element_ty)
        accumulator = tl.dot(weight, tl.load(x_ptrs + start).T, accumulator)
    out = (accumulator * tl.load(scale_ptr + column)[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row[None, :] * OUT_FEATURES + column[:, None], out, mask=row[None, :] < num_rows)


def weight_only_gemm(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """See `reference.linear.weight_only_gemm`."""
    (num_rows, in_features), out_features = x.shape, weight_scale.shape[0]
    out = torch.empty(num_rows, out_features, dtype=x.dtype, device=x.device)
    _weight_only_gemm_kernel[((num_rows + _ROW_BLOCK_SIZE - 1) // _ROW_BLOCK_SIZE, out_features // FEATURE_BLOCK_SIZE)](
        x.contiguous(),
        weight,
        weight_scale,
        out,
        num_rows,
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        BLOCK_M=_ROW_BLOCK_SIZE,
        BLOCK_SIZE=FEATURE_BLOCK_SIZE,
        num_warps=4,
        num_stages=4,
    )
    return out
