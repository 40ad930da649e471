"""Linear methods: how a linear layer stores its weight, and multiplies by it, at each precision."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from h3_engine.errors import InputError
from h3_engine.kernels.backend import KernelBackend
from h3_engine.kernels.operands import (
    EMPTY_LORA_RANK,
    LoraOperand,
    Norm,
    Residual,
    apply_epilogue,
    apply_norm,
    compute_lora_term,
)
from h3_engine.kernels.reference.hadamard import rotate_channels
from h3_engine.kernels.reference.linear import quantize_rows
from h3_engine.settings import Precision

_MIN_CAPABILITY = {Precision.FP8: (8, 9), Precision.NVFP4: (10, 0)}

ParameterSpecs = dict[str, tuple[tuple[int, ...], torch.dtype]]  # shape and dtype by state-dict key


class LinearLayer(Protocol):
    """What a method reads from `model.linear.FusedLinear`. Only the parameters that the method declares exist."""

    in_features: int
    out_features: int
    swiglu: bool
    dtype: torch.dtype
    backend: KernelBackend
    weight: Tensor
    scale: Tensor
    tensor_scale: Tensor
    bias: Tensor | None


class LinearMethod(ABC):
    """Methods hold no tensors: the layer owns the parameters, so they are stored, offloaded and exported alike."""

    @abstractmethod
    def get_parameter_specs(self, layer: LinearLayer) -> ParameterSpecs: ...

    @abstractmethod
    def pack_weight(self, layer: LinearLayer, weight: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def unpack_weight(self, layer: LinearLayer) -> Tensor: ...

    @abstractmethod
    def apply(
        self, layer: LinearLayer, x: Tensor, norm: Norm | None, residual: Residual | None, lora: LoraOperand | None
    ) -> Tensor: ...

    def get_lora_a_dtype(self, activation_dtype: torch.dtype) -> torch.dtype:
        return activation_dtype

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `a` (rank, in_features) and `b` (out_features, rank) to the form that `apply` multiplies by."""
        return a, b


class UnfusedLinearMethod(LinearMethod):
    """A method that supplies only the matmul. The norm, LoRA term and epilogue are PyTorch operators."""

    @abstractmethod
    def matmul(self, layer: LinearLayer, x: Tensor) -> Tensor: ...

    def apply(
        self, layer: LinearLayer, x: Tensor, norm: Norm | None, residual: Residual | None, lora: LoraOperand | None
    ) -> Tensor:
        def apply_base(x: Tensor) -> Tensor:
            return apply_epilogue(self.matmul(layer, x), layer.swiglu, residual)

        def apply_with_lora(x: Tensor) -> Tensor:
            assert lora is not None
            output = self.matmul(layer, x) + compute_lora_term(x, lora, layer.out_features)
            return apply_epilogue(output, layer.swiglu, residual)

        x = apply_norm(x, norm).to(layer.dtype)
        if lora is None:
            return apply_base(x)
        # Branching on a shape needs no GPU synchronization. Adding the placeholder's term would cost 4% of a block.
        has_lora = lora.b.shape[0] > EMPTY_LORA_RANK
        if torch.compiler.is_compiling():
            return torch.cond(has_lora, apply_with_lora, apply_base, (x,))
        return apply_with_lora(x) if has_lora else apply_base(x)


class UnquantizedLinearMethod(UnfusedLinearMethod):
    """The weight is stored in the layer's activation dtype."""

    def get_parameter_specs(self, layer: LinearLayer) -> ParameterSpecs:
        return {"weight": ((layer.out_features, layer.in_features), layer.dtype)}

    def pack_weight(self, layer: LinearLayer, weight: Tensor) -> dict[str, Tensor]:
        return {"weight": weight.to(layer.dtype)}

    def unpack_weight(self, layer: LinearLayer) -> Tensor:
        return layer.weight

    def matmul(self, layer: LinearLayer, x: Tensor) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)


class Int8LinearMethod(LinearMethod):
    """Hadamard-rotated int8 weights and activations, with a scale per output channel and per token."""

    def get_parameter_specs(self, layer: LinearLayer) -> ParameterSpecs:
        num_halves = 2 if layer.swiglu else 1
        return {
            "weight": ((num_halves, layer.out_features // num_halves, layer.in_features), torch.int8),
            "scale": ((layer.out_features,), torch.float32),
        }

    def pack_weight(self, layer: LinearLayer, weight: Tensor) -> dict[str, Tensor]:
        values, scale = quantize_rows(weight)
        return {"weight": values.unflatten(0, (2 if layer.swiglu else 1, -1)), "scale": scale}

    def unpack_weight(self, layer: LinearLayer) -> Tensor:
        return rotate_channels(layer.weight.flatten(0, 1) * layer.scale[:, None])

    def apply(
        self, layer: LinearLayer, x: Tensor, norm: Norm | None, residual: Residual | None, lora: LoraOperand | None
    ) -> Tensor:
        operands = (layer.weight, layer.scale, layer.bias, residual, lora, layer.dtype)
        return layer.backend.apply_int8_linear(x, norm, *operands)

    def get_lora_a_dtype(self, activation_dtype: torch.dtype) -> torch.dtype:
        return torch.int8

    def pack_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        # Each rank has its own scale, so a weak adapter does not round to zero when it is stacked with a strong one.
        a, scale = quantize_rows(a)
        return a, b * scale


class WeightOnlyInt8LinearMethod(Int8LinearMethod):
    """The same stored weights, multiplied in the activation dtype. It takes no bias and no LoRA."""

    def apply(
        self, layer: LinearLayer, x: Tensor, norm: Norm | None, residual: Residual | None, lora: LoraOperand | None
    ) -> Tensor:
        assert layer.bias is None
        assert lora is None
        rotated = rotate_channels(apply_norm(x, norm)).to(layer.dtype)
        output = layer.backend.apply_weight_only_gemm(rotated, layer.weight, layer.scale)
        return apply_epilogue(output, layer.swiglu, residual)


def get_linear_method(precision: Precision) -> LinearMethod:
    if not precision.is_quantized:
        return UnquantizedLinearMethod()
    if precision == Precision.INT8:
        return Int8LinearMethod()
    # These use private and prototype torchao APIs. A rename there must not break the other precisions.
    from h3_engine.kernels.torchao import Fp8LinearMethod, Nvfp4LinearMethod

    return {Precision.FP8: Fp8LinearMethod, Precision.NVFP4: Nvfp4LinearMethod}[precision]()


def get_activation_dtype(precision: Precision) -> torch.dtype:
    return torch.float32 if precision == Precision.FP32 else torch.bfloat16


def is_precision_supported(precision: Precision, capability: tuple[int, int]) -> bool:
    return capability >= _MIN_CAPABILITY.get(precision, (0, 0))


def check_precision_supported(precision: Precision, capability: tuple[int, int]) -> None:
    if not is_precision_supported(precision, capability):
        major, minor = _MIN_CAPABILITY[precision]
        raise InputError(
            f"H3_QUANT={precision} needs a GPU of compute capability {major}.{minor} or later, and this one has "
            f"{capability[0]}.{capability[1]}; use H3_QUANT=int8."
        )
