"""A linear layer at any precision, fused with the norm before it and the activation or residual after it."""

import torch
from torch import Tensor, nn

from h3_engine.kernels.backend import REFERENCE_BACKEND, KernelBackend
from h3_engine.kernels.linear_methods import LinearMethod
from h3_engine.kernels.operands import LoraOperand, Norm, Residual


def create_meta_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Return a frozen parameter without storage, for `load_state_dict(assign=True)` to replace."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class FusedLinear(nn.Module):
    """`dtype` is that of the activations. With `swiglu`, `out_features` counts the value half and the gate half."""

    weight: Tensor
    scale: Tensor
    tensor_scale: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        method: LinearMethod,
        dtype: torch.dtype,
        backend: KernelBackend = REFERENCE_BACKEND,
        *,
        bias: bool = False,
        swiglu: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.swiglu = in_features, out_features, swiglu
        self.method, self.dtype, self.backend = method, dtype, backend
        for name, (shape, storage_dtype) in method.get_parameter_specs(self).items():
            self.register_parameter(name, create_meta_parameter(*shape, dtype=storage_dtype))
        self.bias = create_meta_parameter(out_features, dtype=dtype) if bias else None

    def pack_weight(self, weight: Tensor) -> dict[str, Tensor]:
        """Convert an unquantized `weight` (out_features, in_features) to this layer's state dict, without the bias."""
        return self.method.pack_weight(self, weight)

    def unpack_weight(self) -> Tensor:
        """Return the effective weight (out_features, in_features), including its quantization error."""
        return self.method.unpack_weight(self)

    def forward(
        self, x: Tensor, norm: Norm | None = None, residual: Residual | None = None, lora: LoraOperand | None = None
    ) -> Tensor:
        return self.method.apply(self, x, norm, residual, lora)
