"""The fp8 and nvfp4 linear methods: the only module that imports torchao.

Weights are plain tensors, not torchao's tensor subclasses. On a CPU both operands are rounded as on a GPU and then
multiplied in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8.inference import addmm_float8_unwrapped_inference
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

from h3_engine.kernels import aten
from h3_engine.kernels.linear_methods import LinearLayer, ParameterSpecs, UnfusedLinearMethod
from h3_engine.kernels.reference.hadamard import MIN_AMAX

NVFP4_BLOCK_SIZE = 16
_NVFP4_SCALE_TILE_ROWS = 128
_FP4_MAX = 6.0
# cuBLAS is reported to have no row-wise fp8 kernel for wide inputs of up to 256 rows. Padding every input, not only
# short ones, keeps one exported graph valid for all lengths.
_FP8_PADDING_ROWS = 256


def _quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return float8 values and float32 scales (rows, 1)."""
    x = x.float()
    scale = _choose_scale_float8(x, [1, x.shape[1]], hp_value_lb=MIN_AMAX)
    return _quantize_affine_float8(x, scale), scale


class Fp8LinearMethod(UnfusedLinearMethod):
    def get_parameter_specs(self, layer: LinearLayer) -> ParameterSpecs:
        return {
            "weight": ((layer.out_features, layer.in_features), torch.float8_e4m3fn),
            "scale": ((layer.out_features, 1), torch.float32),
        }

    def pack_weight(self, layer: LinearLayer, weight: Tensor) -> dict[str, Tensor]:
        values, scale = _quantize_fp8(weight)
        return {"weight": values, "scale": scale}

    def unpack_weight(self, layer: LinearLayer) -> Tensor:
        return layer.weight.float() * layer.scale

    def matmul(self, layer: LinearLayer, x: Tensor) -> Tensor:
        if not x.is_cuda:
            values, scale = _quantize_fp8(x)
            return ((values.float() * scale) @ self.unpack_weight(layer).T).to(x.dtype)
        values, scale = _quantize_fp8(F.pad(x, (0, 0, 0, _FP8_PADDING_ROWS)))
        # Not `.T`: on a parameter, Dynamo makes it an input of each `torch.cond` branch, and inputs must not alias.
        output = addmm_float8_unwrapped_inference(
            values, scale, layer.weight.t(), layer.scale.t(), x.dtype, use_fast_accum=True
        )
        return output[: x.shape[0]]


def _quantize_nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the packed values, a float8 scale per block, and a float32 scale (1,) for the tensor.

    torchao's `nvfp4_quantize` gives the same result, but creates a tensor constant, which a package cannot hold.
    """
    blocks = x.float().unflatten(1, (-1, NVFP4_BLOCK_SIZE))
    amax, fp8 = blocks.abs().amax(2), torch.finfo(torch.float8_e4m3fn)
    tensor_scale = per_tensor_amax_to_scale(amax.amax().clamp_min(MIN_AMAX)).reshape(1)
    scale = (amax / _FP4_MAX / tensor_scale).clamp(fp8.tiny, fp8.max).to(torch.float8_e4m3fn)
    magnitude = (blocks.abs() * (1 / tensor_scale / scale.float())[..., None]).clamp_max(_FP4_MAX)
    # The codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the fourth bit is the sign.
    codes = torch.minimum(torch.minimum(2 * magnitude, magnitude + 2), magnitude / 2 + 4).round().to(torch.uint8)
    low, high = (codes | blocks.signbit().to(torch.uint8) * 8).flatten(1).unflatten(1, (-1, 2)).unbind(2)
    return (low | high * 16).contiguous(), scale.contiguous(), tensor_scale


def _dequantize_nvfp4(values: Tensor, scale: Tensor, tensor_scale: Tensor) -> Tensor:
    return NVFP4Tensor(values, scale, NVFP4_BLOCK_SIZE, torch.float32, tensor_scale.reshape(())).dequantize()


class Nvfp4LinearMethod(UnfusedLinearMethod):
    def get_parameter_specs(self, layer: LinearLayer) -> ParameterSpecs:
        return {
            "weight": ((layer.out_features, layer.in_features // 2), torch.uint8),
            "scale": ((layer.out_features, layer.in_features // NVFP4_BLOCK_SIZE), torch.float8_e4m3fn),
            "tensor_scale": ((1,), torch.float32),
        }

    def pack_weight(self, layer: LinearLayer, weight: Tensor) -> dict[str, Tensor]:
        if weight.shape[1] % NVFP4_BLOCK_SIZE:
            raise RuntimeError(f"nvfp4 needs in_features divisible by {NVFP4_BLOCK_SIZE}, got {weight.shape[1]}")
        values, scale, tensor_scale = _quantize_nvfp4(weight)
        return {"weight": values, "scale": scale, "tensor_scale": tensor_scale}

    def unpack_weight(self, layer: LinearLayer) -> Tensor:
        return _dequantize_nvfp4(layer.weight, layer.scale, layer.tensor_scale)

    def matmul(self, layer: LinearLayer, x: Tensor) -> Tensor:
        # Scales are stored in tiles of rows. Export would specialize on one tile, and cannot prove that a slice is in
        # bounds, so `x` is padded to at least two tiles, and both that and the cropping select rows by index.
        num_rows, tile_rows = x.shape[0], _NVFP4_SCALE_TILE_ROWS
        num_tiles = (num_rows + 2 * tile_rows - 1) // tile_rows
        x = x.index_select(0, torch.arange(num_tiles * tile_rows, device=x.device) % num_rows)
        # With one scale for the tensor, one row's outlier would push the other rows' block scales into underflow.
        row_scale = x.float().abs().amax(1, keepdim=True).clamp_min(MIN_AMAX)
        values, scale, tensor_scale = _quantize_nvfp4(x / row_scale)
        if x.is_cuda:
            output = aten.fp4_matmul(values, layer.weight, to_blocked(scale), to_blocked(layer.scale), x.dtype)
            row_scale = row_scale * tensor_scale * layer.tensor_scale
        else:
            output = _dequantize_nvfp4(values, scale, tensor_scale) @ self.unpack_weight(layer).T
        return (output * row_scale).to(x.dtype).index_select(0, torch.arange(num_rows, device=x.device))
